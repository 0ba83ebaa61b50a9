// What a session records besides operators: the model's slots and calls, outputs and splices.
#include "session.h"

#include <torch/csrc/jit/ir/constants.h>

#include "jit/runtime/call.h"
#include "jit/runtime/ivalue.h"
#include "workarounds/current_state.h"
#include "workarounds/idle_dropout.h"

using namespace torchshim;

namespace {

using c10::IValue;

struct TracedUnit {
  Units borrowed;
  jit::CompilationUnit unit;
};

void borrow(Session &session, const ObjectPtr &module) {
  // A module of torch's own may hold layers from other units, which those layers keep alive.
  for (const jit::Module &layer : jit::Module(module).modules()) {
    session.activation->state->owned->keep({layer.type()->compilation_unit()});
  }
}

// An entry is (class name, training, parameters, buffers, attributes, children), where a child is
// the index of an earlier entry or a module that is TorchScript already.
ObjectPtr mirror_module(Session &session, Cell entry) {
  const std::vector<Cell> parts = entry.items();
  jit::Module module(c10::QualifiedName(parts[0].text()), session.unit, /*shouldMangle=*/true);
  module.register_attribute("training", c10::BoolType::get(), parts[1].integer() != 0);
  for (const bool is_buffer : {false, true}) {
    for (const auto &[name, tensor] : parts[is_buffer ? 3 : 2].pairs()) {
      module.register_parameter(name.text(), at::Tensor(tensor.tensor()), is_buffer);
    }
  }
  for (const auto &[name, cell] : parts[4].pairs()) {
    const IValue value = Converter().infer(cell);
    module.register_attribute(name.text(), c10::unshapedType(value.type()), value);
  }
  for (const auto &[name, child] : parts[5].pairs()) {
    if (child.tag() == TS_INT) {
      module.register_module(name.text(), session.layers.at(child.integer()));
    } else {
      const auto &compiled = dynamic_cast<ts_object &>(child.handle());
      module.register_module(name.text(), compiled.object);
      borrow(session, compiled.object);
      session.locks.push_back(compiled.lock);
      for (const jit::Module &layer : jit::Module(compiled.object).modules()) {
        session.compiled.insert(layer._ivalue().get());
      }
    }
  }
  return module._ivalue();
}

// Makes the tensors and submodules of `object` known as attributes of `value`.
void bind_slots(TracingState &state, const ObjectPtr &object, jit::Value *value) {
  state.setValue(object, value);
  const c10::ClassTypePtr type = object->type();
  for (size_t i = 0; i < type->numAttributes(); ++i) {
    const IValue &slot = object->getSlot(i);
    const bool is_tensor = slot.isTensor() && slot.toTensor().defined();
    if ((is_tensor || slot.isModule() || slot.isCustomClass()) && !state.hasValue(slot)) {
      jit::Value *attribute = state.graph->insertGetAttr(value, type->getAttributeName(i));
      if (slot.isModule()) {
        bind_slots(state, slot.toObject(), attribute);
      } else {
        is_tensor ? bind_result(slot, attribute) : state.setValue(slot, attribute);
      }
    }
  }
}

jit::Value *self_value(Session &session) {
  if (!session.self) {
    jit::Graph &graph = *state_of(session).graph;
    session.self = graph.insertInput(0, "self")->setType(session.root->type())->wrap();
    session.activation->state->owned->keep({session.unit});
  }
  return session.self->elem;
}

jit::Value *output_value(OwnedState &shared, Cell result) {
  TracingState &state = *shared.state;
  jit::Graph &graph = *state.graph;
  if (result.tag() == TS_NONE) {
    return graph.insertConstant(IValue());
  }
  if (result.tag() == TS_TENSOR) {
    require_observed(shared, result.tensor());
    return state.getOutput(result.tensor(), graph.outputs().size());
  }
  if (!result.is_sequence() && result.tag() != TS_DICT) {
    fail(TS_TRACE_ERROR, "an output is a tensor, or tuples, lists and dicts of them, not ",
         describe(result), ": return only tensors (for transformers, pass use_cache=False)");
  }
  if (result.tag() == TS_DICT && state.strict) {
    fail(TS_TRACE_ERROR, "a dict output fixes its keys for every input: pass strict=False if that "
                         "is right, or return a tuple");
  }
  std::vector<jit::Value *> keys, values;
  for (Cell item : result) {
    if (result.tag() == TS_DICT && keys.size() == values.size()) {
      keys.push_back(state.getValue(Converter().infer(item)));
    } else {
      values.push_back(output_value(shared, item));
    }
  }
  if (result.tag() == TS_TUPLE) {
    return graph.insertNode(graph.createTuple(values))->output();
  }
  const auto type_of = [](const std::vector<jit::Value *> &all) {
    return common_type(c10::fmap(all, [](const jit::Value *value) { return value->type(); }));
  };
  if (result.tag() == TS_DICT) {
    const c10::TypePtr key_type = keys.empty() ? c10::StringType::get() : type_of(keys);
    return graph.insertNode(graph.createDict(key_type, type_of(values), keys, values))->output();
  }
  if (state.strict) {
    jit::tracer::warn("Encountering a list at the output of the tracer",
                      jit::tracer::STRICT_TRACER_MSG);
  }
  return graph.insertNode(graph.createList(type_of(values), values))->output();
}

Call inferred_call(Cell arguments) {
  Call call;
  for (Cell cell : arguments) {
    call.stack.push_back(Converter().infer(cell));
    call.cells.emplace_back(cell);
  }
  return call;
}

} // namespace

