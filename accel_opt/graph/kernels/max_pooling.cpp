// Max pooling and its gradient, on images with their channels last. pooling.py calls it.

#include <algorithm>

#include "pages.h"
#include "threads.h"
#include "vectors.h"
#include "windows.h"

namespace {

// The part of a window that is not padding.
struct Window {
  int64_t corner, rows, columns, row_step, column_step;

  template <typename Visit>
  void for_each(const Visit& visit) const {
    float place = 0;
    for (int64_t y = 0; y < rows; ++y)
      for (int64_t x = 0; x < columns; ++x) visit(corner + y * row_step + x * column_step, place++);
  }
};

template <bool kWide>
struct Channels {
  typedef float Type;
};

template <>
struct Channels<true> {
  typedef Vector Type;
};

// One channel, or a vector of them. Of equal maxima the first wins, and a NaN beats every number.
template <bool kGrad, bool kWide>
inline void pool(const Window& window, const float* image, const float* top, float* out) {
  typedef typename Channels<kWide>::Type V;
  V best = *reinterpret_cast<const V*>(image + window.corner), winner = {};
  window.for_each([&](int64_t at, float place) {
    const V value = *reinterpret_cast<const V*>(image + at);
    const auto stays = (value <= best) | (best != best);
    best = stays ? best : value, winner = stays ? winner : V{} + place;
  });
  if constexpr (kGrad) {
    const V slope = *reinterpret_cast<const V*>(top);
    window.for_each([&](int64_t at, float place) { *reinterpret_cast<V*>(out + at) += winner == place ? slope : V{}; });
  } else {
    *reinterpret_cast<V*>(out) = best;
  }
}

template <bool kGrad>
void pool_image(const Windows w, const float* image, const float* top, float* out) {
  if (kGrad) std::fill_n(out, w.image_size(), 0.f);
  for (int64_t y = 0, at = 0; y < w.out_height; ++y)
    for (int64_t x = 0; x < w.out_width; ++x, at += w.channels) {
      const int64_t up = y * w.stride_y - w.pad_top, left = x * w.stride_x - w.pad_left;
      const int64_t row = std::max<int64_t>(up, 0), column = std::max<int64_t>(left, 0);
      const Window window = {(row * w.width + column) * w.channels, std::min<int64_t>(up + w.rows, w.height) - row,
                             std::min<int64_t>(left + w.columns, w.width) - column, w.width * w.channels, w.channels};
      float* to = kGrad ? out : out + at;
      int64_t c = 0;
      for (; c + kLanes <= w.channels; c += kLanes) pool<kGrad, true>(window, image + c, top + at + c, to + c);
      for (; c < w.channels; ++c) pool<kGrad, false>(window, image + c, top + at + c, to + c);
    }
}

}  // namespace

// Takes the windows and the images, and for the gradient also the top.
extern "C" XLA_FFI_Error* max_pooling(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const Windows& w = *values<Windows>(input(frame, 0));
  const float *images = values<float>(input(frame, 1)), *top = values<float>(input(frame, frame->args.size - 1));
  float* out = large_result(frame);
  in_parallel(frame, w.parts, [&](int part) {
    for (int64_t n = w.first_of(part); n < w.first_of(part + 1); ++n) {
      const float* image = images + n * w.image_size();
      if (w.pass == kForward)
        pool_image<false>(w, image, out + n * w.out_size(), out + n * w.out_size());
      else
        pool_image<true>(w, image, top + n * w.out_size(), out + n * w.image_size());
    }
  });
  return nullptr;
}
