// libtorch's loader refuses to begin a pass while batches of an earlier one are queued, and its
// iterator cannot go on after a timeout. This subclass reaches the protected queue and next().
#pragma once

#include <torch/data/dataloader/stateless.h>

namespace torchshim {

template <typename Dataset, typename Sampler>
class RestartableLoader final : public torch::data::StatelessDataLoader<Dataset, Sampler> {
  using Base = torch::data::StatelessDataLoader<Dataset, Sampler>;

public:
  using Base::Base;

  // Both throw c10::Error after the timeout, and for no other reason.
  using Base::next;
  void discard_results() {
    while (this->shuttle_.pop_result(this->options_.timeout)) {
    }
  }
};

} // namespace torchshim
