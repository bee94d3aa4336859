// The product of two small float32 matrices, read where they lie. small_product.py calls it.
//
// XLA's kernels first copy and repack their operands, which for a small network takes as long as the arithmetic.
// Every element is summed in the order of the inner index, so its bits do not depend on the other rows.

#include <stdint.h>
#include <string.h>

#include "_native.h"
#include "vectors.h"

namespace {

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

struct Matrix {
  const float* data;
  int64_t row_step, column_step;
};

// The rows of `b` are contiguous, and padded to whole vectors. Only `width` columns are stored.
template <int kRows, int kWide>
void tile(Matrix a, Matrix b, int64_t inner, float* out, int64_t out_step, int64_t width) {
  Vector sums[kRows][kWide] = {};
  for (int64_t k = 0; k < inner; ++k, a.data += a.column_step, b.data += b.row_step) {
    const Vector* row = reinterpret_cast<const Vector*>(b.data);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kWide; ++j) sums[i][j] += a.data[i * a.row_step] * row[j];
  }
  const bool whole = width == kWide * kLanes;
  float padded[kRows][kWide * kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kWide; ++j) reinterpret_cast<Vector*>(whole ? out + i * out_step : padded[i])[j] = sums[i][j];
  if (whole) return;
  for (int64_t j = 0; j < width; ++j)
    for (int i = 0; i < kRows; ++i) out[i * out_step + j] = padded[i][j];
}

// Copies `width` columns of `b` into rows that lie `step` apart. Where it is transposed, four by four.
void pack(Matrix b, int64_t inner, int64_t width, float* to, int64_t step) {
  const int64_t tall = inner & ~3, wide = b.row_step == 1 ? width & ~3 : 0;
  for (int64_t j = 0; j < wide; j += 4) {
    for (int64_t k = 0; k < tall; k += 4) {
      const auto column = [&](int n) { return *reinterpret_cast<const Four*>(b.data + (j + n) * b.column_step + k); };
      const Four p = column(0), q = column(1), r = column(2), s = column(3);
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) *reinterpret_cast<Four*>(to + (k + n) * step + j) = Four{p[n], q[n], r[n], s[n]};
    }
  }
  for (int64_t j = 0; j < width; ++j)
    for (int64_t k = j < wide ? tall : 0; k < inner; ++k) to[k * step + j] = b.data[k * b.row_step + j * b.column_step];
}

// `width` columns of the result. `scratch` has room for so many vectors of each row of `b`.
template <int kWide>
void band(Matrix a, Matrix b, int64_t rows, int64_t inner, float* out, int64_t out_step, int64_t width,
          float* scratch) {
  constexpr int kPadded = kWide * kLanes;
  if (width < kPadded) memset(scratch, 0, inner * kPadded * sizeof(float));
  if (width < kPadded || b.column_step != 1) {
    pack(b, inner, width, scratch, kPadded);
    b = {scratch, kPadded, 1};
  }
  for (int64_t left = rows; left;) {
    // A narrow tile takes more rows, so that it has enough sums under way.
    constexpr int kTall = kWide == 1 ? 8 : 6;
    const int64_t height = left >= kTall && left != kTall + 2 ? kTall : left >= 4 ? 4 : 1;
    const auto kernel = height == kTall ? tile<kTall, kWide> : height == 4 ? tile<4, kWide> : tile<1, kWide>;
    kernel(a, b, inner, out, out_step, width);
    a.data += height * a.row_step, out += height * out_step, left -= height;
  }
}

// A block of `b` that stays in the first cache: a row for each bit of a mask, and as wide as the sums in registers.
constexpr int kDeep = 64, kSums = 8, kBlockWidth = kSums * kLanes, kMaskedRows = 1024;

// Bit k of a row's mask says that its element k is not zero.
void find_terms(Matrix a, int64_t rows, int64_t depth, uint64_t* masks) {
  typedef int32_t Bits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  const auto load = [&](int64_t i, int64_t k) {
    return *reinterpret_cast<const Vector*>(a.data + i * a.row_step + k * a.column_step) != 0;
  };
  int64_t i = 0;
  for (; a.row_step == 1 && i + kLanes <= rows; i += kLanes) {
    Bits halves[2] = {};
    for (int64_t k = 0; k < depth; ++k) halves[k / 32] |= load(i, k) & int32_t(1u << k % 32);
    for (int n = 0; n < kLanes; ++n) masks[i + n] = uint32_t(halves[0][n]) | uint64_t(halves[1][n]) << 32;
  }
  for (; i < rows; ++i) {
    uint64_t mask = 0;
    int64_t k = 0;
#if defined(__AVX__) && !defined(__AVX512F__)
    for (; a.column_step == 1 && k + kLanes <= depth; k += kLanes)
      mask |= uint64_t(__builtin_ia32_movmskps256(Vector(load(i, k)))) << k;
#endif
    for (; k < depth; ++k) mask |= uint64_t(a.data[i * a.row_step + k * a.column_step] != 0) << k;
    masks[i] = mask;
  }
}

