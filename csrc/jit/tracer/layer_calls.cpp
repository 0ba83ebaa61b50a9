#include "layer_calls.h"

#include "jit/runtime/ivalue.h"

namespace torchshim {
namespace {

c10::Symbol call_attribute() {
  static const c10::Symbol symbol = c10::Symbol::attr("torchshim_call");
  return symbol;
}

c10::Symbol grad_attribute() {
  static const c10::Symbol symbol = c10::Symbol::attr("torchshim_grad");
  return symbol;
}

Form form_of(Cell cell, std::vector<at::Tensor> &tensors) {
  Form form;
  form.tag = cell.tag();
  if (cell.tag() == TS_TENSOR) {
    tensors.emplace_back(cell.tensor());
  } else if (cell.tag() == TS_DICT) {
    for (const auto &[key, item] : cell.pairs()) {
      form.keys.push_back(key.text());
      form.items.push_back(form_of(item, tensors));
    }
  } else if (cell.is_sequence()) {
    for (Cell item : cell) {
      form.items.push_back(form_of(item, tensors));
    }
  } else {
    form.plain = Converter().infer(cell);
  }
  return form;
}

bool can_stand_in_trace(const TracingState &state, const at::Tensor &tensor) {
  return tensor.defined() && (!tensor.requires_grad() || state.hasValue(tensor));
}

std::shared_ptr<jit::Wrap<jit::Node>> last_node(jit::Graph &graph) {
  // Inside a fork, operators go to a block of their own.
  return graph.insertPoint() == graph.return_node() ? graph.return_node()->prev()->wrap() : nullptr;
}

// An operator such as contiguous() or add_() returns the tensor that it was given, and the tracer
// then takes that tensor for the operator's result.
bool was_handed_back(const jit::Value *now, const jit::Value *before) {
  while (now != before && now->node()->kind().is_aten() && !now->node()->inputs().empty()) {
    now = now->node()->input(0);
  }
  return now == before;
}

// The user may have removed a node since.
bool is_intact(const Passed &passed) {
  return passed.after && passed.after->elem &&
         std::all_of(passed.tensors.begin(), passed.tensors.end(),
                     [](const auto &value) { return value->elem != nullptr; });
}

} // namespace

size_t LayerCalls::enter(TracingState &state, ObjectPtr layer, Cell named_arguments) {
  LayerCall call;
  Open open{calls_.size(), {}};
  std::unordered_set<const c10::TensorImpl *> seen;
  for (const auto &[name, argument] : named_arguments.pairs()) {
    std::vector<at::Tensor> tensors;
    Form form = form_of(argument, tensors);
    // A tensor that is passed twice has one value, so the method could only read its first
    // occurrence.
    const bool is_usable = std::all_of(tensors.begin(), tensors.end(), [&](const auto &tensor) {
      return can_stand_in_trace(state, tensor) && seen.insert(tensor.unsafeGetTensorImpl()).second;
    });
    if (tensors.empty() || !is_usable) {
      call.positional = std::min(call.positional, call.names.size());
      continue;
    }
    for (at::Tensor &tensor : tensors) {
      const bool was_known = state.hasValue(tensor);
      const auto value = call.arguments.tensors.emplace_back(state.getValue(tensor)->wrap());
      open.bindings.emplace_back(std::move(tensor), was_known ? value : nullptr);
    }
    call.names.push_back(name.text());
    call.arguments.forms.push_back(std::move(form));
  }
  for (const c10::IValue &slot : layer->slots()) {
    if (slot.isTensor() && state.hasValue(slot)) {
      open.bindings.emplace_back(slot.toTensor(), state.getValue(slot)->wrap());
    }
  }
  call.layer = std::move(layer);
  call.arguments.after = last_node(*state.graph);
  events_.push_back(CallEvent{calls_.size(), false});
  calls_.push_back(std::move(call));
  return open_.emplace_back(std::move(open)).number;
}

void LayerCalls::leave(TracingState &state, size_t number, Cell result) {
  while (!open_.empty() && open_.back().number > number) {
    open_.pop_back(); // it raised an error that its caller caught
  }
  if (open_.empty() || open_.back().number != number) {
    return;
  }
  const Open open = std::move(open_.back());
  open_.pop_back();

  std::vector<at::Tensor> results;
  Passed &passed = calls_[number].result;
  passed.forms = {form_of(result, results)};
  for (const at::Tensor &tensor : results) {
    if (!can_stand_in_trace(state, tensor)) {
      return;
    }
    const bool was_known = state.hasValue(tensor);
    passed.tensors.push_back(state.getValue(tensor)->wrap());
    if (!was_known) {
      state.delValue(tensor); // as an output of the trace, it must still be refused
    }
  }
  for (const auto &[tensor, before] : open.bindings) {
    if (!state.hasValue(tensor)) {
      continue;
    }
    jit::Value *now = state.getValue(tensor);
    const auto is_this = [&tensor](const at::Tensor &other) { return other.is_same(tensor); };
    if (!before) {
      if (now->node()->kind() == c10::prim::Constant && !now->hasUses()) {
        state.delValue(tensor);
      }
    } else if (now != before->elem && !state.force_outplace && was_handed_back(now, before->elem) &&
               std::none_of(results.begin(), results.end(), is_this)) {
      state.setValue(tensor, before->elem); // or the method would have to return it too
    }
  }
  passed.after = last_node(*state.graph);
  events_.push_back(CallEvent{number, true});
}

void LayerCalls::switch_grad_block(TracingState &state, GradBlock block) {
  events_.push_back(GradEvent{block, last_node(*state.graph)});
}

void LayerCalls::enable_grad_block(size_t number) {
  for (auto &event : events_) {
    if (auto *grad = std::get_if<GradEvent>(&event); grad && grad->block.number == number) {
      grad->block.enabled = true;
    }
  }
}

void LayerCalls::mark(jit::Graph &graph) const {
  jit::Node *place = graph.param_node(), *last_mark = place;
  // No pass removes or moves a print. Several marks may follow one node.
  const auto add_mark = [&](jit::Node *after) {
    last_mark = graph.create(c10::prim::Print, 0)->insertAfter(after == place ? last_mark : after);
    place = after;
    return last_mark;
  };
  for (const auto &event : events_) {
    if (const auto *grad = std::get_if<GradEvent>(&event)) {
      // An autograd.Function takes its operators out of the trace, which leaves its blocks empty.
      add_mark(grad->after && grad->after->elem ? grad->after->elem : place)
          ->i_(grad_attribute(), 2 * grad->block.number + grad->block.enabled);
      continue;
    }
    const auto [number, ends] = std::get<CallEvent>(event);
    const LayerCall &call = calls_[number];
    if (is_intact(call.arguments) && is_intact(call.result)) {
      const Passed &passed = ends ? call.result : call.arguments;
      jit::Node *mark = add_mark(passed.after->elem)->i_(call_attribute(), 2 * number + ends);
      for (const auto &value : passed.tensors) {
        mark->addInput(value->elem);
      }
    }
  }
}

const LayerCall &LayerCalls::call_of(const jit::Node *mark) const {
  return calls_.at(mark->i(call_attribute()) / 2);
}

bool is_call_mark(const jit::Node *node) {
  return node->kind() == c10::prim::Print && node->hasAttribute(call_attribute());
}

bool ends_call(const jit::Node *mark) { return mark->i(call_attribute()) % 2 == 1; }

bool is_grad_mark(const jit::Node *node) {
  return node->kind() == c10::prim::Print && node->hasAttribute(grad_attribute());
}

GradBlock grad_block_of(const jit::Node *mark) {
  const auto code = static_cast<size_t>(mark->i(grad_attribute()));
  return {code / 2, code % 2 == 1};
}

void remove_marks(jit::Graph &graph) {
  for (auto node = graph.nodes().begin(); node != graph.nodes().end(); ++node) {
    if (is_call_mark(*node) || is_grad_mark(*node)) {
      node.destroyCurrent();
    }
  }
}

} // namespace torchshim
