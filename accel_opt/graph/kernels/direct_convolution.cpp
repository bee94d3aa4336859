// A convolution and its two gradients, each as an indirect product. convolution.py calls it.
//
// A few images at a time are staged: copied into a buffer that stays in the cache, as floats and with their padding.

#include "decoding.h"
#include "indirect_product.h"
#include "pages.h"
#include "threads.h"
#include "windows.h"

namespace {

// The positions of the window in one product, which whole tiles cover; and the floats that are staged at once.
constexpr int64_t kBlock = 240, kStaged = 1 << 15;

// Where things lie among the staged images. A line is a row of one plane, or of all channels if those are last.
struct Layout : Windows {
  int64_t planes, depth, line, padded_line, padded_plane, padded_size, staged_images;
  // Of each position in the staged images; of each element of a window from its corner; and of that in a filter.
  Table corners, taps, weights;

  explicit Layout(const Windows& windows) : Windows(windows) {
    planes = planar ? channels : 1, depth = planar ? 1 : channels, line = width * depth;
    padded_line = std::max(pad_left + width, (out_width - 1) * stride_x + columns) * depth;
    padded_plane = std::max(pad_top + height, (out_height - 1) * stride_y + rows) * padded_line;
    padded_size = planes * padded_plane;
    staged_images = std::clamp<int64_t>(std::min(2 * kBlock / positions(), kStaged / padded_size), 1, batch);
    corners.resize(staged_images * positions()), taps.resize(window_size()), weights.resize(window_size());
    for (int64_t n = 0, at = 0; n < staged_images; ++n)
      for (int64_t y = 0; y < out_height; ++y)
        for (int64_t x = 0; x < out_width; ++x)
          corners[at++] = n * padded_size + y * stride_y * padded_line + x * stride_x * depth;
    for (int64_t plane = 0, at = 0; plane < planes; ++plane)
      for (int64_t y = 0; y < rows; ++y)
        for (int64_t x = 0; x < columns; ++x)
          for (int64_t c = 0; c < depth; ++c, ++at) {
            taps[at] = plane * padded_plane + y * padded_line + x * depth + c;
            weights[at] = ((plane + c) * rows + y) * columns + x;
          }
  }

  // Whether to take a window's elements two at a time, and give each filter two columns. With few filters a product
  // waits for loading the elements, and this halves the loads. Only a large window repays the work on the result.
  bool in_pairs() const {
    const bool fills_one_band = 2 * out_channels <= Bands::kWidth && 2 * out_channels % kLanes == 0;
    return fills_one_band && columns * depth % 2 == 0 && window_size() >= 128;
  }

  // The first of every so many.
  Table taps_by(int64_t each) const {
    Table firsts(taps.size() / each);
    for (size_t k = 0; k < firsts.size(); ++k) firsts[k] = taps[each * k];
    return firsts;
  }

  // Calls `visit(offset in the batch, offset in its image, offset among the staged images)` for each line.
  template <typename Visit>
  void for_lines(int64_t first, int64_t count, const Visit& visit) const {
    for (int64_t n = 0; n < count; ++n)
      for (int64_t plane = 0, within = 0; plane < planes; ++plane)
        for (int64_t y = 0; y < height; ++y, within += line)
          visit((first + n) * image_size() + within, within,
                n * padded_size + plane * padded_plane + (y + pad_top) * padded_line + pad_left * depth);
  }