// Returns whether all of the block is finite.
bool fill_block(Matrix b, int64_t depth, int64_t width, Vector (*block)[kSums]) {
  float* to = reinterpret_cast<float*>(block);
  if (width < kBlockWidth) memset(to, 0, depth * sizeof(*block));
  if (b.column_step != 1) pack(b, depth, width, to, kBlockWidth);
  Vector zeros[kSums] = {};
  for (int64_t k = 0; k < depth; ++k) {
    if (b.column_step == 1 && width < kBlockWidth) memcpy(block[k], b.data + k * b.row_step, width * sizeof(float));
    const Vector* row =
        b.column_step == 1 && width == kBlockWidth ? reinterpret_cast<const Vector*>(b.data + k * b.row_step) : block[k];
#pragma GCC unroll 8
    for (int j = 0; j < kSums; ++j) zeros[j] += (block[k][j] = row[j]) * 0;
  }
  for (int j = 1; j < kSums; ++j) zeros[0] += zeros[j];
  for (int n = 0; n < kLanes; ++n)
    if (zeros[0][n] != 0) return false;
  return true;
}

// Adds a row's terms to its sums, or begins them.
inline void add_terms(const float* row, int64_t step, uint64_t mask, const Vector (*block)[kSums], float* out,
                      bool begins) {
  Vector sums[kSums];
#pragma GCC unroll 8
  for (int j = 0; j < kSums; ++j) sums[j] = begins ? Vector{} : reinterpret_cast<Vector*>(out)[j];
  for (; mask; mask &= mask - 1) {
    const int64_t k = __builtin_ctzll(mask);
#pragma GCC unroll 8
    for (int j = 0; j < kSums; ++j) sums[j] += row[k * step] * block[k][j];
  }
#pragma GCC unroll 8
  for (int j = 0; j < kSums; ++j) reinterpret_cast<Vector*>(out)[j] = sums[j];
}

// The same sums without the terms where `a` is zero, as half of it or more is after a ReLU.
void skipping_zeros(Matrix a, Matrix b, int64_t rows, int64_t inner, int64_t columns, float* out) {
  alignas(64) Vector block[kDeep][kSums];
  alignas(64) float padded[kBlockWidth] = {};
  uint64_t masks[kMaskedRows];
  for (int64_t k = 0; k < inner; k += kDeep) {
    const int64_t depth = inner - k < kDeep ? inner - k : kDeep;
    const Matrix left = {a.data + k * a.column_step, a.row_step, a.column_step};
    find_terms(left, rows, depth, masks);
    for (int64_t j = 0; j < columns; j += kBlockWidth) {
      const int64_t width = columns - j < kBlockWidth ? columns - j : kBlockWidth;
      const Matrix right = {b.data + k * b.row_step + j * b.column_step, b.row_step, b.column_step};
      // Zero times infinity or NaN must still give NaN.
      const uint64_t always = fill_block(right, depth, width, block) ? 0 : ~0ull >> (kDeep - depth);
      for (int64_t i = 0; i < rows; ++i) {
        float *own = out + i * columns + j, *sums = width < kBlockWidth ? padded : own;
        if (sums != own && k) memcpy(sums, own, width * sizeof(float));
        add_terms(left.data + i * a.row_step, a.column_step, masks[i] | always, block, sums, !k);
        if (sums != own) memcpy(own, sums, width * sizeof(float));
      }
    }
  }
}

}  // namespace

// With longer vectors or fewer registers, skipping has not been shown to pay.
extern "C" const int skipping_pays = kLanes == 8;

// Takes the inner length with each matrix's start and steps, and whether to skip zeros; and two vectors.
// Gives the product, and scratch memory.
extern "C" XLA_FFI_Error* small_product(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const int32_t* numbers = values<int32_t>(input(frame, 0));
  const Matrix a = {values<float>(input(frame, 1)) + numbers[1], numbers[2], numbers[3]};
  Matrix b = {values<float>(input(frame, 2)) + numbers[4], numbers[5], numbers[6]};
  const int64_t rows = output(frame, 0)->dims[0], columns = output(frame, 0)->dims[1];
  float *out = values<float>(output(frame, 0)), *scratch = values<float>(output(frame, 1));
  if (numbers[7]) {
    for (int64_t i = 0; i < rows; i += kMaskedRows) {
      const Matrix some = {a.data + i * a.row_step, a.row_step, a.column_step};
      skipping_zeros(some, b, rows - i < kMaskedRows ? rows - i : kMaskedRows, numbers[0], columns, out + i * columns);
    }
    return nullptr;
  }
  for (int64_t left = columns; left;) {
    const int vectors = left > (kVectors - 1) * kLanes ? kVectors : left > kLanes ? 2 : 1;
    const int64_t width = left < vectors * kLanes ? left : vectors * kLanes;
    const auto kernel = vectors == kVectors ? band<kVectors> : vectors == 2 ? band<2> : band<1>;
    kernel(a, b, rows, numbers[0], out, columns, width, scratch);
    b.data += width * b.column_step, out += width, left -= width;
  }
  return nullptr;
}
