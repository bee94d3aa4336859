// Images as Winograd's tiles read and write them.
//
// A stride is folded away: the pixels within one step of it count as the channels of one pixel.

#pragma once

#include "bands.h"
#include "decoding.h"
#include "windows.h"
#include "winograd.h"

// The first row and column of a tile of the result, and its image.
struct Tile {
  int64_t image, y, x;
};

// A batch with its channels last. A tile's square in it begins `above` and `left` of the tile.
struct Images {
  float* values;
  int64_t height, width, channels, above = 0, left = 0, fold_y = 1, fold_x = 1;
  // If there is a bias, what is read is the ReLU of the values plus that. What is written is a gradient, which then
  // passes only where `inputs` plus that is above 0.
  const float *bias = nullptr, *inputs = nullptr;

  int64_t folded_height() const { return (above + height + fold_y - 1) / fold_y; }
  int64_t folded_width() const { return (left + width + fold_x - 1) / fold_x; }
  int64_t depth() const { return fold_y * fold_x * channels; }

  // Calls `work(folded channel, channel, is_inside, at)` for each vector of them. The last two take a row and a column.
  template <int kSide, typename Work>
  void for_square(const Tile& tile, const Work& work) const {
    const int64_t down = fold_y * width * channels, across = fold_x * channels, count = channels;
    for (int64_t phase = 0; phase < fold_y * fold_x; ++phase) {
      const int64_t top = tile.y * fold_y + phase / fold_x - above, first = tile.x * fold_x + phase % fold_x - left;
      float* corner = values + ((tile.image * height + top) * width + first) * channels;
      const auto each = [&](const auto& is_inside) {
        for (int64_t c = 0; c < count; c += kLanes)
          work(phase * count + c, c, is_inside, [=](int y, int x) { return corner + c + y * down + x * across; });
      };
      if (top >= 0 && first >= 0 && top + (kSide - 1) * fold_y < height && first + (kSide - 1) * fold_x < width) {
        each([](int, int) { return true; });
        continue;
      }
      unsigned rows = 0, columns = 0;
      for (int n = 0; n < kSide; ++n) {
        rows |= (uint64_t(top + n * fold_y) < uint64_t(height)) << n;
        columns |= (uint64_t(first + n * fold_x) < uint64_t(width)) << n;
      }
      each([=](int y, int x) { return (rows >> y & columns >> x & 1) != 0; });
    }
  }

  // A tile's 36 points go to `to(channel)`, `apart` floats from each other. What lies outside the image is 0.
  template <int kSide, Line<6> (*kTransform)(const Line<kSide>&), typename To>
  void read(const Tile& tile, int64_t apart, const To& to) const {
    for_square<kSide>(tile, [&](int64_t folded, int64_t c, const auto& is_inside, const auto& at) {
      const auto with = [&](const auto& decoded) {
        transform<kSide, 6, kTransform>(
            [=](int y, int x) { return is_inside(y, x) ? decoded(vector_at(at(y, x))) : Vector{}; },
            [apart, base = to(folded)](int y, int x, Vector value) { vector_at(base + (6 * y + x) * apart) = value; });
      };
      if constexpr (kSide == 6)
        if (bias) return with([own = vector_at(bias + c)](Vector value) -> Vector { return rectified(value + own); });
      with([](Vector value) { return value; });
    });
  }

  // What passes a ReLU is also added to each channel's entry of `sums`.
  template <int kSide>
  void write(const Tile& tile, int64_t apart, float* points, float* sums) const {
    for_square<kSide>(tile, [&](int64_t folded, int64_t c, const auto& is_inside, const auto& at) {
      const auto with = [&](const auto& passed) {
        transform<6, kSide, restore<kSide>>(
            [=](int y, int x) { return vector_at(points + (6 * y + x) * apart + folded); },
            [=](int y, int x, Vector value) {
              if (is_inside(y, x)) vector_at(at(y, x)) = passed(at(y, x), value);
            });
      };
      if (!bias) return with([](float*, Vector value) { return value; });
      Vector sum = {};
      with([&sum, own = vector_at(bias + c), first = values, inputs = inputs](float* place, Vector value) {
        value = where_positive(vector_at(inputs + (place - first)) + own, value);
        sum += value;
        return value;
      });
      vector_at(sums + c) += sum;
    });
  }