jit::Value *torchshim::session_value_of(const ObjectPtr &module) {
  TracingState &state = *jit::tracer::getTracingState();
  if (!state.hasValue(module)) {
    const Activation *activation = current_activation();
    const auto session = activation ? activation->session.lock() : nullptr;
    if (!session) {
      fail(TS_TRACE_ERROR, "a module can be traced only by a TracingSession or torchshim.trace");
    }
    jit::Module root(session->root);
    const std::string name = c10::str("_called_", root.num_slots());
    root.register_module(name, module);
    borrow(*session, module);
    bind_slots(state, module, state.graph->insertGetAttr(self_value(*session), name));
  }
  return state.getValue(module);
}

c10::IValue torchshim::slot_read_by(const Session &session, const jit::Value *value) {
  if (value->type() == session.root->type()) {
    return session.root;
  }
  const jit::Node *node = value->node();
  const c10::IValue owner =
      node->kind() == c10::prim::GetAttr ? slot_read_by(session, node->input()) : c10::IValue();
  return owner.isObject() ? owner.toObject()->getAttr(node->s(c10::attr::name)) : c10::IValue();
}

bool torchshim::is_layer_of_traced_model(const ObjectPtr &module) {
  const Activation *activation = current_activation();
  const auto session = activation ? activation->session.lock() : nullptr;
  return session && session->compiled.contains(module.get());
}

// `modules` is a list of entries, or an earlier session whose module gets one more method.
ts_new ts_session_new(ts_activation *handle, ts_request modules, int has_model) {
  return guarded([&] {
    auto session = std::make_shared<Session>();
    session->activation = deref(handle).activation;
    session->activation->require_recording();
    if (Cell(modules).tag() == TS_HANDLE) {
      static_cast<Mirror &>(*session) = *dynamic_cast<ts_session &>(Cell(modules).handle()).session;
      share_assigned_tensors(*session);
    } else {
      const auto traced_unit = freed_under_gil(new TracedUnit);
      session->unit = {traced_unit, &traced_unit->unit};
      session->borrowed_units = {traced_unit, &traced_unit->borrowed};
      for (Cell entry : Cell(modules)) {
        session->layers.push_back(mirror_module(*session, entry));
      }
      session->root = session->layers.back();
    }
    if (has_model) {
      bind_slots(state_of(*session), session->root, self_value(*session));
    }
    session->activation->session = session;
    session->activation->state->in_session = true;
    set_dropout_distinct(true);
    return std::make_unique<ts_session>(std::move(session));
  });
}

