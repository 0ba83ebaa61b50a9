// Gathers the batches of rows that Python names, on the calling thread.
#include "dataset.h"

using namespace torchshim;

namespace {

struct GivenOrder final : Order {
  GivenOrder(const int64_t *rows, size_t count) : given(rows, rows + count) {
    length = unpadded_length = count;
  }

  void fill(size_t first, size_t count, int64_t *rows) const override {
    std::copy_n(given.begin() + first, count, rows);
  }

  // A copy, so that no other thread can change a row after it was checked.
  const std::vector<int64_t> given;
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
        .batch_size = batch_size, .pin_memory = pin_memory != 0, .rows_may_repeat = true};
    return std::make_unique<ts_gatherer>(deref(dataset).reader(batching), batch_size);
  });
}

// Returns the first few batches, as many as are worth gathering at once.
ts_reply ts_gatherer_gather(ts_gatherer *handle, const void *rows, size_t count) {
  return replying([&](Reply &reply) {
    const ts_gatherer &gatherer = deref(handle);
    const BatchReader &reader = *gatherer.reader;
    count = std::min(count, gatherer.batch_size * reader.batches_per_job());
    const auto order = std::make_shared<GivenOrder>(static_cast<const int64_t *>(rows), count);
    const uint64_t limit = reader.max_rows();
    if (std::ranges::any_of(order->given, [&](uint64_t row) { return row >= limit; })) {
      fail(TS_INDEX_ERROR, "an index is out of range for ", limit, " rows");
    }
    Batches batches(Span{.order = order, .count = count}, gatherer.batch_size);
    reader.load(batches);
    reader.complete(batches);
    batches.write(reply);
  });
}
