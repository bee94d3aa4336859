// A convolution and its two gradients, with far fewer multiplications. convolution.py calls it.
//
// The filters are 3 x 3 with stride 1, or twice as large as their stride, which makes them 2 x 2 once that is folded.
// The result is cut into tiles, each from 6 x 6 pixels. Once those are transformed, each of the 36 points is one matrix
// product over the channels. Both counts of channels must fill whole vectors.

#include <optional>

#include "pages.h"
#include "threads.h"
#include "tiles.h"

namespace {

// The tiles that are transformed at once. They stay in the cache, and fill the tiles of a product.
constexpr int64_t kPoints = 36, kBlock = 32;

// Where a tile has a channel, among the transformed pixels of one point. Constant steps make for quicker products.
constexpr int64_t place(int64_t tile, int64_t channel) { return (channel / 16 * kBlock + tile) * 16 + channel % 16; }

// A matrix for each point. They lie an odd number of cache lines apart, so as not to evict each other.
struct Matrices {
  const int64_t depth, columns, apart = (depth * columns / 16 | 1) * 16;
  Floats floats{kPoints * apart};

  float* of(int64_t point) { return floats.data() + point * apart; }
  Bands bands(int64_t point) { return {of(point), depth, columns}; }
};

// One band's columns of the pixels' product with it, or with kSums of their transpose's, which is added to `out`.
// The result's rows are rounded up to whole tiles.
template <bool kSums, int kWide = kVectors>
void multiply(const float* pixels, int64_t rows, int64_t terms, const Bands& bands, int64_t column, float* out) {
  if constexpr (kWide > 1)
    if (bands.vectors(column) < kWide) return multiply<kSums, kWide - 1>(pixels, rows, terms, bands, column, out);
  constexpr int kRows = kWide == kVectors ? 4 : 8, kRowStep = kSums ? 1 : 16, kTermStep = kSums ? 16 : 1;
  const int64_t run = kSums ? terms : 16, columns = bands.columns;
  for (int64_t row = 0; row < rows; row += kRows) {
    Vector sums[kRows][kWide] = {};
    const Vector* b = reinterpret_cast<const Vector*>(bands.band(column));
    for (int64_t first = 0; first < terms; first += run) {
      const float* a = pixels + (kSums ? place(0, row) : place(row, first));
#pragma GCC unroll 4
      for (int64_t k = 0; k < run; ++k, a += kTermStep, b += kWide)
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
          for (int j = 0; j < kWide; ++j) sums[i][j] += a[i * kRowStep] * b[j];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kWide; ++j) {
        Vector& to = vector_at(out + (row + i) * columns + column + j * kLanes);
        to = kSums ? to + sums[i][j] : sums[i][j];
      }
  }
}

// Calls `work(tiles, count, ahead)` for each block of the tiles in a part's images. So many images hold a block.
template <typename Work>
void for_blocks(const Windows& w, int part, const Images& result, int side, const Work& work) {
  const int64_t height = result.folded_height(), width = result.folded_width();
  const int64_t ahead = (kBlock - 1) / (((height - 1) / side + 1) * ((width - 1) / side + 1)) + 1;
  Tile tiles[kBlock];
  int64_t count = 0;
  for (int64_t image = w.first_of(part); image < w.first_of(part + 1); ++image)
    for (int64_t y = 0; y < height; y += side)
      for (int64_t x = 0; x < width; x += side) {
        tiles[count++] = {image, y, x};
        if (count == kBlock) work(tiles, count, ahead), count = 0;
      }
  if (count) work(tiles, count, ahead);
}

// One part's transformed pixels of the call's first operand.
class Pixels {
  const Images& images_;
  std::optional<Staged> staged_;

 public:
  Matrices points{kBlock, images_.depth()};

  Pixels(XLA_FFI_CallFrame* frame, const Windows& w, const Images& images, int taps) : images_(images) {
    if (w.pass != kImageGrad && Staged::is_needed(frame, w)) staged_.emplace(frame, w, taps);
  }

  void read(const Tile& tile, int64_t n) {
    const Images& from = staged_ ? staged_->of(tile.image) : images_;
    const Tile own = {staged_ ? 0 : tile.image, tile.y, tile.x};
    from.read<6, of_pixels>(own, points.apart, [&](int64_t c) { return points.of(0) + place(n, c); });
  }
};

// `weight(in, out, tap)` is an element of the filters.
template <int kTaps, typename Weight>
bool convolve(XLA_FFI_CallFrame* frame, const Windows& w, const Images& from, const Images& to, const Weight& weight) {
  constexpr int kSide = 7 - kTaps;
  const int64_t ins = from.depth(), outs = to.depth();
  Matrices filters{ins, outs};
  for (int64_t out = 0; out < outs; out += kLanes)
    for (int64_t in = 0; in < ins; ++in) {
      float taps[kTaps * kTaps][kLanes], *base = filters.bands(0).at(in, out);
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < kTaps * kTaps; ++tap) taps[tap][lane] = weight(in, out + lane, tap);
      transform<kTaps, 6, of_filter<kTaps>>(
          [&](int y, int x) { return vector_at(taps[kTaps * y + x]); },
          [&](int y, int x, Vector value) { vector_at(base + (6 * y + x) * filters.apart) = value; });
    }
  return in_parallel(frame, w.parts, [&](int part) {
    Pixels pixels(frame, w, from, kTaps);
    Matrices products{kBlock, outs};
    Floats sums(to.channels);
    for_blocks(w, part, to, kSide, [&](const Tile* tiles, int64_t count, int64_t ahead) {
      for (int64_t n = 0; n < count; ++n) pixels.read(tiles[n], n);
      for (int64_t point = 0; point < kPoints; ++point) {
        if (point < count) from.prefetch(tiles[point], kSide, ahead), to.prefetch(tiles[point], kSide, 0);
        for (int64_t column = 0; column < outs; column += Bands::kWidth)
          multiply<false>(pixels.points.of(point), count, ins, filters.bands(point), column, products.of(point));
      }
      for (int64_t n = 0; n < count; ++n)
        to.write<kSide>(tiles[n], products.apart, products.of(0) + n * outs, sums.data());
    });
    if (to.bias) std::copy_n(sums.data(), to.channels, values<float>(output(frame, 1)) + part * to.channels);
  });
}

