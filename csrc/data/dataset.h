// What a loader reads batches from.
#pragma once

#include "sampler.h"

namespace torchshim {

struct Batching {
  size_t batch_size;
  size_t workers;
  size_t max_jobs;
  bool with_mask;
  bool pin_memory;
};

// A job: consecutive rows of a pass, which make one or more batches.
struct Span {
  std::shared_ptr<const Order> order;
  size_t pass = 0;
  size_t first = 0;
  size_t count = 0;
  bool grad_mode = true; // of the thread that began the pass

  size_t size() const { return count; }
};

// The batches of a job, as the columns of each in turn or as one Python object.
struct Batches {
  Span span;
  size_t count = 0;
  std::vector<at::TensorBase> tensors;
  HostObject object;
  // Thrown inside libtorch, it would cost the loader a prefetch slot and so the end of the epoch.
  std::exception_ptr error;
};

// A dataset as one loader reads it. Several workers call load() at once.
class BatchReader {
public:
  virtual ~BatchReader() = default;
  virtual size_t max_rows() const { return SIZE_MAX; }
  virtual size_t batches_per_job() const = 0;
  virtual void load(const Span &span, Batches &out) const = 0;
  // Joins in, if a worker is loading the job that starts at this row of the pass.
  virtual void help_load(size_t /*pass*/, size_t /*first*/) const {}
};

} // namespace torchshim

struct ts_dataset : torchshim::Handle {
  explicit ts_dataset(torchshim::Kind kind) : Handle(kind, this) {}
  virtual std::shared_ptr<const torchshim::BatchReader>
  reader(const torchshim::Batching &) const = 0;
};
