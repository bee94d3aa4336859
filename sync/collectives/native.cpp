// Collectives in one node's shared memory, which XLA calls without entering Python. native.py drives them.

#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "_native.h"

namespace {

enum Operation { kSum, kSumOfChunk, kGather };
// Why Python is asked for help; and its answer, which it leaves in the window.
enum Trouble { kLate, kOutOfStep };
enum Verdict { kFine, kFailed, kRaise };

constexpr int32_t kFault = 1;  // FAILED in base.py

// Ranks meet by counting up a flag of their own and watching the others'. No two flags share a cache line.
struct Flag {
  int64_t meetings;
  int64_t calls[2];  // What the rank came for, to the even and to the odd meetings.
  int64_t padding[13];
};

// _Window in native.py has the same fields.
struct Window {
  int64_t rank, ranks, slot_bytes, whole_bytes, spin_nanoseconds;
  Flag* flags;
  char* slots;  // Two sets with one for each rank, used in turn: a rank may write the next while others read.
  char* whole;  // Room for a vector, which the ranks put together from their chunks.
  void (*python)(int trouble);
  const char* message;
  int64_t verdict, busy_nanoseconds, waiting_nanoseconds;
};

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t clamp(int64_t length, int64_t most) { return length < 0 ? 0 : length > most ? most : length; }

void ask_python(Window& w, Trouble trouble) {
  // A signal's handler may raise before the callback's first line.
  w.verdict = kRaise;
  w.message = "The wait for the other ranks was interrupted.";
  w.python(trouble);
}

// Whatever the ranks wrote before this can be read after it. A long wait is left to Python, which watches for more.
bool meet(Window& w, int64_t call) {
  Flag& own = w.flags[w.rank];
  const int64_t count = own.meetings + 1, start = now();
  own.calls[count % 2] = call;
  __atomic_store_n(&own.meetings, count, __ATOMIC_RELEASE);
  for (int64_t rank = 0; rank < w.ranks && !w.verdict; ++rank) {
    for (int looks = 0; !w.verdict && __atomic_load_n(&w.flags[rank].meetings, __ATOMIC_ACQUIRE) < count; ++looks) {
      if (looks < 256) continue;
      if (now() - start < w.spin_nanoseconds) sched_yield();
      else ask_python(w, kLate);
    }
    if (!w.verdict && w.flags[rank].calls[count % 2] != call) ask_python(w, kOutOfStep);
  }
  w.waiting_nanoseconds += now() - start;
  return !w.verdict;
}

// Sums `in` over the ranks in their order, a slot's worth at a time. A scale of 0 masks.
// With one chunk `out` gets it all, and may be `in`. With a chunk for each rank, it gets this rank's.
template <typename T>
bool reduce(Window& w, int64_t call, const T* in, int64_t length, T scale, int64_t chunks, T* out) {
  const int64_t width = (length + chunks - 1) / chunks, own = w.rank % chunks;
  const int64_t slot = w.slot_bytes / sizeof(T), piece = slot / chunks;
  for (int64_t at = 0; at < width; at += piece) {
    T* set = reinterpret_cast<T*>(w.slots) + (w.flags[w.rank].meetings + 1) % 2 * w.ranks * slot;
    auto count_in = [&](int64_t chunk) { return clamp(clamp(length - chunk * width, width) - at, piece); };
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      T* __restrict to = set + w.rank * slot + chunk * piece;
      const T* from = in + chunk * width + at;
      const int64_t count = count_in(chunk);
      if (scale > 0) for (int64_t i = 0; i < count; ++i) to[i] = scale * from[i];
      else memset(to, 0, count * sizeof(T));
    }
    if (!meet(w, call)) return false;
    const T* part = set + own * piece;
    T* __restrict sum = out + at;
    const int64_t count = count_in(own);
    for (int64_t i = 0; i < count; ++i) sum[i] = part[i] + part[slot + i];
    for (int64_t rank = 2; rank < w.ranks; ++rank)
      for (int64_t i = 0; i < count; ++i) sum[i] += part[rank * slot + i];
  }
  return true;
}

// A gather that fails leaves `out` as it was.
template <typename T>
bool exchange(Window& w, int operation, const T* in, int64_t length, const T* other, T* out) {
  const int64_t bytes = length * sizeof(T), width = (length + w.ranks - 1) / w.ranks;
  const int64_t call = (length * 16 + sizeof(T)) * 4 + operation;
  T* own = reinterpret_cast<T*>(w.whole) + w.rank * width;
  if (operation == kSumOfChunk) return reduce(w, call, in, length, *other, w.ranks, out);
  if (operation == kGather) {
    if (!meet(w, call)) return false;  // Others may still be reading the last one.
    memcpy(own, other, clamp(length - w.rank * width, width) * sizeof(T));
  } else {
    // If each sums everything itself, they meet only once. For two that is also the least copying.
    const bool each_sums_all = w.ranks == 2 || bytes * w.ranks <= w.slot_bytes || bytes > w.whole_bytes;
    if (each_sums_all) return reduce(w, call, in, length, *other, 1, out);
    if (!reduce(w, call, in, length, *other, w.ranks, own)) return false;
  }
  if (!meet(w, call)) return false;
  memcpy(out, w.whole, bytes);
  return true;
}

// Returns whether it went well. A sum that did not is NaN.
template <typename T>
bool run(Window& w, int operation, XLA_FFI_Buffer* in, XLA_FFI_Buffer* other, XLA_FFI_Buffer* out) {
  T* result = values<T>(out);
  if (!w.verdict && exchange(w, operation, values<T>(in), in->dims[0], values<T>(other), result)) return true;
  if (operation != kGather)
    for (int64_t i = 0; i < out->dims[0]; ++i) result[i] = __builtin_nan("");
  return false;
}

}  // namespace

// The windows by their numbers, or null. A program holds the number and no address, so that JAX can cache it.
extern "C" {
Window** windows;
}

// Takes a vector; its scale, or for a gather this rank's chunk; the fault; and the window's number with the operation.
// Gives the result and the fault.
extern "C" XLA_FFI_Error* collective(XLA_FFI_CallFrame* frame) {
  if (answer_inquiry(frame)) return nullptr;
  const int32_t fault = *values<int32_t>(input(frame, 2)), *order = values<int32_t>(input(frame, 3));
  Window* w = windows[order[0]];
  if (!w) return error(frame, "The optimizer that this program was traced from is closed, or no longer exists.");
  const int64_t start = now();
  const auto typed = input(frame, 0)->dtype == XLA_FFI_DataType_F64 ? run<double> : run<float>;
  const bool fine = typed(*w, order[1], input(frame, 0), input(frame, 1), output(frame, 0));
  w->busy_nanoseconds += now() - start;
  *values<int32_t>(output(frame, 1)) = fine ? fault : kFault;
  if (w->verdict != kRaise) return nullptr;
  w->verdict = kFine;
  return error(frame, w->message);
}
