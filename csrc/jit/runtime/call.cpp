#include "call.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include "ivalue.h"
#include "jit/tracer/session.h"
#include "tensor.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"
#include "workarounds/large_stack.h"

namespace torchshim {
namespace {

using c10::IValue;
using c10::TypeKind;

bool is_mutable_container(const jit::Value *value) {
  return value->type()->kind() == TypeKind::ListType || value->type()->kind() == TypeKind::DictType;
}

// libtorch would print these to standard error; Python's filters should decide instead.
struct CollectedWarnings : c10::WarningHandler {
  void process(const c10::Warning &warning) override { messages.push_back(warning.msg()); }
  std::vector<std::string> messages;
};

// The graph value of an argument. Its cell shows whether a plain number was a traced size.
jit::Value *argument_value(const IValue &argument, std::optional<Cell> cell) {
  TracingState &state = *jit::tracer::getTracingState();
  jit::Graph &graph = *state.graph;
  if (argument.isObject() && argument.type()->is_module()) {
    return session_value_of(argument.toObject());
  }
  if (cell && cell->tag() == TS_TENSOR && !argument.isTensor()) {
    const c10::Symbol cast = argument.isInt()      ? c10::aten::Int
                             : argument.isDouble() ? c10::aten::Float
                                                   : c10::aten::Bool;
    return graph.insert(cast, {argument_value(cell->tensor(), cell)});
  }
  if (!cell || !cell->is_container() || argument.isObject()) {
    require_traceable(state, argument);
    return state.getValue(argument);
  }
  const std::vector<Cell> items = cell->items();
  std::vector<jit::Value *> values, keys;
  if (argument.isTuple()) {
    const auto tuple_type = argument.toTupleRef().type();
    for (const IValue &item : argument.toTupleRef().elements()) {
      values.push_back(argument_value(item, items[values.size()]));
    }
    return graph.insertNode(graph.createTuple(values, tuple_type->name() ? tuple_type : nullptr))
        ->output();
  }
  if (argument.isList()) {
    const c10::TypePtr element = argument.toList().elementType();
    for (const IValue &item : argument.toListRef()) {
      values.push_back(argument_value(item, items[values.size()]));
    }
    return graph.insertNode(graph.createList(element, values))->output();
  }
  const auto dict = argument.toGenericDict();
  for (const auto &entry : dict) {
    keys.push_back(argument_value(entry.key(), items[2 * values.size()]));
    values.push_back(argument_value(entry.value(), items[2 * values.size() + 1]));
  }
  return graph.insertNode(graph.createDict(dict.keyType(), dict.valueType(), keys, values))
      ->output();
}

void run_in_trace(Call &call, OwnedGraph &callee, c10::function_ref<void()> run) {
  Activation *activation = current_activation();
  const std::vector<jit::Value *> outputs = record_graph(call, callee);
  auto failure = c10::make_scope_exit([&] {
    if (activation) {
      activation->call_failed = true;
    }
  });
  {
    Untraced untraced;
    run();
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    bind_result(call.stack.at(i), outputs[i]);
  }
  failure.release();
}

} // namespace

Effects::Effects(jit::Graph &inlined) : nodes(expanded_size(inlined.block())) {
  bool reads_container = false, edits_container = false;
  require_narrow(inlined.param_node());
  for_each_node(inlined.block(), [&](jit::Node *node) {
    require_narrow(node);
    if (const at::Tensor *constant = tensor_constant(node)) {
      constants.push_back(*constant);
    }
    switch (node->kind()) {
    case c10::prim::PythonOp:
      calls_python = true;
      break;
    case c10::prim::SetAttr:
      writes_state |= node->input(0)->node()->kind() != c10::prim::CreateObject;
      break;
    case c10::prim::CallMethod:
    case c10::prim::CallFunction:
    case c10::prim::fork:
      writes_state = true; // a call that was not inlined may do anything
      break;
    case c10::prim::GetAttr:
      reads_container |= is_mutable_container(node->output());
      break;
    default:
      if (!node->inputs().empty() && is_mutable_container(node->input(0))) {
        const c10::FunctionSchema *schema = node->maybeSchema();
        edits_container |= schema && schema->is_mutable();
      }
    }
  });
  writes_state |= reads_container && edits_container;
}

std::vector<jit::Value *> record_graph(const Call &call, OwnedGraph &callee) {
  Activation *activation = current_activation();
  if (activation == nullptr && !callee.units.empty()) {
    fail(TS_TRACE_ERROR, "a module can be traced only by a TracingSession or torchshim.trace");
  }
  std::vector<jit::Value *> inputs;
  for (size_t i = 0; i < call.stack.size(); ++i) {
    inputs.push_back(argument_value(call.stack[i], call.cells[i]));
  }
  if (activation) {
    activation->state->owned->keep(callee.units);
    if (const auto session = activation->session.lock()) {
      session->locks.append(call.locks);
    }
  }
  Gil gil;
  return jit::insertGraph(*jit::tracer::getTracingState()->graph, *callee.graph, inputs);
}

void bind_result(const IValue &result, jit::Value *value) {
  TracingState &state = *jit::tracer::getTracingState();
  jit::Graph &graph = *state.graph;
  if (result.isNone() || result.isString()) {
    return;
  }
  if (value->type()->kind() == TypeKind::AnyType || value->type()->isUnionType() ||
      value->type()->kind() == TypeKind::OptionalType) {
    value = graph.insertUncheckedCast(value, c10::unshapedType(result.type()));
  }
  const auto bind_items = [](c10::ArrayRef<IValue> items, jit::Node *unpack) {
    for (size_t i = 0; i < items.size(); ++i) {
      bind_result(items[i], unpack->output(i));
    }
  };
  if (result.isTensor()) {
    if (result.toTensor().defined()) {
      state.setValue(result, value);
    }
  } else if (result.isTuple()) {
    bind_items(result.toTupleRef().elements().asArrayRef(),
               graph.insertNode(graph.createTupleUnpack(value)));
  } else if (result.isList()) {
    bind_items(result.toListRef(),
               graph.insertNode(graph.createListUnpack(value, result.toListRef().size())));
  } else if (result.isGenericDict()) {
    for (const auto &entry : result.toGenericDict()) {
      bind_result(entry.value(),
                  graph.insert(c10::aten::__getitem__, {value, state.getValue(entry.key())}));
    }
  } else {
    if (result.isObject()) {
      state.setValue(result, value);
    }
    jit::tracer::warn("Returning a number or an object from a module or plan to Python",
                      jit::tracer::WARN_PYTHON_DATAFLOW);
  }
}

void perform(Reply &reply, Call call, const Effects &effects,
             c10::function_ref<void(jit::Stack &)> run, c10::function_ref<GraphRef()> callee) {
  CollectedWarnings warnings;
  {
    const std::shared_ptr<StateLock> lock = join_locks(call.locks);
    StateAccess access(lock, effects.writes_state ? Access::Write : Access::Read);
    // The user may have freed a parameter or a constant since the last call.
    std::for_each(effects.constants.begin(), effects.constants.end(), require_backed);
    for (const IValue &argument : call.stack) {
      if (argument.isObject()) {
        require_intact(argument, Check::Quick);
      }
    }
    const auto run_call = [&] {
      c10::WarningUtils::WarningHandlerGuard collecting(&warnings);
      CheckedOperators checked;
      // The executor copies and frees Python nodes as it optimizes.
      std::optional<Gil> gil;
      if (effects.calls_python) {
        gil.emplace();
      }
      run(call.stack);
    };
    if (jit::tracer::isTracing()) {
      run_in_trace(call, *callee(), run_call);
    } else {
      run_call();
    }
    if (call.stack.empty()) {
      reply.none();
    } else if (call.stack.size() > 1) {
      reply.open(TS_TUPLE, call.stack.size());
    }
    for (const IValue &result : call.stack) {
      write_value(reply, result, lock);
    }
  }
  for (const std::string &message : warnings.messages) {
    warn_host(message);
  }
}

} // namespace torchshim
