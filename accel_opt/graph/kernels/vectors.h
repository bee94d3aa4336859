// The widest vectors of the processor that compiles this.

#pragma once

// A tile of a product stays in registers: 6 rows of `kVectors` vectors.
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

inline Vector& vector_at(float* place) { return *reinterpret_cast<Vector*>(place); }
inline Vector vector_at(const float* place) { return *reinterpret_cast<const Vector*>(place); }

// Of floats or vectors: a ReLU's gradient, and the ReLU. Both are 0 at NaN.
template <typename Value>
inline Value where_positive(Value x, Value value) {
  return x > 0 ? value : Value{};
}

template <typename Value>
inline Value rectified(Value x) {
  return where_positive(x, x);
}
