// Running a graph on converted arguments, and recording that call when the thread is tracing.
#pragma once

#include "jit/tracer/state.h"

namespace torchshim {

// What running a graph may do besides computing its outputs.
// Raises ValueError for a node that is too wide for the interpreter.
struct Effects {
  explicit Effects(jit::Graph &inlined);
  bool writes_state = false;
  bool calls_python = false;
  size_t nodes = 0;
  std::vector<at::Tensor> constants;
};

struct Call {
  jit::Stack stack;
  // For each argument, the cell that it came from; none for `self` and for defaults.
  c10::SmallVector<std::optional<Cell>, 6> cells;
  StateLocks locks;
};

// Runs a call through `run`, which replaces the arguments on the stack with the results. Writes
// these as None, one value or a tuple. If the thread is tracing, `callee` is recorded whole, so
// that its control flow survives.
void perform(Reply &reply, Call call, const Effects &effects,
             c10::function_ref<void(jit::Stack &)> run, c10::function_ref<GraphRef()> callee);

// Appends `callee` to the current trace. Returns its outputs.
std::vector<jit::Value *> record_graph(const Call &call, OwnedGraph &callee);

// Tells the current state that the tensors in `result` are what `value` computes.
void bind_result(const c10::IValue &result, jit::Value *value);

// The value of a module in the current session, which adopts the module if it is new to it.
jit::Value *session_value_of(const ObjectPtr &module);

// Whether the current session's model holds this module, whose methods a trace can then call.
bool is_layer_of_traced_model(const ObjectPtr &module);

} // namespace torchshim
