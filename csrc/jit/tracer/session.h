// A tracing session: an activation, the module that mirrors the model, and the declared inputs.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "layer_calls.h"

namespace torchshim {

// The traced code gave a layer's attribute another tensor.
struct Assignment {
  ObjectPtr layer;
  std::string name;
  at::Tensor tensor;
  // The code also writes to the attribute in place, so the module and the model cannot share it.
  bool needs_copy = false;
};

// The TorchScript modules that stand for a model. Each traced method of it has its own session.
struct Mirror {
  std::shared_ptr<jit::CompilationUnit> unit;
  // The units of modules that were mirrored or called, which `unit` keeps alive.
  std::shared_ptr<Units> borrowed_units;
  // The lock of the new module, and those of the modules that it has taken in.
  StateLocks locks{std::make_shared<StateLock>()};
  ObjectPtr root;
  std::vector<ObjectPtr> layers; // children first
  // The model's layers that were TorchScript already.
  std::unordered_set<const c10::ivalue::Object *> compiled;
  // The assignments of the methods that have been traced, oldest first.
  std::vector<Assignment> past_assignments;
};

struct Session : Mirror {
  std::shared_ptr<Activation> activation;
  LayerCalls layer_calls;
  // The graph's first input, once anything needs the module.
  std::shared_ptr<jit::Wrap<jit::Value>> self;
  std::unordered_map<std::string, c10::IValue> fixed_inputs;
  std::vector<Assignment> assignments;
};

// Whether a variable of this name would hide something that an archive's code needs.
bool is_reserved_name(const std::string &name);

// What a chain of attributes reads from the model, or None for any other value.
c10::IValue slot_read_by(const Session &session, const jit::Value *value);

// Called as a tensor becomes a constant. Warns if it shares memory with a computed tensor, and
// saves a copy of its values.
void capture_constant(const at::Tensor &constant, Activation &activation);

// Called once the trace has ended. Returns the tensors of those constants that are state: the
// trace writes to their memory, and the next call must see that.
std::vector<at::Tensor> settle_constants(jit::Graph &graph, const Session &session);

// Where the trace recorded an assigned attribute's earlier tensor as a constant, makes it read the
// attribute instead.
void read_assigned_attributes(jit::Graph &graph, const Session &session);

// Sets the module's attributes to what the traced call left in the model's.
void apply_assignments(Session &session);

// Restores the model's own tensors in place of their copies before another method is traced,
// because the tracer identifies a slot by its tensor.
void share_assigned_tensors(const Mirror &mirror);

// A copy that can be written and saved for a backward pass, whichever mode the trace is made in.
at::Tensor ordinary_copy(const at::Tensor &tensor);

// Gives the root module a method that runs the trace. With `keep_graph` it returns the flat trace
// as it should be shown; without, the method takes the graph and the state must not be used.
GraphRef finish_trace(Session &session, const std::string &method, bool keep_graph);

} // namespace torchshim

struct ts_session : torchshim::Handle {
  explicit ts_session(std::shared_ptr<torchshim::Session> shared)
      : Handle(torchshim::Kind::TracingSession, shared.get()), session(std::move(shared)) {}
  const std::shared_ptr<torchshim::Session> session;
};

namespace torchshim {

// Raises unless this thread is recording into the session.
inline Session &recording(ts_session *handle) {
  deref(handle).session->activation->require_recording();
  return *handle->session;
}

inline TracingState &state_of(const Session &session) { return *session.activation->state->state; }

} // namespace torchshim
