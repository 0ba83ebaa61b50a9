// Gathers one batch of the rows that Python names, on the calling thread.
#include "dataset.h"
#include "workarounds/torch_threads.h"

using namespace torchshim;

namespace {

// The rows lie in a Python bytes object, so no other thread can change one after it was checked.
struct GivenOrder final : Order {
  GivenOrder(const int64_t *rows, size_t count) : given(rows) { length = unpadded_length = count; }

  void fill(size_t first, size_t count, int64_t *rows) const override {
    std::copy_n(given + first, count, rows);
  }

  const int64_t *const given;
};

} // namespace

struct ts_gatherer : Handle {
  ts_gatherer(std::shared_ptr<const BatchReader> reader, size_t batch_size)
      : Handle(Kind::Gatherer, reader.get()), reader(std::move(reader)), batch_size(batch_size) {}

  const std::shared_ptr<const BatchReader> reader;
  const size_t batch_size;
};

ts_new ts_gatherer_new(ts_dataset *dataset, size_t batch_size, int pin_memory) {
  return guarded([&] {
    const Batching batching{
        .batch_size = batch_size, .pin_memory = pin_memory != 0, .one_at_a_time = true};
    return std::make_unique<ts_gatherer>(deref(dataset).reader(batching), batch_size);
  });
}

// Called by a background thread, to leave the other cores to the training loop's operators.
ts_status ts_gather_on_one_thread() { return guarded(run_operators_on_one_thread); }

// Returns a list with a tensor for each column, or None if the dataset's tensors have changed.
ts_reply ts_gatherer_gather(ts_gatherer *handle, const char *rows, size_t count) {
  return replying([&](Reply &reply) {
    const ts_gatherer &gatherer = deref(handle);
    const BatchReader &reader = *gatherer.reader;
    if (!reader.is_current()) {
      reply.none();
      return;
    }
    const auto order = std::make_shared<GivenOrder>(reinterpret_cast<const int64_t *>(rows), count);
    const uint64_t limit = reader.max_rows();
    if (count == 0 || count > gatherer.batch_size ||
        std::any_of(order->given, order->given + count,
                    [&](uint64_t row) { return row >= limit; })) {
      fail(TS_INDEX_ERROR, "an index is out of range for ", limit, " rows");
    }
    Batches batch(Span{.order = order, .count = count}, gatherer.batch_size);
    reader.load(batch);
    reader.complete(batch);
    reply.open(TS_LIST, batch.tensors.size());
    for (at::TensorBase &tensor : batch.tensors) {
      reply.add(std::move(tensor));
    }
  });
}