// The products are summed over all tiles, and the parts' sums in their order, before they are restored.
template <int kTaps, typename Weight>
bool filter_grad(XLA_FFI_CallFrame* frame, const Windows& w, const Images& images, const Images& top, Weight weight) {
  constexpr int kSide = 7 - kTaps;
  const int64_t ins = images.depth(), outs = w.out_channels;
  std::vector<Matrices> sums;
  for (int part = 0; part < w.parts; ++part) sums.push_back({ins, outs});
  const bool done = in_parallel(frame, w.parts, [&](int part) {
    Pixels pixels(frame, w, images, kTaps);
    Matrices slopes{kBlock, outs};
    for_blocks(w, part, top, kSide, [&](const Tile* tiles, int64_t count, int64_t ahead) {
      for (int64_t n = 0; n < count; ++n) {
        pixels.read(tiles[n], n);
        top.read<kSide, evaluate<kSide>>(tiles[n], slopes.apart, [&](int64_t c) { return slopes.bands(0).at(n, c); });
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        if (point < count) images.prefetch(tiles[point], kSide, ahead), top.prefetch(tiles[point], kSide, ahead);
        for (int64_t column = 0; column < outs; column += Bands::kWidth)
          multiply<true>(pixels.points.of(point), ins, count, slopes.bands(point), column, sums[part].of(point));
      }
    });
  });
  for (int64_t out = 0; out < outs; out += kLanes)
    for (int64_t in = 0; in < ins; ++in) {
      const auto total = [&](int y, int x) {
        Vector sum = {};
        for (Matrices& own : sums) sum += vector_at(own.of(6 * y + x) + in * outs + out);
        return sum;
      };
      float taps[kTaps * kTaps][kLanes];
      transform<6, kTaps, restore_filter<kTaps>>(
          total, [&](int y, int x, Vector value) { vector_at(taps[kTaps * y + x]) = value; });
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < kTaps * kTaps; ++tap) weight(in, out + lane, tap) = taps[tap][lane];
    }
  return done;
}

// Where in a filter each folded channel has its first tap.
std::vector<int32_t> first_taps(const Windows& w) {
  const int planes = w.planar ? w.channels : 1;
  std::vector<int32_t> places;
  for (int plane = 0; plane < planes; ++plane)
    for (int y = 0; y < w.stride_y; ++y)
      for (int x = 0; x < w.stride_x; ++x)
        for (int c = 0; c < w.channels / planes; ++c) places.push_back(((plane + c) * w.rows + y) * w.columns + x);
  return places;
}

template <int kTaps>
bool run(XLA_FFI_CallFrame* frame, const Windows& w) {
  float *first = values<float>(input(frame, 1)), *second = values<float>(input(frame, 2)), *out = large_result(frame);
  const int64_t count = frame->args.size;
  const float* bias = count > 3 ? values<float>(input(frame, count - 1)) : nullptr;
  const float* inputs = w.pass == kImageGrad && bias ? values<float>(input(frame, 3)) : nullptr;
  const auto images = [&](float* values, int64_t above, int64_t left) {
    return Images{values, w.height, w.width, w.channels, above, left, w.stride_y, w.stride_x, bias, inputs};
  };
  const auto top = [&](float* values, int64_t above, int64_t left) {
    return Images{values, w.out_height, w.out_width, w.out_channels, above, left};
  };
  const std::vector<int32_t> places = first_taps(w);
  float* filters = w.pass == kFilterGrad ? out : second;
  const int64_t size = w.window_size(), down = w.stride_y * w.columns, across = w.stride_x;
  const auto weight = [=, places = places.data()](int64_t c, int64_t filter, int tap) -> float& {
    return filters[filter * size + places[c] + tap / kTaps * down + tap % kTaps * across];
  };
  if (w.pass == kForward)
    return convolve<kTaps>(frame, w, images(first, w.pad_top, w.pad_left), top(out, 0, 0), weight);
  if (w.pass == kFilterGrad)
    return filter_grad<kTaps>(frame, w, images(first, w.pad_top, w.pad_left), top(second, 0, 0), weight);
  // The images' gradient is the top's convolution with the filters turned round.
  const auto turned = [&](int64_t filter, int64_t c, int tap) { return weight(c, filter, kTaps * kTaps - 1 - tap); };
  return convolve<kTaps>(frame, w, top(first, kTaps - 1 - w.pad_top / w.stride_y, kTaps - 1 - w.pad_left / w.stride_x),
                         images(out, w.pad_top % w.stride_y, w.pad_left % w.stride_x), turned);
}

}  // namespace

// Takes what direct_convolution takes. For the images' gradient, their own channels must fill whole vectors.
extern "C" XLA_FFI_Error* winograd_convolution(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  try {
    const Windows& w = *values<Windows>(input(frame, 0));
    if ((w.rows == 3 * w.stride_y ? run<3> : run<2>)(frame, w)) return nullptr;
  } catch (const std::bad_alloc&) {
  }
  return error(frame, "Out of memory in a convolution.");
}