ts_status ts_session_output(ts_session *handle, ts_request result) {
  return guarded([&] {
    OwnedState &shared = *recording(handle).activation->state;
    shared.state->graph->registerOutput(output_value(shared, result));
  });
}

// The block lasts until the next one is entered.
ts_status ts_session_grad_block(ts_session *handle, size_t number, int enabled) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    TracingState &state = state_of(session);
    StateGuard guard(*session.activation->state);
    session.layer_calls.switch_grad_block(state, {number, enabled != 0});
  });
}

ts_status ts_session_enable_grad_block(ts_session *handle, size_t number) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    StateGuard guard(*session.activation->state);
    session.layer_calls.enable_grad_block(number);
  });
}

// Returns the number of the call, or zero if the thread is not recording into this session.
ts_status ts_session_enter(ts_session *handle, size_t layer, ts_request arguments) {
  return guarded([&]() -> size_t {
    Session &session = *deref(handle).session;
    TracingState &state = state_of(session);
    const bool is_recording = jit::tracer::getTracingState().get() == &state;
    return is_recording ? session.layer_calls.enter(state, session.layers.at(layer), arguments) + 1
                        : 0;
  });
}

ts_status ts_session_leave(ts_session *handle, size_t call, ts_request result) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    if (TracingState &state = state_of(session); jit::tracer::getTracingState().get() == &state) {
      session.layer_calls.leave(state, call - 1, result);
    }
  });
}

// A graph that applies one operator to inputs of the arguments' types.
ts_reply ts_session_operator(ts_session *handle, const char *kind, size_t size,
                             ts_request arguments) {
  return replying([&](Reply &reply) {
    recording(handle);
    const c10::Symbol symbol = parse_symbol({kind, size});
    if (jit::getAllOperatorsFor(symbol).empty()) {
      fail(TS_TRACE_ERROR, "there is no operator ", symbol.toQualString(), " to splice");
    }
    auto graph = std::make_shared<jit::Graph>();
    std::vector<jit::NamedValue> inputs;
    for (const IValue &argument : inferred_call(arguments).stack) {
      inputs.emplace_back(graph->addInput()->setType(c10::unshapedType(argument.type())));
    }
    try {
      graph->registerOutput(graph->insert(symbol, inputs));
    } catch (const std::exception &error) {
      fail(TS_TRACE_ERROR, "these inputs do not fit ", symbol.toQualString(), ": ", brief(error));
    }
    for (jit::Node *node : graph->nodes()) {
      if (node->isNondeterministic()) {
        fail(TS_TRACE_ERROR, symbol.toQualString(),
             " is random, so its result cannot be checked: "
             "call it outside paused() instead");
      }
      jit::tracer::recordSourceLocation(node);
    }
    reply.add(std::make_unique<ts_graph>(own_graph(std::move(graph))));
  });
}

ts_status ts_session_splice(ts_session *handle, ts_graph *operation, ts_request arguments,
                            ts_request result) {
  return guarded([&] {
    recording(handle);
    OwnedGraph &callee = *deref(operation).owned;
    const IValue converted =
        Converter().convert(result, callee.graph->outputs()[0]->type(), "result", "outputs");
    bind_result(converted, record_graph(inferred_call(arguments), callee)[0]);
  });
}

// Returns (graph or None, module or None).
ts_reply ts_session_finish(ts_session *handle, const char *name, size_t size, int keep_graph) {
  return replying([&](Reply &reply) {
    Session &session = *deref(handle).session;
    const std::string method(name, size);
    const GraphRef shown = finish_trace(session, method, keep_graph);
    reply.open(TS_TUPLE, 2);
    shown ? reply.add(std::make_unique<ts_graph>(shown)) : reply.none();
    const bool has_output = session.root->type()->findMethod(method) != nullptr;
    write_value(reply, has_output ? IValue(session.root) : IValue(), join_locks(session.locks));
  });
}
