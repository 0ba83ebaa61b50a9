// torch::set_num_threads applies to the whole process, but only a loader's workers should run
// their operators on one thread. So OpenMP is told directly, after libtorch's internal set-up.
#pragma once

#include <ATen/Parallel.h>
#include <omp.h>

namespace torchshim {

inline void run_operators_on_one_thread() {
  // The shim and libtorch each set a thread's count on first use, which would undo ours.
  at::internal::lazy_init_num_threads();
  at::get_num_threads();
  omp_set_num_threads(1);
}

} // namespace torchshim
