// libtorch's tracer works on the thread's current state, and its only setter also switches a
// dispatch key, which asserts inside an operator. These scopes swap the thread's pointer directly,
// by casting away the const of the getter.
#pragma once

#include <torch/csrc/jit/frontend/tracer.h>

namespace torchshim {

// Makes `state` the one that libtorch's tracer functions see.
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

// Keeps the shim's own operators out of the user's trace. The Tracer dispatch key is switched off
// along with the state, or libtorch's tracing kernel for operators outside aten would recurse
// forever.
class Untraced {
public:
  Untraced() { c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::Tracer, false); }
  ~Untraced() { c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::Tracer, had_key_); }

private:
  const bool had_key_ = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  CurrentState state_{nullptr};
};

} // namespace torchshim
