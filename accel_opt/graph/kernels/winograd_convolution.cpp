// A 3 x 3 convolution of stride 1 and its two gradients, with a quarter of the multiplications. convolution.py calls it.
//
// The result is cut into tiles of 4 x 4, each from 6 x 6 pixels. Once those are transformed, each of the 36 points is one
// matrix product over the channels. Both counts of channels must fill whole vectors.

#include "bands.h"
#include "pages.h"
#include "threads.h"
#include "windows.h"
#include "winograd.h"

namespace {

// The tiles that are transformed at once. They stay in the cache, and fill the tiles of a product.
constexpr int64_t kPoints = 36, kBlock = 32;

// Where a tile has a channel, among the transformed pixels of one point. Constant steps make for quicker products.
constexpr int64_t place(int64_t tile, int64_t channel) { return (channel / 16 * kBlock + tile) * 16 + channel % 16; }

// The first row and column of a tile of the result, and its image.
struct Tile {
  int64_t image, y, x;
};

// A batch with its channels last. A tile's square in it begins `above` and `left` of the tile.
struct Images {
  float* values;
  int64_t height, width, channels, above = 0, left = 0;
  // If there is a bias, what is read is the ReLU of the values plus that. What is written is a gradient, which then
  // passes only where `inputs` plus that is above 0.
  const float *bias = nullptr, *inputs = nullptr;

  // Calls `work(channel, is_inside, at)` for each vector of channels. Both functions take a row and a column.
  template <int kSide, typename Work>
  void for_square(const Tile& tile, const Work& work) const {
    const int64_t top = tile.y - above, first = tile.x - left, line = width * channels, step = channels;
    const int64_t corner = ((tile.image * height + top) * width + first) * channels;
    const auto each = [&](const auto& is_inside) {
      for (int64_t c = 0; c < step; c += kLanes)
        work(c, is_inside, [=, base = values + corner + c](int y, int x) { return base + y * line + x * step; });
    };
    if (top >= 0 && first >= 0 && top + kSide <= height && first + kSide <= width)
      return each([](int, int) { return true; });
    unsigned rows = 0, columns = 0;
    for (int n = 0; n < kSide; ++n)
      rows |= (uint64_t(top + n) < uint64_t(height)) << n, columns |= (uint64_t(first + n) < uint64_t(width)) << n;
    each([=](int y, int x) { return (rows >> y & columns >> x & 1) != 0; });
  }

  // A tile's 36 points go to `to(channel)`, `apart` floats from each other. What lies outside the image is 0.
  template <int kSide, Line<6> (*kTransform)(const Line<kSide>&), typename To>
  void read(const Tile& tile, int64_t apart, const To& to) const {
    for_square<kSide>(tile, [&](int64_t c, const auto& is_inside, const auto& at) {
      const auto with = [&](const auto& decoded) {
        transform<kSide, 6, kTransform>(
            [=](int y, int x) { return is_inside(y, x) ? decoded(vector_at(at(y, x))) : Vector{}; },
            [apart, base = to(c)](int y, int x, Vector value) { vector_at(base + (6 * y + x) * apart) = value; });
      };
      if (kSide == 4 || !bias) return with([](Vector value) { return value; });
      with([own = vector_at(bias + c)](Vector value) -> Vector { return rectified(value + own); });
    });
  }

  // Fetching the pixels that a tile has to itself, while others are multiplied, hides the wait for memory.
  // GCC takes a function that only prefetches to do nothing, and drops its calls unless it is inlined first.
  __attribute__((always_inline)) void prefetch(const Tile& tile, int64_t images_ahead) const {
    if (channels > 32) return;  // The processor foresees such long runs by itself.
    const int64_t corner = (((tile.image + images_ahead) * height + tile.y) * width + tile.x) * channels;
    for (const float* batch : {static_cast<const float*>(values), inputs})
      for (int y = 0; batch && y < 4; ++y)
        for (int64_t at = 0; at < 4 * channels; at += 16)
          __builtin_prefetch(batch + corner + y * width * channels + at, 0, 2);
  }

  // So many images hold a block.
  int64_t per_block() const { return (kBlock - 1) / ((height + 3) / 4 * ((width + 3) / 4)) + 1; }