  // Fetching the pixels that a tile has to itself, while others are multiplied, hides the wait for memory.
  // GCC takes a function that only prefetches to do nothing, and drops its calls unless it is inlined first.
  __attribute__((always_inline)) void prefetch(const Tile& tile, int side, int64_t images_ahead) const {
    if (depth() > 32 || fold_y * fold_x > 1) return;  // So many at once would hold up the product.
    const int64_t corner = (((tile.image + images_ahead) * height + tile.y) * width + tile.x) * channels;
    for (const float* batch : {static_cast<const float*>(values), inputs})
      for (int y = 0; batch && y < side; ++y)
        for (int64_t at = 0; at < side * channels; at += 16)
          __builtin_prefetch(batch + corner + y * width * channels + at, 0, 2);
  }
};

// Images whose own channels fill no vector, such as frames. One at a time is decoded, padded and folded.
class Staged {
  XLA_FFI_CallFrame* frame_;
  const Windows& w_;
  const int64_t planes_ = w_.planar ? w_.channels : 1, depth_ = w_.channels / planes_, run_ = w_.stride_x * depth_;
  Images folded_;
  // Of a line with its padding, in whole vectors.
  const int64_t length_ = (std::max(folded_.width * run_, (w_.pad_left + w_.width) * depth_) + 15) / 16 * 16;
  Floats floats_{folded_.height * folded_.width * folded_.channels}, lines_{planes_ * w_.stride_y * length_};
  int64_t image_ = -1;

  // A folded row, from the lines that it covers. kRun is `run`, if that is known.
  template <int kRun>
  static void fold(const float* lines, int64_t count, int64_t length, int64_t run, int64_t width, float* to) {
    if (kRun) run = kRun;
    for (int64_t x = 0; x < width; ++x)
#pragma GCC unroll 4
      for (int64_t line = 0; line < count; ++line, to += run) memcpy(to, lines + line * length + x * run, 4 * run);
  }

  void stage() {
    const int64_t line = w_.width * depth_;
    const auto by_run = run_ == 1 ? fold<1> : run_ == 2 ? fold<2> : run_ == 4 ? fold<4> : fold<0>;
    with_lines(frame_, line, [&](const auto& read) {
      for (int64_t row = 0; row < folded_.height; ++row) {
        float* to = lines_.data() + w_.pad_left * depth_;
        for (int64_t plane = 0, top = row * w_.stride_y - w_.pad_top; plane < planes_; ++plane)
          for (int64_t y = top; y < top + w_.stride_y; ++y, to += length_) {
            const int64_t within = (plane * w_.height + y) * line;
            if (y < 0 || y >= w_.height) std::fill_n(to, line, 0.f);
            else read(image_ * w_.image_size() + within, within, to);
          }
        by_run(lines_.data(), planes_ * w_.stride_y, length_, run_, folded_.width,
               folded_.values + row * folded_.width * folded_.channels);
      }
    });
  }

 public:
  static bool is_needed(XLA_FFI_CallFrame* frame, const Windows& w) {
    return w.planar || w.channels % 16 || input(frame, 1)->dtype != XLA_FFI_DataType_F32;
  }

  Staged(XLA_FFI_CallFrame* frame, const Windows& w, int taps)
      : frame_(frame),
        w_(w),
        folded_{nullptr, w.out_height + taps - 1, w.out_width + taps - 1, w.channels * w.stride_y * w.stride_x} {
    folded_.values = floats_.data();
  }

  // A batch of one.
  const Images& of(int64_t image) {
    if (image != image_) image_ = image, stage();
    return folded_;
  }
};
