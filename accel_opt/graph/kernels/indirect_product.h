// A matrix product whose left operand is never written out: its element (i, k) is a[rows[i] + terms[k]].
//
// With a window's corner and a place within the window as the two offsets, that is the matrix of an image's patches.
// Every element is summed in the order of the terms, so its bits do not depend on the other rows.

#pragma once

#include <stdint.h>

#include <algorithm>
#include <vector>

#include "bands.h"

struct Offsets {
  const int32_t* at;
  int64_t count;
};

using Table = std::vector<int32_t>;

inline Table multiples(int64_t count, int64_t step) {
  Table table(count);
  for (int64_t n = 0; n < count; ++n) table[n] = n * step;
  return table;
}

inline Offsets all(const Table& table) { return {table.data(), int64_t(table.size())}; }

// An element in every lane; or it in the even lanes, and the next in the odd ones.
template <bool kPairs>
inline auto spread(const float* element) {
  typedef uint64_t Pair __attribute__((aligned(4), may_alias));
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Vector))));
  if constexpr (kPairs)
    return Vector(Pairs{} + *reinterpret_cast<const Pair*>(element));
  else
    return *element;
}

// `width` columns of the result, from one band. A narrow tile takes more rows, so that it has enough sums under way.
template <bool kAdds, bool kPairs, int kWide, int kRows = kWide == kVectors ? 6 : 8>
void band_product(const float* a, Offsets rows, Offsets terms, const float* band, int64_t width, float* out,
                  const int32_t* places) {
  for (int64_t first = 0; first < rows.count; first += kRows) {
    const float* row[kRows];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      row[i] = a + rows.at[std::min(first + i, rows.count - 1)];
      asm("" : "+r"(row[i]));  // Else GCC adds the three parts of each address anew for every term.
    }
    Vector sums[kRows][kWide] = {};
    const Vector* b = reinterpret_cast<const Vector*>(band);
#pragma GCC unroll 2
    for (const int32_t *term = terms.at, *end = term + terms.count; term != end; ++term, b += kWide) {
      const int64_t offset = *term;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < kWide; ++j) sums[i][j] += spread<kPairs>(row[i] + offset) * b[j];
    }
    if (width == kWide * kLanes && first + kRows <= rows.count) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        Vector* to = reinterpret_cast<Vector*>(out + places[first + i]);
#pragma GCC unroll 4
        for (int j = 0; j < kWide; ++j) to[j] = kAdds ? to[j] + sums[i][j] : sums[i][j];
      }
      continue;
    }
    float edge[kRows][kWide * kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kWide; ++j) reinterpret_cast<Vector*>(edge[i])[j] = sums[i][j];
    for (int64_t i = 0; i < std::min<int64_t>(kRows, rows.count - first); ++i) {
      float* to = out + places[first + i];
      for (int64_t j = 0; j < width; ++j) to[j] = kAdds ? to[j] + edge[i][j] : edge[i][j];
    }
  }
}

template <bool kAdds, bool kPairs, int kWide = kVectors>
auto band_product_for(int vectors) {
  if constexpr (kWide > 1)
    if (vectors < kWide) return band_product_for<kAdds, kPairs, kWide - 1>(vectors);
  return &band_product<kAdds, kPairs, kWide>;
}

// Row i of the product is stored at `out + places[i]`, or added there. Rows that are added may overlap.
// With kPairs, the odd columns take the element of `a` that follows the even ones'.
template <bool kAdds, bool kPairs = false>
void indirect_product(const float* a, Offsets rows, Offsets terms, const Bands& b, float* out, const int32_t* places) {
  for (int64_t first = 0; first < b.columns; first += Bands::kWidth) {
    const int64_t width = std::min(Bands::kWidth, b.columns - first);
    band_product_for<kAdds, kPairs>(b.vectors(first))(a, rows, terms, b.band(first), width, out + first, places);
  }
}