  // What passes a ReLU is also added to each channel's entry of `sums`.
  void write(const Tile& tile, int64_t apart, float* points, float* sums) const {
    for_square<4>(tile, [&](int64_t c, const auto& is_inside, const auto& at) {
      const auto with = [&](const auto& passed) {
        transform<6, 4, restore>([=](int y, int x) { return vector_at(points + (6 * y + x) * apart + c); },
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
};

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

// Calls `work(tiles, count)` for each block of the tiles in a part's images.
template <typename Work>
void for_blocks(const Windows& w, int part, const Images& result, const Work& work) {
  Tile tiles[kBlock];
  int64_t count = 0;
  for (int64_t image = w.first_of(part); image < w.first_of(part + 1); ++image)
    for (int64_t y = 0; y < result.height; y += 4)
      for (int64_t x = 0; x < result.width; x += 4) {
        tiles[count++] = {image, y, x};
        if (count == kBlock) work(tiles, count), count = 0;
      }
  if (count) work(tiles, count);
}

// `weight(in, out, tap)` is an element of the filters.
template <typename Weight>
bool convolve(XLA_FFI_CallFrame* frame, const Windows& w, const Images& from, const Images& to, const Weight& weight) {
  Matrices filters{from.channels, to.channels};
  for (int64_t out = 0; out < to.channels; out += kLanes)
    for (int64_t in = 0; in < from.channels; ++in) {
      float taps[9][kLanes], *base = filters.bands(0).at(in, out);
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < 9; ++tap) taps[tap][lane] = weight(in, out + lane, tap);
      transform<3, 6, of_filter>(
          [&](int y, int x) { return vector_at(taps[3 * y + x]); },
          [&](int y, int x, Vector value) { vector_at(base + (6 * y + x) * filters.apart) = value; });
    }
  return in_parallel(frame, w.parts, [&](int part) {
    Matrices pixels{kBlock, from.channels}, products{kBlock, to.channels};
    const int64_t ahead = to.per_block();
    Floats sums(to.channels);
    for_blocks(w, part, to, [&](const Tile* tiles, int64_t count) {
      for (int64_t n = 0; n < count; ++n)
        from.read<6, of_pixels>(tiles[n], pixels.apart, [&](int64_t c) { return pixels.of(0) + place(n, c); });
      for (int64_t point = 0; point < kPoints; ++point) {
        if (point < count) from.prefetch(tiles[point], ahead), to.prefetch(tiles[point], 0);
        for (int64_t column = 0; column < to.channels; column += Bands::kWidth)
          multiply<false>(pixels.of(point), count, from.channels, filters.bands(point), column, products.of(point));
      }
      for (int64_t n = 0; n < count; ++n)
        to.write(tiles[n], products.apart, products.of(0) + n * to.channels, sums.data());
    });
    if (to.bias) std::copy_n(sums.data(), to.channels, values<float>(output(frame, 1)) + part * to.channels);
  });
}

// The products are summed over all tiles, and the parts' sums in their order, before they are restored.
bool filter_grad(XLA_FFI_CallFrame* frame, const Windows& w, const Images& images, const Images& top, float* out) {
  std::vector<Matrices> sums;
  for (int part = 0; part < w.parts; ++part) sums.push_back({w.channels, w.out_channels});
  const bool done = in_parallel(frame, w.parts, [&](int part) {
    Matrices pixels{kBlock, w.channels}, slopes{kBlock, w.out_channels};
    const int64_t ahead = top.per_block();
    for_blocks(w, part, top, [&](const Tile* tiles, int64_t count) {
      for (int64_t n = 0; n < count; ++n) {
        images.read<6, of_pixels>(tiles[n], pixels.apart, [&](int64_t c) { return pixels.of(0) + place(n, c); });
        top.read<4, of_top>(tiles[n], slopes.apart, [&](int64_t c) { return slopes.bands(0).at(n, c); });
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        if (point < count) images.prefetch(tiles[point], ahead), top.prefetch(tiles[point], ahead);
        for (int64_t column = 0; column < w.out_channels; column += Bands::kWidth)
          multiply<true>(pixels.of(point), w.channels, count, slopes.bands(point), column, sums[part].of(point));
      }
    });
  });
  for (int64_t filter = 0; filter < w.out_channels; filter += kLanes)
    for (int64_t c = 0; c < w.channels; ++c) {
      const auto total = [&](int y, int x) {
        Vector sum = {};
        for (Matrices& own : sums) sum += vector_at(own.of(6 * y + x) + c * w.out_channels + filter);
        return sum;
      };
      float taps[9][kLanes];
      transform<6, 3, restore_filter>(total, [&](int y, int x, Vector value) { vector_at(taps[3 * y + x]) = value; });
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < 9; ++tap) out[((filter + lane) * w.channels + c) * 9 + tap] = taps[tap][lane];
    }
  return done;
}

bool run(XLA_FFI_CallFrame* frame, const Windows& w, float* first, float* second, float* out) {
  const int64_t count = frame->args.size;
  const float* bias = count > 3 ? values<float>(input(frame, count - 1)) : nullptr;
  const float* inputs = count > 4 ? values<float>(input(frame, 3)) : nullptr;
  const auto images = [&](float* values, int64_t above, int64_t left) {
    return Images{values, w.height, w.width, w.channels, above, left, bias, inputs};
  };
  const auto top = [&](float* values, int64_t above, int64_t left) {
    return Images{values, w.out_height, w.out_width, w.out_channels, above, left};
  };
  const auto weight = [&](int64_t c, int64_t filter, int tap) { return second[(filter * w.channels + c) * 9 + tap]; };
  if (w.pass == kForward) return convolve(frame, w, images(first, w.pad_top, w.pad_left), top(out, 0, 0), weight);
  if (w.pass == kFilterGrad) return filter_grad(frame, w, images(first, w.pad_top, w.pad_left), top(second, 0, 0), out);
  // The images' gradient is the top's convolution with the filters turned round.
  return convolve(frame, w, top(first, 2 - w.pad_top, 2 - w.pad_left), images(out, 0, 0),
                  [&](int64_t filter, int64_t c, int tap) { return weight(c, filter, 8 - tap); });
}

}  // namespace

// Takes what direct_convolution takes, but only floats with their channels last.
extern "C" XLA_FFI_Error* winograd_convolution(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  try {
    float *first = values<float>(input(frame, 1)), *second = values<float>(input(frame, 2));
    if (run(frame, *values<Windows>(input(frame, 0)), first, second, large_result(frame))) return nullptr;
  } catch (const std::bad_alloc&) {
  }
  return error(frame, "Out of memory in a convolution.");
}
