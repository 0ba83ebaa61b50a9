// Samplers as the loader sees them.
#pragma once

#include <torch/data/samplers/distributed.h>

#include <mutex>

#include "cells.h"

namespace torchshim {

// The rows of one rank for one pass. It never changes, so workers read it without a lock.
struct Order {
  virtual ~Order() = default;
  virtual void fill(size_t first, size_t count, int64_t *rows) const = 0;

  size_t length = 0;
  size_t unpadded_length = 0; // padding comes last
};

// A libtorch sampler, shared between its handle and any loaders.
class SharedSampler {
public:
  virtual ~SharedSampler() = default;

  virtual torch::data::samplers::DistributedSampler<> &sampler() = 0;
  virtual size_t length() const = 0;
  virtual size_t index() const = 0;
  // What is left of an epoch once all ranks together have taken `position` rows.
  virtual std::shared_ptr<const Order> order(size_t epoch, size_t position) = 0;

  // Guards the functions above and the two fields below.
  std::mutex mutex;
  size_t size = 0;
  bool needs_reset = false; // libtorch applies a new epoch only in reset()
};

} // namespace torchshim

struct ts_sampler : torchshim::Handle {
  ts_sampler(torchshim::Kind kind, std::shared_ptr<torchshim::SharedSampler> shared)
      : Handle(kind, &shared->sampler()), shared(std::move(shared)) {}
  const std::shared_ptr<torchshim::SharedSampler> shared;
};
