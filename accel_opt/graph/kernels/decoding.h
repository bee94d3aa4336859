// Makes floats of a convolution's images, a line at a time. convolution.py passes what that takes.

#pragma once

#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <vector>

#include "_native.h"
#include "vectors.h"

// So many bytes, as floats. GCC would widen them in several steps, and in narrower vectors.
inline Vector widened(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
#else
  Vector values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = bytes[lane];
  return values;
#endif
}

// A pixel is (byte - shift) * scale + offset, between two limits. The three are given for a line, or for an image.
struct Decoding {
  const float* tables;
  int64_t length;
  float low, high;

  void operator()(const uint8_t* __restrict bytes, int64_t within, int64_t count, float* __restrict to) const {
    const float *shift = tables + (length > count ? within : 0), *scale = shift + length, *offset = scale + length;
    const float least = low, most = high;
    const auto decoded = [&](auto value, auto shift, auto scale, auto offset) {
      value = (value - shift) * scale + offset;
      value = least > value ? least : value;
      return most < value ? most : value;
    };
    if (count < kLanes)
      for (int64_t n = 0; n < count; ++n) to[n] = decoded(float(bytes[n]), shift[n], scale[n], offset[n]);
    else  // The last vector overlaps the one before it.
      for (int64_t at = 0; at < count; at += kLanes) {
        const int64_t n = std::min(at, count - kLanes);
        vector_at(to + n) =
            decoded(widened(bytes + n), vector_at(shift + n), vector_at(scale + n), vector_at(offset + n));
      }
  }
};

// A number for each channel, repeated along a line.
inline std::vector<float> along_line(const float* each, int64_t channels, int64_t line) {
  std::vector<float> values(line);
  for (int64_t at = 0; at < line; at += channels) std::copy_n(each, channels, &values[at]);
  return values;
}

// Calls `work(read)`, where `read(offset in the batch, offset in its image, to)` gives a line of input 1.
// With an input 3, the images are a ReLU's input without that bias. With a 4 too, they are bytes to be decoded.
template <typename Work>
void with_lines(XLA_FFI_CallFrame* frame, int64_t line, const Work& work) {
  const float* images = values<float>(input(frame, 1));
  if (frame->args.size == 3)
    return work([=](int64_t from, int64_t, float* to) { memcpy(to, images + from, line * sizeof(float)); });
  const float* given = values<float>(input(frame, 3));
  if (frame->args.size == 4) {
    const std::vector<float> biases = along_line(given, input(frame, 3)->dims[0], line);
    return work([=, bias = biases.data()](int64_t from, int64_t, float* to) {
#pragma GCC ivdep
      for (int64_t n = 0; n < line; ++n) to[n] = rectified(images[from + n] + bias[n]);
    });
  }
  const uint8_t* bytes = values<uint8_t>(input(frame, 1));
  const float* limits = values<float>(input(frame, 4));
  const Decoding decode = {given, input(frame, 3)->dims[1], limits[0], limits[1]};
  work([=](int64_t from, int64_t within, float* to) { decode(bytes + from, within, line, to); });
}
