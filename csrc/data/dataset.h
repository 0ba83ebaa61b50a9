// What a loader reads batches from.
#pragma once

#include <c10/core/Stream.h>

#include "sampler.h"

namespace torchshim {

struct Batching {
  size_t batch_size;
  size_t workers = 0;
  size_t max_jobs = 0;
  bool with_mask = false;
  bool pin_memory = false;
  // The caller names each batch's rows, so a batch may be longer than the dataset.
  bool one_at_a_time = false;
};

class BatchReader;

// A job: consecutive rows of a pass, which make one or more batches.
struct Span {
  std::shared_ptr<const Order> order;
  size_t pass = 0;
  size_t first = 0;
  size_t count = 0;
  std::shared_ptr<const BatchReader> reader{};
  // The grad mode and stream of the thread that began the pass.
  bool grad_mode = true;
  std::optional<c10::Stream> stream{};

  size_t size() const { return count; }
};

// The batches of a job, as the columns of each in turn or as one Python object.
struct Batches {
  Batches(const Span &span, size_t batch_size)
      : span(span), count((span.count + batch_size - 1) / batch_size) {}

  // Moves them into the reply, as a list of tuples or of the one object.
  void write(Reply &reply) {
    reply.open(TS_LIST, count);
    if (object) {
      reply.add(std::move(object));
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (const size_t width = tensors.size() / count; i % width == 0) {
        reply.open(TS_TUPLE, width);
      }
      reply.add(std::move(tensors[i]));
    }
  }

  Span span;
  size_t count;
  std::vector<at::TensorBase> tensors;
  HostObject object;
  // Stored, not thrown: a throw inside libtorch would lose a prefetch slot, and with it the end of
  // the epoch.
  std::exception_ptr error;
};

// A dataset as one loader reads it. Several workers call load() at once.
class BatchReader {
public:
  virtual ~BatchReader() = default;
  virtual size_t max_rows() const { return SIZE_MAX; }
  // False once an array has changed in a way that the reader does not follow.
  virtual bool is_current() const { return true; }
  virtual size_t batches_per_job() const = 0;
  virtual void load(Batches &out) const = 0;
  // Does what must happen on the thread that takes the batches.
  virtual void complete(Batches &) const {}
  // Helps the worker, if any, that is loading the job that starts at this row of the pass.
  virtual void help_load(size_t /*pass*/, size_t /*first*/) const {}
};

} // namespace torchshim

struct ts_dataset : torchshim::Handle {
  explicit ts_dataset(torchshim::Kind kind) : Handle(kind, this) {}
  virtual std::shared_ptr<const torchshim::BatchReader>
  reader(const torchshim::Batching &) const = 0;
};
