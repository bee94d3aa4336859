// Spreads the parts of a call over XLA's own threads, so that no second pool competes with them.

#pragma once

#include <sched.h>

#include <atomic>
#include <exception>
#include <memory>

#include "_native.h"

// Calls `work(part)` once for each part. Returns false if one of them threw.
//
// The caller takes parts too, and waits only for those that have begun. So a pool that is busy cannot block it.
template <typename Work>
bool in_parallel(XLA_FFI_CallFrame* frame, int parts, const Work& work) {
  struct Job {
    const Work* work;
    int parts;
    std::atomic<int> begun{0}, done{0};
    std::atomic<bool> failed{false};

    void run() {
      for (int part; (part = begun++) < parts; ++done) {
        try {
          (*work)(part);
        } catch (const std::exception&) {
          failed = true;
        }
      }
    }
  };
  // A helper may wake after the call has returned, and so holds the job itself.
  using Held = std::shared_ptr<Job>;
  const Held job(new Job{&work, parts});
  const auto help = [](void* held) { (*std::unique_ptr<Held>(static_cast<Held*>(held)))->run(); };
  for (int helpers = 1; helpers < parts; ++helpers) {
    XLA_FFI_ThreadPool_Schedule_Args task = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help,
                                             new Held(job)};
    if (XLA_FFI_Error* no_pool = frame->api->XLA_FFI_ThreadPool_Schedule(&task)) {
      XLA_FFI_Error_Destroy_Args destroy = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, no_pool};
      frame->api->XLA_FFI_Error_Destroy(&destroy);
      delete static_cast<Held*>(task.data);
      break;
    }
  }
  job->run();
  while (job->done < parts) sched_yield();
  return !job->failed;
}
