// The products of a wide layer at a small batch. flat_product.py calls it.
//
// One matrix is large, and moving it takes as long as the arithmetic. So it is read or written once, where it lies.

#include <utility>

#include "indirect_product.h"
#include "threads.h"

namespace {

// A piece of the matrix stays in the first cache, while a tile's rows at a time are multiplied by it.
constexpr int64_t kDeep = 64, kWide = Bands::kWidth, kTall = 6;

enum Kind : int32_t { kByMatrix, kByTransposed, kOuter };

struct Product {
  Kind kind;
  int32_t parts, rows, inner, columns;
  // Where the right operand begins in its vector.
  int32_t start;
  // Whether a row of the matrix may be left unread, if all that it would be multiplied by is 0.
  int32_t skips;

  int64_t first_of(int part) const {
    return std::min<int64_t>(((columns - 1) / kWide + 1) * part / parts * kWide, columns);
  }
};

// The terms from `first` on that a piece takes.
Table terms_from(const Product& p, const float* a, int64_t first) {
  Table terms;
  terms.reserve(kDeep);
  for (int64_t k = first; k < std::min<int64_t>(first + kDeep, p.inner); ++k) {
    bool counts = !p.skips;
    for (int64_t row = 0; row < p.rows && !counts; ++row) counts = a[row * p.inner + k] != 0;
    if (counts) terms.push_back(k);
  }
  return terms;
}

void by_pieces(const Product& p, const float* a, const float* matrix, float* out, int64_t begin, int64_t end) {
  const Table rows = multiples(p.rows, p.inner), places = multiples(p.rows, p.columns);
  const int64_t line = p.columns, tiles = (p.rows - 1) / kTall + 1;
  Floats packed(kDeep * kWide);
  for (const int32_t place : places) std::fill(out + place + begin, out + place + end, 0.f);
  Table following = terms_from(p, a, 0);
  for (int64_t k = 0; k < p.inner; k += kDeep) {
    const Table terms = std::exchange(following, terms_from(p, a, k + kDeep));
    for (int64_t column = begin; column < end; column += kWide) {
      const Bands piece = {packed.data(), int64_t(terms.size()), std::min(kWide, end - column)};
      const bool is_last = column + kWide >= end;
      const Offsets ahead = all(is_last ? following : terms);
      const float *corner = matrix + column, *next = is_last ? matrix + begin : corner + kWide;
      piece.fill(piece.depth, [=, at = terms.data()](int64_t row, int64_t j) { return corner[at[row] * line + j]; });
      for (int64_t tile = 0; tile < tiles; ++tile) {
        for (int64_t row = ahead.count * tile / tiles; row < ahead.count * (tile + 1) / tiles; ++row)
          for (int64_t j = 0; j <= kWide; j += 16) __builtin_prefetch(next + ahead.at[row] * line + j, 0, 2);
        const Offsets own = {rows.data() + tile * kTall, std::min(kTall, p.rows - tile * kTall)};
        indirect_product<true>(a, own, all(terms), piece, out + column, &places[tile * kTall]);
      }
    }
  }
}

// As the transpose of the stored matrix's product with the rows' transpose, a run of stored rows at a time.
void by_stored_rows(const Product& p, const float* a, const float* matrix, float* out, int64_t begin, int64_t end) {
  constexpr int64_t kRun = 48;
  const Table stored = multiples(kRun, p.inner), terms = multiples(p.inner, 1), places = multiples(kRun, p.rows);
  Floats packed(Bands::room(p.inner, p.rows)), results(kRun * p.rows);
  const Bands right = {packed.data(), p.inner, p.rows};
  right.fill(p.inner, [&](int64_t k, int64_t row) { return a[row * p.inner + k]; });
  for (int64_t first = begin; first < end; first += kRun) {
    const Offsets own = {stored.data(), std::min(kRun, end - first)};
    indirect_product<false>(matrix + first * p.inner, own, all(terms), right, results.data(), places.data());
    for (int64_t row = 0; row < p.rows; ++row)
      for (int64_t n = 0; n < own.count; ++n) out[row * p.columns + first + n] = results.data()[places[n] + row];
  }
}

// A large result of few terms. The left operand is given as its transpose.
void outer(const Product& p, const float* a, const float* b, float* out, int64_t begin, int64_t end) {
  const Table rows = multiples(kTall, 1), terms = multiples(p.inner, kTall), places = multiples(kTall, p.columns);
  Floats packed(Bands::room(p.inner, end - begin)), left(p.inner * kTall);
  const Bands right = {packed.data(), p.inner, end - begin};
  right.fill(p.inner, [&](int64_t k, int64_t j) { return b[k * p.columns + begin + j]; });
  for (int64_t first = 0; first < p.rows; first += kTall) {
    const Offsets own = {rows.data(), std::min(kTall, p.rows - first)};
    for (int64_t k = 0; k < p.inner; ++k)
      for (int64_t n = 0; n < own.count; ++n) left.data()[k * kTall + n] = a[k * p.rows + first + n];
    indirect_product<false>(left.data(), own, all(terms), right, out + first * p.columns + begin, places.data());
  }
}

}  // namespace

// Takes the product's numbers, the left operand, and the vector that holds the right.
// Each part has its own columns.
extern "C" XLA_FFI_Error* flat_product(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const Product& p = *values<Product>(input(frame, 0));
  const float *a = values<float>(input(frame, 1)), *matrix = values<float>(input(frame, 2)) + p.start;
  float* out = values<float>(output(frame, 0));
  const bool done = in_parallel(frame, p.parts, [&](int part) {
    const auto multiply = p.kind == kOuter ? outer : p.kind == kByTransposed ? by_stored_rows : by_pieces;
    multiply(p, a, matrix, out, p.first_of(part), p.first_of(part + 1));
  });
  return done ? nullptr : error(frame, "Out of memory in a matrix product.");
}
