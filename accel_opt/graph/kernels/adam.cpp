// Adam's update in one pass over memory, in place. optim/fused_adam.py calls it.

#include <math.h>

#include <algorithm>

#include "threads.h"

namespace {

struct Scalars {
  float ok, gradient_decay, unit, clip, beta1, share1, beta2, share2, correction, epsilon, direction_decay, rate;
};

// A parameter may be infinite, as a mask is, so a decay of 0 must not multiply it.
template <bool kDecays>
void update(const Scalars s, int64_t count, const float* __restrict gradient, float* __restrict theta,
            float* __restrict m, float* __restrict v) {
  for (int64_t n = 0; n < count; ++n) {
    const float g = (kDecays ? gradient[n] + s.gradient_decay * theta[n] : gradient[n]) * s.unit * s.clip;
    m[n] = s.beta1 * m[n] + s.share1 * g;
    v[n] = s.beta2 * v[n] + s.share2 * g * g;
    const float direction = s.correction * m[n] / (sqrtf(v[n]) + s.epsilon);
    theta[n] -= s.rate * (kDecays ? direction + s.direction_decay * theta[n] : direction);
  }
}

}  // namespace

// Takes the number of parts, theta, m, v, the scalars and the gradient's pieces. The results are those three again.
extern "C" XLA_FFI_Error* adam(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const int parts = *values<int32_t>(input(frame, 0));
  const Scalars& scalars = *values<Scalars>(input(frame, 4));
  if (!scalars.ok) return nullptr;
  float *theta = values<float>(output(frame, 0)), *m = values<float>(output(frame, 1));
  float* v = values<float>(output(frame, 2));
  const auto run = scalars.gradient_decay || scalars.direction_decay ? update<true> : update<false>;
  const int64_t size = output(frame, 0)->dims[0];
  in_parallel(frame, parts, [&](int part) {
    for (int64_t piece = 5, start = 0; piece < frame->args.size; start += input(frame, piece++)->dims[0]) {
      const int64_t first = std::max(start, size * part / parts);
      const int64_t end = std::min(start + input(frame, piece)->dims[0], size * (part + 1) / parts);
      const float* gradient = values<float>(input(frame, piece));
      if (first < end) run(scalars, end - first, gradient + first - start, theta + first, m + first, v + first);
    }
  });
  return nullptr;
}