  // For a part's images, a few at a time: `begin(first, count)`, then `block(position in the batch, corners)` for each
  // block of their positions, then `end(first, count)`.
  template <typename Begin, typename Block, typename End>
  void sweep(int part, const Begin& begin, const Block& block, const End& end) const {
    for (int64_t first = first_of(part), last = first_of(part + 1); first < last; first += staged_images) {
      const int64_t count = std::min(staged_images, last - first), total = count * positions();
      begin(first, count);
      for (int64_t at = 0; at < total; at += kBlock)
        block(first * positions() + at, Offsets{corners.data() + at, std::min(kBlock, total - at)});
      end(first, count);
    }
  }
};

void stage(XLA_FFI_CallFrame* frame, const Layout& layout, int64_t first, int64_t count, float* staged) {
  with_lines(frame, layout.line, [&](const auto& read) {
    layout.for_lines(first, count, [&](int64_t from, int64_t within, int64_t to) { read(from, within, staged + to); });
  });
}

constexpr auto nothing = [](int64_t, int64_t) {};

template <bool kPairs>
bool forward(XLA_FFI_CallFrame* frame, const Layout& layout) {
  const float* filters = values<float>(input(frame, 2));
  float* out = large_result(frame);
  constexpr int64_t kEach = kPairs ? 2 : 1;
  const int64_t window = layout.window_size(), columns = kEach * layout.out_channels;
  const Table taps = layout.taps_by(kEach), places = multiples(kBlock, columns);
  Floats packed(Bands::room(window / kEach, columns));
  const Bands bands = {packed.data(), window / kEach, columns};
  bands.fill(bands.depth,
             [&](int64_t k, int64_t j) { return filters[j / kEach * window + layout.weights[k * kEach + j % kEach]]; });
  return in_parallel(frame, layout.parts, [&](int part) {
    Floats staged(layout.staged_images * layout.padded_size), halves(kPairs * kBlock * columns);
    const auto begin = [&](int64_t first, int64_t count) { stage(frame, layout, first, count, staged.data()); };
    const auto block = [&](int64_t position, Offsets corners) {
      float *to = out + position * layout.out_channels, *both = halves.data();
      indirect_product<false, kPairs>(staged.data(), corners, all(taps), bands, kPairs ? both : to, places.data());
#pragma GCC ivdep
      for (int64_t n = 0; n < kPairs * corners.count * columns / 2; ++n) to[n] = both[2 * n] + both[2 * n + 1];
    };
    layout.sweep(part, begin, block, nothing);
  });
}

// Each position adds to the rows of its window, and a row of a window is one run of floats.
// Inputs 3 and 4, if there are any, are a ReLU's input and bias. The result is then masked, and each part sums its own.
bool image_grad(XLA_FFI_CallFrame* frame, const Layout& layout) {
  const float *top = values<float>(input(frame, 1)), *filters = values<float>(input(frame, 2));
  float* out = large_result(frame);
  const int64_t window = layout.window_size(), run = layout.columns * layout.channels;
  const int64_t room = Bands::room(layout.out_channels, run);
  Floats packed(layout.rows * room);
  const auto row = [&](int64_t y) { return Bands{packed.data() + y * room, layout.out_channels, run}; };
  for (int64_t y = 0; y < layout.rows; ++y)
    row(y).fill(layout.out_channels,
                [&](int64_t filter, int64_t j) { return filters[filter * window + layout.weights[y * run + j]]; });
  const Table positions = multiples(kBlock, layout.out_channels), terms = multiples(layout.out_channels, 1);
  return in_parallel(frame, layout.parts, [&](int part) {
    Floats staged(layout.staged_images * layout.padded_size);
    const auto begin = [&](int64_t, int64_t count) { std::fill_n(staged.data(), count * layout.padded_size, 0.f); };
    const auto block = [&](int64_t position, Offsets corners) {
      for (int64_t y = 0; y < layout.rows; ++y)
        indirect_product<true>(top + position * layout.out_channels, {positions.data(), corners.count}, all(terms),
                               row(y), staged.data() + y * layout.padded_line, corners.at);
    };
    const bool masks = frame->args.size == 5;
    const int64_t line = layout.line;
    std::vector<float> biases, sums(masks * line);
    if (masks) biases = along_line(values<float>(input(frame, 4)), layout.channels, line);
    const auto end = [&](int64_t first, int64_t count) {
      layout.for_lines(first, count, [&](int64_t to, int64_t, int64_t from) {
        const float* slope = staged.data() + from;
        if (!masks) return void(memcpy(out + to, slope, line * sizeof(float)));
        const float *image = values<float>(input(frame, 3)) + to, *bias = biases.data();
        float* sum = sums.data();
#pragma GCC ivdep
        for (int64_t n = 0; n < line; ++n) sum[n] += out[to + n] = where_positive(image[n] + bias[n], slope[n]);
      });
    };
    layout.sweep(part, begin, block, end);
    if (!masks) return;
    float* totals = values<float>(output(frame, 1)) + part * layout.channels;
    std::fill_n(totals, layout.channels, 0.f);
    for (int64_t n = 0; n < line; ++n) totals[n % layout.channels] += sums[n];
  });
}

// The forward product with its rows and terms exchanged. The parts' sums are added in their order.
template <bool kPairs>
bool filter_grad(XLA_FFI_CallFrame* frame, const Layout& layout) {
  const float* top = values<float>(input(frame, 2));
  float* out = large_result(frame);
  constexpr int64_t kEach = kPairs ? 2 : 1;
  const int64_t window = layout.window_size(), filters = layout.out_channels, columns = kEach * filters;
  const Table taps = layout.taps_by(kEach), places = multiples(taps.size(), columns);
  std::vector<Floats> sums(layout.parts, Floats(window * filters));
  const bool done = in_parallel(frame, layout.parts, [&](int part) {
    Floats staged(layout.staged_images * layout.padded_size), packed(Bands::room(kBlock, columns));
    const Bands bands = {packed.data(), kBlock, columns};
    const auto begin = [&](int64_t first, int64_t count) { stage(frame, layout, first, count, staged.data()); };
    const auto block = [&](int64_t position, Offsets corners) {
      const float* own = top + position * filters;
      if constexpr (kPairs) {
        float* twice = bands.band(0);
#pragma GCC ivdep
        for (int64_t n = 0; n < corners.count * filters; ++n) twice[2 * n] = twice[2 * n + 1] = own[n];
      } else {
        bands.fill(corners.count, [=](int64_t k, int64_t filter) { return own[k * filters + filter]; });
      }
      indirect_product<true, kPairs>(staged.data(), all(taps), corners, bands, sums[part].data(), places.data());
    };
    layout.sweep(part, begin, block, nothing);
  });
  float* total = sums[0].data();
  for (int part = 1; part < layout.parts; ++part)
    for (int64_t n = 0; n < window * filters; ++n) total[n] += sums[part].data()[n];
  for (int64_t first = 0; first < filters; first += 4)  // More would be read from one cache line, and written to many.
    for (int64_t k = 0; k < window; ++k)
      for (int64_t filter = first; filter < std::min(first + 4, filters); ++filter)
        out[filter * window + layout.weights[k]] = total[places[k / kEach] + filter * kEach + k % kEach];
  return done;
}

}  // namespace

// Takes the windows, and then (images, filters), (top, filters) or (images, top). Filters are (out, in, rows, columns).
extern "C" XLA_FFI_Error* direct_convolution(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  try {
    const Layout layout(*values<Windows>(input(frame, 0)));
    auto pass = image_grad;
    if (layout.pass == kForward) pass = layout.in_pairs() ? forward<true> : forward<false>;
    if (layout.pass == kFilterGrad) pass = layout.in_pairs() ? filter_grad<true> : filter_grad<false>;
    if (pass(frame, layout)) return nullptr;
  } catch (const std::bad_alloc&) {
  }
  return error(frame, "Out of memory in a convolution.");
}
