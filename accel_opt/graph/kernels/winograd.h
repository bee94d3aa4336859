// The transforms of Winograd's F(4 x 4, 3 x 3), after Lavin and Gray (2016), on vectors of channels.
//
// Four results of a filter of three take six products: restore(of_filter(g) * of_pixels(d)). The polynomials behind this
// are evaluated at 0, +-kA, +-kB and infinity, which round less than the paper's +-1 and +-2.

#pragma once

#include "vectors.h"

template <int kCount>
struct Line {
  Vector values[kCount];
  Vector& operator[](int n) { return values[n]; }
  const Vector& operator[](int n) const { return values[n]; }
};

constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kAt0 = 1 / (kA2 * kB2), kAtA = 1 / (2 * kA2 * (kA2 - kB2)), kAtB = 1 / (2 * kB2 * (kB2 - kA2));

inline Line<6> of_pixels(const Line<6>& d) {
  const Vector even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
  const Vector even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
  return {d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0], even_a + kA * odd_a, even_a - kA * odd_a,
          even_b + kB * odd_b, even_b - kB * odd_b, d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1]};
}

inline Line<6> of_filter(const Line<3>& g) {
  const Vector even_a = kAtA * (g[0] + kA2 * g[2]), even_b = kAtB * (g[0] + kB2 * g[2]);
  return {kAt0 * g[0], even_a + kAtA * kA * g[1], even_a - kAtA * kA * g[1],
          even_b + kAtB * kB * g[1], even_b - kAtB * kB * g[1], g[2]};
}

inline Line<4> restore(const Line<6>& m) {
  const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
          m[5] + kA2 * kA * odd_a + kB2 * kB * odd_b};
}

// The transposes of `restore` and `of_filter`, for the filters' gradient.
inline Line<6> of_top(const Line<4>& y) {
  const Vector even_a = y[0] + kA2 * y[2], odd_a = y[1] + kA2 * y[3];
  const Vector even_b = y[0] + kB2 * y[2], odd_b = y[1] + kB2 * y[3];
  return {y[0], even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b, y[3]};
}

inline Line<3> restore_filter(const Line<6>& u) {
  const Vector even_a = kAtA * (u[1] + u[2]), even_b = kAtB * (u[3] + u[4]);
  return {kAt0 * u[0] + even_a + even_b, kAtA * kA * (u[1] - u[2]) + kAtB * kB * (u[3] - u[4]),
          u[5] + kA2 * even_a + kB2 * even_b};
}

// Transforms a square along both axes. It comes from `load(y, x)`, and goes to `store(y, x, vector)`.
template <int kIn, int kOut, Line<kOut> (*kTransform)(const Line<kIn>&), typename Load, typename Store>
__attribute__((flatten)) inline void transform(const Load& load, const Store& store) {
  Line<kOut> rows[kIn];
  Line<kIn> line;
#pragma GCC unroll 6
  for (int y = 0; y < kIn; ++y) {
#pragma GCC unroll 6
    for (int x = 0; x < kIn; ++x) line[x] = load(y, x);
    rows[y] = kTransform(line);
  }
#pragma GCC unroll 6
  for (int x = 0; x < kOut; ++x) {
#pragma GCC unroll 6
    for (int y = 0; y < kIn; ++y) line[y] = rows[y][x];
    const Line<kOut> column = kTransform(line);
#pragma GCC unroll 6
    for (int y = 0; y < kOut; ++y) store(y, x, column[y]);
  }
}
