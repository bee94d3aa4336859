// The transforms of Winograd's F(4 x 4, 3 x 3) and F(5 x 5, 2 x 2), after Lavin and Gray (2016), on vectors.
//
// Four results of a filter of three, or five of one of two, take six products: restore(of_filter(g) * of_pixels(d)).
// The polynomials are evaluated at 0, +-kA, +-kB and infinity, which round less than the paper's +-1 and +-2.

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

constexpr float power(float x, int n) { return (n & 1 ? x : 1) * (n & 2 ? x * x : 1) * (n & 4 ? x * x * x * x : 1); }

// The polynomial with these coefficients, at the six points.
template <int kCount>
inline Line<6> evaluate(const Line<kCount>& x) {
  Vector a[2] = {x[0], kA * x[1]}, b[2] = {x[0], kB * x[1]};
#pragma GCC unroll 3
  for (int n = 2; n < kCount; ++n) a[n % 2] += power(kA, n) * x[n], b[n % 2] += power(kB, n) * x[n];
  return {x[0], a[0] + a[1], a[0] - a[1], b[0] + b[1], b[0] - b[1], x[kCount - 1]};
}

// The transpose of that.
template <int kCount>
inline Line<kCount> restore(const Line<6>& m) {
  const Vector a[2] = {m[1] + m[2], m[1] - m[2]}, b[2] = {m[3] + m[4], m[3] - m[4]};
  Line<kCount> x;
#pragma GCC unroll 5
  for (int n = 0; n < kCount; ++n) x[n] = power(kA, n) * a[n % 2] + power(kB, n) * b[n % 2];
  x[0] += m[0], x[kCount - 1] += m[5];
  return x;
}

inline Line<6> scaled(const Line<6>& x) {
  return {kAt0 * x[0], kAtA * x[1], kAtA * x[2], kAtB * x[3], kAtB * x[4], x[5]};
}

template <int kTaps>
inline Line<6> of_filter(const Line<kTaps>& g) {
  return scaled(evaluate(g));
}

// The transpose of that, for the filters' gradient.
template <int kTaps>
inline Line<kTaps> restore_filter(const Line<6>& u) {
  return restore<kTaps>(scaled(u));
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
