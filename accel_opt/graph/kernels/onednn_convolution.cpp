// A convolution and its two gradients by oneDNN, on float images with their channels last. convolution.py calls it.
//
// oneDNN keeps the code that it generates for a shape. It runs on one thread, once for each part of the batch.

#include <omp.h>

#include <vector>

#include "dnnl.hpp"
#include "pages.h"
#include "threads.h"
#include "windows.h"

namespace {

using dnnl::memory;
using Tag = memory::format_tag;

// OpenMP's count belongs to the calling thread, which may be one that also runs a user's code.
struct OneThread {
  const int before = omp_get_max_threads();
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(before); }
};

// The arrays begin at the part's first image. One of the three is the result.
void run_part(const Windows& w, int64_t count, float* images, float* filters, float* top) {
  static const dnnl::engine& engine = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  const OneThread one_thread;
  dnnl::stream stream(engine);
  const auto f32 = memory::data_type::f32;
  const memory::dims shape = {w.out_channels, w.channels, w.rows, w.columns}, strides = {w.stride_y, w.stride_x};
  const memory::dims before = {w.pad_top, w.pad_left};
  const memory::dims after = {std::max(0, (w.out_height - 1) * w.stride_y + w.rows - w.height - w.pad_top),
                              std::max(0, (w.out_width - 1) * w.stride_x + w.columns - w.width - w.pad_left)};
  const memory::desc x({count, w.channels, w.height, w.width}, f32, Tag::nhwc), any(shape, f32, Tag::any);
  const memory::desc y({count, w.out_channels, w.out_height, w.out_width}, f32, Tag::nhwc);
  memory inner(x, engine, images), plain({shape, f32, Tag::oihw}, engine, filters), outer(y, engine, top);
  const auto direct = dnnl::algorithm::convolution_direct;
  const dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, direct, x, any, y,
                                                          strides, before, after);
  const auto packed = [&](const memory::desc& layout) {
    memory result(layout, engine);
    dnnl::reorder(plain, result).execute(stream, plain, result);
    return result;
  };
  if (w.pass == kForward) {
    dnnl::convolution_forward(forward).execute(
        stream, {{DNNL_ARG_SRC, inner}, {DNNL_ARG_WEIGHTS, packed(forward.weights_desc())}, {DNNL_ARG_DST, outer}});
  } else if (w.pass == kImageGrad) {
    const dnnl::convolution_backward_data::primitive_desc plan(engine, direct, x, any, y, strides, before, after,
                                                               forward);
    dnnl::convolution_backward_data(plan).execute(
        stream,
        {{DNNL_ARG_DIFF_SRC, inner}, {DNNL_ARG_WEIGHTS, packed(plan.weights_desc())}, {DNNL_ARG_DIFF_DST, outer}});
  } else {
    const dnnl::convolution_backward_weights::primitive_desc plan(engine, direct, x, any, y, strides, before, after,
                                                                  forward);
    memory sums(plan.diff_weights_desc(), engine);
    dnnl::convolution_backward_weights(plan).execute(
        stream, {{DNNL_ARG_SRC, inner}, {DNNL_ARG_DIFF_WEIGHTS, sums}, {DNNL_ARG_DIFF_DST, outer}});
    dnnl::reorder(sums, plain).execute(stream, sums, plain);
  }
  stream.wait();
}

}  // namespace

// Takes what direct_convolution takes. For the filters' gradient, its second result has room for the other parts' sums.
extern "C" XLA_FFI_Error* onednn_convolution(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const Windows& w = *values<Windows>(input(frame, 0));
  float *first = values<float>(input(frame, 1)), *second = values<float>(input(frame, 2));
  float *out = large_result(frame), *others = values<float>(output(frame, 1));
  float *images = w.pass == kImageGrad ? out : first;
  float *top = w.pass == kForward ? out : w.pass == kImageGrad ? first : second;
  const int64_t size = w.window_size() * w.out_channels;
  const bool done = in_parallel(frame, w.parts, [&](int part) {
    float* filters = w.pass != kFilterGrad ? second : part ? others + (part - 1) * size : out;
    const int64_t at = w.first_of(part);
    run_part(w, w.first_of(part + 1) - at, images + at * w.image_size(), filters, top + at * w.out_size());
  });
  if (!done) return error(frame, "oneDNN failed in a convolution. It may be out of memory.");
  for (int part = 1; w.pass == kFilterGrad && part < w.parts; ++part)
    for (int64_t n = 0; n < size; ++n) out[n] += others[(part - 1) * size + n];
  return nullptr;
}
