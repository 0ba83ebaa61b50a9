#include "options.h"

#include "cells.h"

using namespace torchshim;

ts_new ts_options_new(void) {
  return guarded([] { return std::make_unique<ts_options>(); });
}

ts_status ts_options_batch_size(ts_options *handle) {
  return guarded([&] { return size_t(deref(handle).get().batch_size()); });
}

ts_status ts_options_workers(ts_options *handle) {
  return guarded([&] { return size_t(deref(handle).get().workers()); });
}

ts_status ts_options_max_jobs(ts_options *handle) {
  return guarded([&] { return size_t(deref(handle).get().max_jobs().value_or(TS_UNSET)); });
}

ts_status ts_options_timeout_ms(ts_options *handle) {
  return guarded([&] {
    return size_t(
        deref(handle).get().timeout().value_or(std::chrono::milliseconds(TS_UNSET)).count());
  });
}

ts_status ts_options_enforce_ordering(ts_options *handle) {
  return guarded([&] { return size_t(deref(handle).get().enforce_ordering()); });
}

ts_status ts_options_drop_last(ts_options *handle) {
  return guarded([&] { return size_t(deref(handle).get().drop_last()); });
}

ts_status ts_options_set(ts_options *handle, ts_option option, size_t value) {
  return guarded([&] {
    std::lock_guard lock(deref(handle).mutex);
    torch::data::DataLoaderOptions &options = handle->options;
    const bool unset = value == TS_UNSET;
    switch (option) {
    case TS_BATCH_SIZE:
      options.batch_size(value);
      break;
    case TS_WORKERS:
      options.workers(value);
      break;
    case TS_MAX_JOBS:
      options.max_jobs(unset ? std::nullopt : std::optional(value));
      break;
    case TS_TIMEOUT_MS:
      options.timeout(unset ? std::nullopt : std::optional(std::chrono::milliseconds(value)));
      break;
    case TS_ENFORCE_ORDERING:
      options.enforce_ordering(value != 0);
      break;
    default:
      options.drop_last(value != 0);
      break;
    }
  });
}

ts_new ts_options_resolve(ts_options *handle) {
  return guarded([&] {
    torch::data::DataLoaderOptions options = deref(handle).get();
    // Without workers, libtorch would queue max_jobs batches that nobody ever loads.
    const size_t max_jobs =
        options.workers() == 0 ? 0 : torch::data::FullDataLoaderOptions(options).max_jobs;
    return std::make_unique<ts_options>(options.max_jobs(max_jobs));
  });
}
