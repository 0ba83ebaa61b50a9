// A dataset written in Python.
#include "dataset.h"

using namespace torchshim;

namespace {

struct HostReader final : BatchReader {
  explicit HostReader(HostObject fetch) : fetch(std::move(fetch)) {}

  size_t batches_per_job() const override { return 1; }

  void load(Batches &out) const override {
    const Span &span = out.span;
    std::vector<int64_t> rows(span.count);
    span.order->fill(span.first, span.count, rows.data());
    const size_t unpadded =
        std::clamp(span.order->unpadded_length, span.first, span.first + span.count);
    Reply arguments;
    arguments.open(TS_TUPLE, 2).all(TS_LIST, rows).add(unpadded - span.first);
    out.object = call_host(fetch, std::move(arguments));
  }

  const HostObject fetch;
};

struct HostDataset final : ts_dataset {
  explicit HostDataset(HostObject fetch)
      : ts_dataset(Kind::PythonDataset), fetch(std::move(fetch)) {}

  std::shared_ptr<const BatchReader> reader(const Batching &) const override {
    return std::make_shared<HostReader>(fetch);
  }

  const HostObject fetch;
};

} // namespace

ts_new ts_dataset_from_host(ts_request fetch) {
  return guarded([&] { return std::make_unique<HostDataset>(Cell(fetch).host_object()); });
}
