// Scopes that change which state, if any, records this thread's operators.
#pragma once

#include <torch/csrc/jit/frontend/tracer.h>

namespace torchshim {

// Makes `state` the one that libtorch's tracer functions see. Unlike setTracingState it leaves the
// dispatch key alone, so it cannot throw inside an operator.
class CurrentState {
public:
  explicit CurrentState(std::shared_ptr<torch::jit::tracer::TracingState> state)
      : other_(std::move(state)) {
    swap();
  }
  ~CurrentState() { swap(); }
  CurrentState(const CurrentState &) = delete;
  CurrentState &operator=(const CurrentState &) = delete;

private:
  void swap() {
    const_cast<decltype(other_) &>(torch::jit::tracer::getTracingState()).swap(other_);
  }
  std::shared_ptr<torch::jit::tracer::TracingState> other_;
};

// Keeps the shim's own operators out of the user's trace.
struct Untraced {
  CurrentState state{nullptr};
};

} // namespace torchshim
