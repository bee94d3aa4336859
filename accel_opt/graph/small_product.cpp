// The product of two small float32 matrices, read where they lie. small_product.py calls it.
//
// XLA's kernels first copy and repack their operands, which for a small network takes as long as the arithmetic.
// Every element is summed in the order of the inner index, so its bits do not depend on the other rows.

#include <stdint.h>
#include <string.h>

#include "_native.h"

namespace {

// A tile of the result stays in registers: 6 rows of so many vectors.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectors = 4;
#elif defined(__AVX__)
constexpr int kLanes = 8, kVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectors = 4;
#else
constexpr int kLanes = 4, kVectors = 2;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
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

}  // namespace

// Takes two vectors, and the inner length with each matrix's start and steps. Gives the product, and scratch memory.
extern "C" XLA_FFI_Error* small_product(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const int32_t* numbers = values<int32_t>(input(frame, 2));
  const Matrix a = {values<float>(input(frame, 0)) + numbers[1], numbers[2], numbers[3]};
  Matrix b = {values<float>(input(frame, 1)) + numbers[4], numbers[5], numbers[6]};
  const int64_t rows = output(frame, 0)->dims[0], columns = output(frame, 0)->dims[1];
  float *out = values<float>(output(frame, 0)), *scratch = values<float>(output(frame, 1));
  for (int64_t left = columns; left;) {
    const int vectors = left > (kVectors - 1) * kLanes ? kVectors : left > kLanes ? 2 : 1;
    const int64_t width = left < vectors * kLanes ? left : vectors * kLanes;
    const auto kernel = vectors == kVectors ? band<kVectors> : vectors == 2 ? band<2> : band<1>;
    kernel(a, b, rows, numbers[0], out, columns, width, scratch);
    b.data += width * b.column_step, out += width, left -= width;
  }
  return nullptr;
}
