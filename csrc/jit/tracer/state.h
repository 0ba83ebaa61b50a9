// Tracing states, and their activation on a thread.
#pragma once

#include <atomic>

#include "jit/ir/ir.h"
#include "workarounds/tracer_frames.h"

namespace torchshim {

struct OwnedState {
  std::shared_ptr<TracingState> state;
  GraphRef owned; // state->graph
  size_t base_frames = 1;
  KnownMemory memory;
  bool in_session = false;
  // Whether Python has had access to the graph, and so may have edited it or kept parts of it.
  std::atomic<bool> exposed = false;
  std::recursive_mutex mutex;
};

// Locks a state and its graph, under the same rules as access(OwnedGraph&).
struct StateGuard {
  explicit StateGuard(OwnedState &state)
      : state_lock(state.mutex), graph_lock(access(*state.owned)) {}
  std::unique_lock<std::recursive_mutex> state_lock, graph_lock;
};

// Makes every state of a graph forget values that are about to be freed.
void forget_values(OwnedGraph &owned, const std::unordered_set<const jit::Value *> &values);

// Raises the TraceError for a part of `variable` that getValue would fail on.
void require_traceable(const TracingState &state, const c10::IValue &variable);

// Raises the TraceError for a tensor in `result` that getOutput would fail on.
void require_observed(OwnedState &shared, const c10::IValue &result);

struct Session;

// A tensor as it was when it became a constant.
struct CapturedTensor {
  at::Tensor values;
  // Whether the traced code was just making it, as torch.tensor(...) does on each call.
  bool is_new = false;
};

// One stretch of recording on one thread.
struct Activation {
  // Raises unless operators on this thread are being recorded into the state right now.
  void require_recording() const;

  std::shared_ptr<OwnedState> state;
  std::thread::id thread = std::this_thread::get_id();
  bool inference_mode = false;
  bool paused = false;
  bool call_failed = false;
  // Its owner is gone or tried to end it on another thread, so a new trace may displace it.
  std::atomic<bool> orphaned = false;
  std::weak_ptr<Session> session;
  // An operator in progress may still point into a graph that was replaced.
  std::vector<GraphRef> replaced_graphs;

  std::unordered_map<const c10::TensorImpl *, CapturedTensor> captured;

  // What a Python hook raised, such as KeyboardInterrupt. It is raised when the trace ends.
  HostObject hook_error;
  HostObject library_prefixes, on_warning;
  std::unordered_map<std::string, jit::SourceRange> sources;
};

// This thread's activation, or null.
Activation *current_activation();

} // namespace torchshim

struct ts_state : torchshim::Handle {
  explicit ts_state(std::shared_ptr<torchshim::OwnedState> shared)
      : Handle(torchshim::Kind::TracingState, shared->state.get()), shared(std::move(shared)) {}
  const std::shared_ptr<torchshim::OwnedState> shared;
};

struct ts_activation : torchshim::Handle {
  explicit ts_activation(std::shared_ptr<torchshim::Activation> activation)
      : Handle(torchshim::Kind::Activation, activation.get()), activation(std::move(activation)) {}
  ~ts_activation() override { activation->orphaned = true; }
  const std::shared_ptr<torchshim::Activation> activation;
};
