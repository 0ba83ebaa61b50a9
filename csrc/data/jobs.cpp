#include "jobs.h"

#include <c10/core/StreamGuard.h>
#include <pthread.h>

#include <thread>

#include "workarounds/torch_threads.h"

namespace torchshim {
namespace {

std::atomic<bool> exiting = false;
std::atomic<int> running_jobs = 0; // of all loaders
thread_local const Control *loading_for = nullptr;

// Counts a job as running on this thread.
class RunningJob {
public:
  explicit RunningJob(Control &control)
      : control_(control), outer_(std::exchange(loading_for, &control)) {
    ++control_.running;
    ++running_jobs;
  }

  ~RunningJob() {
    --control_.running;
    --running_jobs;
    loading_for = outer_;
  }

private:
  Control &control_;
  const Control *outer_;
};

bool wait_for_zero(const std::atomic<int> &count, std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (count > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return count <= 0;
}

} // namespace

std::shared_ptr<Control> new_control() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { running_jobs = 0; }); });
  return std::make_shared<Control>();
}

void prepare_worker(const Span &span) {
  at::GradMode::set_enabled(span.grad_mode);
  // With more OpenMP threads than cores, the training step's own threads would keep sleeping.
  run_operators_on_one_thread();
}

Batches load_job(Control &control, const Span &span) {
  Batches batches(span, control.batch_size);
  RunningJob running(control);
  try {
    if (exiting) {
      fail(TS_CLOSED_ERROR, "the interpreter is shutting down");
    }
    if (span.pass == control.pass) {
      // The current stream and device are per thread. This guard sets both to the caller's.
      const c10::OptionalStreamGuard as_the_caller(span.stream);
      span.reader->load(batches);
    }
  } catch (const std::exception &) {
    batches.error = std::current_exception();
  }
  return batches;
}

bool is_loading_for(const Control &control) { return loading_for == &control; }

bool wait_for_jobs(const Control &control, std::chrono::milliseconds limit) {
  return wait_for_zero(control.running, limit);
}

} // namespace torchshim

// A worker that is inside Python when the interpreter finalizes may abort the process.
ts_status ts_loaders_stop(int wait_ms) {
  torchshim::exiting = true;
  return torchshim::wait_for_zero(torchshim::running_jobs, std::chrono::milliseconds(wait_ms));
}
