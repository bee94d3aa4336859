// XLA takes a large program's buffers from the system anew for each call, and a fault for every 4 KB of them can cost a
// quarter of a step. Huge pages need few faults.

#pragma once

#include <sys/mman.h>

#include "_native.h"

// The kernel's first result, of floats. If it is large, Linux is asked for huge pages there, which it may refuse.
inline float* large_result(XLA_FFI_CallFrame* frame) {
  constexpr uintptr_t kPage = 1 << 21;
  const XLA_FFI_Buffer* result = output(frame, 0);
  uintptr_t bytes = sizeof(float);
  for (int64_t axis = 0; axis < result->rank; ++axis) bytes *= result->dims[axis];
  const uintptr_t begin = reinterpret_cast<uintptr_t>(result->data);
  const uintptr_t first = begin / kPage * kPage, end = (begin + bytes + kPage - 1) / kPage * kPage;
  if (bytes >= kPage / 2) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  return static_cast<float*>(result->data);
}
