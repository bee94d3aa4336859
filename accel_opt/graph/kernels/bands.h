// Memory for the operands of a product, and the order in which the right one lies there.

#pragma once

#include <stdint.h>

#include <algorithm>
#include <vector>

#include "vectors.h"

// Zeros that begin at a cache line. A thread keeps the memory of its latest few for the next, since malloc would give
// it back to the system, and each page would then cost a fault again.
class Floats {
  struct alignas(64) Line {
    float values[16];
  };
  using Lines = std::vector<Line>;
  static constexpr size_t kFewestKept = 1 << 10, kMostKept = 1 << 15, kSpares = 16;
  Lines lines_;

  static std::vector<Lines>& spares() {
    thread_local std::vector<Lines> kept;
    return kept;
  }

 public:
  explicit Floats(int64_t size) {
    const size_t count = size / 16 + 1;
    const auto fits = [=](const Lines& spare) { return spare.size() == count; };
    if (const auto spare = std::find_if(spares().begin(), spares().end(), fits); spare != spares().end())
      lines_ = std::move(*spare), spares().erase(spare);
    lines_.assign(count, Line{});
  }
  Floats(const Floats&) = default;
  Floats(Floats&&) = default;

  ~Floats() {
    if (lines_.size() < kFewestKept || lines_.size() > kMostKept) return;
    if (spares().size() == kSpares) spares().erase(spares().begin());
    spares().push_back(std::move(lines_));
  }

  float* data() { return lines_.data()->values; }
  const float* data() const { return lines_.data()->values; }
};

// The right operand, in bands of columns. Each is as wide as a tile, or as the whole vectors that cover the rest.
struct Bands {
  static constexpr int64_t kWidth = kVectors * kLanes;
  float* values;
  int64_t depth, columns;

  static int64_t room(int64_t depth, int64_t columns) { return depth * ((columns + 15) / 16 * 16); }
  int vectors(int64_t first) const { return (std::min(kWidth, columns - first) + kLanes - 1) / kLanes; }
  float* band(int64_t first) const { return values + first * depth; }

  float* at(int64_t k, int64_t column) const {
    const int64_t first = column / kWidth * kWidth;
    return band(first) + k * vectors(first) * kLanes + column - first;
  }

  // Sets the first `count` rows to `element(k, column)`.
  template <typename Element>
  void fill(int64_t count, const Element& element) const {
    for (int64_t first = 0; first < columns; first += kWidth) {
      float* __restrict to = band(first);
      const int64_t width = std::min(kWidth, columns - first), step = vectors(first) * kLanes;
      for (int64_t k = 0; k < count; ++k, to += step) {
        if (width == kWidth) {
#pragma GCC ivdep
          for (int64_t j = 0; j < kWidth; ++j) to[j] = element(k, first + j);
        } else {
          for (int64_t j = 0; j < width; ++j) to[j] = element(k, first + j);
        }
      }
    }
  }
};
