// The calls of submodules during a trace. The trace stays flat while it is recorded; each call
// becomes a method of its submodule when the trace ends.
#pragma once

#include <variant>

#include "state.h"

namespace torchshim {

// An argument or a result: a tensor, a plain value, or tuples, lists and dicts of them.
struct Form {
  ts_tag tag = TS_NONE;
  c10::IValue plain;
  std::vector<Form> items;
  std::vector<std::string> keys;
};

// Some forms, and the value of each tensor in them.
struct Passed {
  std::vector<Form> forms;
  std::vector<std::shared_ptr<jit::Wrap<jit::Value>>> tensors;
  // The last node of the trace when they were passed.
  std::shared_ptr<jit::Wrap<jit::Node>> after;
};

struct LayerCall {
  ObjectPtr layer;
  std::vector<std::string> names; // of the arguments
  // How many arguments may be positional. After one that the method omits, positions would shift.
  size_t positional = SIZE_MAX;
  Passed arguments, result;
};

// A stretch of the traced code that has set the grad mode. Block number zero keeps the caller's
// grad mode.
struct GradBlock {
  size_t number = 0;
  bool enabled = true;
};

class LayerCalls {
public:
  // Returns the number to give to `leave`. A call that is never left stays part of its caller.
  size_t enter(TracingState &state, ObjectPtr layer, Cell named_arguments);
  void leave(TracingState &state, size_t number, Cell result);

  // Notes that the operators from here on belong to `block`.
  void switch_grad_block(TracingState &state, GradBlock block);

  // Corrects a block that was noted as having no gradients.
  void enable_grad_block(size_t number);

  // Inserts a mark at the start and at the end of each call: a node that reads the tensors passed
  // there. Another marks each switch of the grad mode. Unlike pointers, marks survive copying and
  // cleaning up the graph.
  void mark(jit::Graph &graph) const;

  const LayerCall &call_of(const jit::Node *mark) const;

private:
  struct Open {
    size_t number;
    // The value of each tensor before the call, or null if the trace did not know the tensor then.
    std::vector<std::pair<at::Tensor, std::shared_ptr<jit::Wrap<jit::Value>>>> bindings;
  };

  struct CallEvent {
    size_t number;
    bool ends;
  };

  struct GradEvent {
    GradBlock block;
    std::shared_ptr<jit::Wrap<jit::Node>> after;
  };

  std::vector<LayerCall> calls_;
  std::vector<Open> open_;
  std::vector<std::variant<CallEvent, GradEvent>> events_; // in order of time
};

bool is_call_mark(const jit::Node *node);
bool ends_call(const jit::Node *mark);
bool is_grad_mark(const jit::Node *node);
GradBlock grad_block_of(const jit::Node *mark);
void remove_marks(jit::Graph &graph);

} // namespace torchshim
