// The threads that torch's operators run on. at::parallel_for needs -fopenmp, which links the
// compiler's own OpenMP runtime, and a second runtime's threads would compete with torch's. So the
// shim links none, and the dynamic loader finds these functions where it finds them for libtorch.
#pragma once

#include <ATen/Parallel.h>

#include <exception>
#include <mutex>
#include <thread>

#include "core.h"

#if AT_PARALLEL_OPENMP
extern "C" {
// What g++ makes of `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_num_procs() noexcept;
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
void omp_set_num_threads(int) noexcept;
}
#endif

namespace torchshim {

// OpenMP's threads do not survive a fork.
inline size_t usable_threads() { return fork_depth() > 0 ? 1 : at::get_num_threads(); }

#if AT_PARALLEL_OPENMP

inline size_t usable_cores() { return omp_get_num_procs(); }

// torch::set_num_threads would apply to the whole process.
inline void run_operators_on_one_thread() {
  at::get_num_threads(); // libtorch sets a thread's count on first use, which would undo ours
  omp_set_num_threads(1);
}

// Calls `work(task)` for each of `tasks`, which at::get_num_threads() bounds.
template <typename Work> void on_torch_threads(size_t tasks, const Work &work) {
  if (tasks == 1) {
    return work(0);
  }
  std::mutex mutex;
  std::exception_ptr failure;
  auto share = [&] {
    try {
      for (size_t task = omp_get_thread_num(); task < tasks; task += omp_get_num_threads()) {
        work(task);
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  // Start the whole team, as torch does: libgomp would end the threads that a smaller team leaves
  // out.
  GOMP_parallel([](void *data) { (*static_cast<decltype(share) *>(data))(); }, &share, 0, 0);
  if (failure) {
    std::rethrow_exception(failure);
  }
}

#else // A torch built without OpenMP has one pool of its own, with one size for every thread.

inline size_t usable_cores() { return std::thread::hardware_concurrency(); }

inline void run_operators_on_one_thread() {}

template <typename Work> void on_torch_threads(size_t tasks, const Work &work) {
  at::parallel_for(0, tasks, 1, [&](int64_t first, int64_t end) {
    for (int64_t task = first; task < end; ++task) {
      work(task);
    }
  });
}

#endif

} // namespace torchshim
