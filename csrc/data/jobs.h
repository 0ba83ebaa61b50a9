// The dataset and sampler that libtorch's loader runs. Their unit is a job: consecutive rows of a
// pass, which make one or more batches.
#pragma once

#include <torch/data/datasets/base.h>

#include <atomic>
#include <chrono>

#include "dataset.h"

namespace torchshim {

// Shared by a loader and its workers.
struct Control {
  size_t batch_size = 0;
  bool has_workers = false;
  std::atomic<size_t> pass = 0; // a job of any other pass is skipped
  std::atomic<int> running = 0;
  Span remaining;
};

std::shared_ptr<Control> new_control();

void prepare_worker(const Span &span);

// Loads on this thread. A failure is stored in the result.
Batches load_job(Control &control, const Span &span);

// Whether this thread is inside one of that loader's jobs.
bool is_loading_for(const Control &control);

// Returns whether the loader's running jobs ended within the limit.
bool wait_for_jobs(const Control &control, std::chrono::milliseconds limit);

struct JobDataset : torch::data::datasets::BatchDataset<JobDataset, Batches, Span> {
  explicit JobDataset(std::shared_ptr<Control> shared) : control(std::move(shared)) {}

  Batches get_batch(Span span) override {
    if (control->has_workers) {
      prepare_worker(span);
    }
    return load_job(*control, span);
  }

  std::optional<size_t> size() const override { return std::nullopt; }

  std::shared_ptr<Control> control;
};

// libtorch's loader keeps its sampler private, so this one reads the current pass from the control.
struct JobSampler : torch::data::samplers::Sampler<Span> {
  explicit JobSampler(std::shared_ptr<Control> shared) : control(std::move(shared)) {}

  std::optional<Span> next(size_t batch_size) override {
    Span &remaining = control->remaining;
    if (remaining.count == 0) {
      return std::nullopt;
    }
    Span job = remaining;
    job.count = std::min(remaining.count, batch_size * remaining.reader->batches_per_job());
    remaining.first += job.count;
    remaining.count -= job.count;
    return job;
  }

  void reset(std::optional<size_t> = std::nullopt) override {}
  void save(torch::serialize::OutputArchive &) const override { refuse_archive(); }
  void load(torch::serialize::InputArchive &) override { refuse_archive(); }
  [[noreturn]] static void refuse_archive() {
    fail(TS_TORCH_ERROR, "use the loader's state_dict()");
  }

  std::shared_ptr<Control> control;
};

} // namespace torchshim
