// The handle of torch::data::DataLoaderOptions.
#pragma once

#include <torch/data/dataloader_options.h>

#include <mutex>

#include "core.h"

struct ts_options : torchshim::Handle {
  explicit ts_options(torch::data::DataLoaderOptions initial = {})
      : Handle(torchshim::Kind::DataLoaderOptions, &options), options(initial) {}

  torch::data::DataLoaderOptions get() {
    std::lock_guard lock(mutex);
    return options;
  }

  std::mutex mutex;
  torch::data::DataLoaderOptions options;
};
