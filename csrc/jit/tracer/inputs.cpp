// A session's inputs, and the checks that a trace makes on them.
#include <torch/csrc/jit/ir/constants.h>

#include "jit/runtime/ivalue.h"
#include "session.h"
#include "workarounds/current_state.h"

using namespace torchshim;

namespace {

using c10::IValue;

std::string argument_name(const char *text, size_t size) {
  const std::string name(text, size);
  return is_reserved_name(name) ? name + "_" : name;
}

c10::TypePtr input_type(Cell example) {
  std::vector<c10::TypePtr> types;
  if (example.tag() == TS_TENSOR) {
    return c10::TensorType::get();
  }
  if (example.is_sequence()) {
    for (Cell item : example) {
      types.push_back(input_type(item));
    }
  } else if (example.tag() == TS_DICT) {
    for (const auto &[key, item] : example.pairs()) {
      types.push_back(input_type(item));
    }
  } else {
    fail(TS_TYPE_ERROR, "an input is a tensor, or tuples, lists and dicts of them, not ",
         describe(example));
  }
  if (example.tag() == TS_TUPLE) {
    return c10::TupleType::create(std::move(types));
  }
  const c10::TypePtr common = common_type(types);
  if (common->kind() == c10::TypeKind::AnyType) {
    fail(TS_TYPE_ERROR, "the items of an input ", describe(example),
         " must have one structure: use a tuple for a mix");
  }
  return example.tag() == TS_LIST
             ? c10::TypePtr(c10::ListType::create(common))
             : c10::DictType::create(Converter().infer(example).toGenericDict().keyType(), common);
}

// Appends `if condition:`, and returns the block to fill.
jit::Block *block_if(jit::Value *condition) {
  jit::Graph &graph = *condition->owningGraph();
  jit::Node *branch = graph.insertNode(graph.create(c10::prim::If, {condition}, 0));
  branch->addBlock();
  branch->addBlock();
  return branch->blocks()[0];
}

void raise_value_error(jit::Graph &graph, const std::string &message) {
  graph.insertNode(graph.create(
      c10::prim::RaiseException,
      {graph.insertConstant(message), graph.insertConstant("builtins.ValueError")}, 0));
}

// The traced code may have looped over the dict or asked for a key, and the tracer sees neither.
void check_for_extra_keys(jit::Value *dict, const c10::impl::GenericDict &example, bool strict) {
  jit::Graph &graph = *dict->owningGraph();
  std::string keys;
  for (const auto &entry : example) {
    keys += c10::str(keys.empty() ? "" : ", ", entry.key().isString()
                                                   ? c10::str("'", entry.key().toStringRef(), "'")
                                                   : c10::str(entry.key()));
  }
  const std::string message =
      c10::str("a dict input has extra keys: it was traced with [", keys, "] only, so ",
               strict ? "leave the others out, or trace again with them or with strict=False"
                      : "the trace ignores the others");
  jit::Value *size = graph.insert(c10::aten::len, {dict});
  jit::WithInsertPoint inside(
      block_if(graph.insert(c10::aten::gt, {size, static_cast<int64_t>(example.size())})));
  if (strict) {
    return raise_value_error(graph, message);
  }
  jit::Node *warning = graph.insertNode(
      graph.create(c10::aten::warn, {graph.insertConstant(message), graph.insertConstant(2)}, 0));
  // The interpreter misreads the arguments of a warning that has no file.
  warning->setSourceRange(
      {std::make_shared<jit::Source>(keys, "<traced input>", 1), 0, keys.size()});
}

// Binds the tensors of an input, and collects the ones that the caller must use, in order.
void bind_input(TracingState &state, Cell example, jit::Value *value,
                std::vector<at::Tensor> &bound) {
  jit::Graph &graph = *state.graph;
  if (example.tag() == TS_TENSOR) {
    at::Tensor tensor = Converter().infer(example).toTensor();
    if (state.hasValue(tensor)) {
      // The tracer tells tensors apart by identity, so a tensor that is passed twice needs an
      // alias.
      Untraced untraced;
      tensor = tensor.alias();
    }
    value->inferTypeFrom(tensor);
    state.setValue(tensor, value);
    bound.push_back(std::move(tensor));
  } else if (example.tag() == TS_DICT) {
    for (const auto &[key, item] : example.pairs()) {
      jit::Value *found = graph.insert(c10::aten::__getitem__, {value, Converter().infer(key)});
      bind_input(state, item, found, bound);
    }
    check_for_extra_keys(value, Converter().infer(example).toGenericDict(), state.strict);
  } else {
    jit::Node *unpack =
        graph.insertNode(example.tag() == TS_TUPLE ? graph.createTupleUnpack(value)
                                                   : graph.createListUnpack(value, example.size()));
    size_t position = 0;
    for (Cell item : example) {
      bind_input(state, item, unpack->output(position++), bound);
    }
  }
}

} // namespace

ts_reply ts_session_input(ts_session *handle, const char *name, size_t size, ts_request example) {
  return replying([&](Reply &reply) {
    TracingState &state = state_of(recording(handle));
    const c10::TypePtr type = input_type(example);
    Converter().infer(example); // refuses a damaged tensor before the graph changes
    std::vector<at::Tensor> bound;
    bind_input(state, example, state.graph->addInput(argument_name(name, size))->setType(type),
               bound);
    reply.all(TS_LIST, bound);
  });
}

ts_status ts_session_fixed_input(ts_session *handle, const char *text, size_t size,
                                 ts_request cell) {
  return guarded([&] {
    Session &session = recording(handle);
    jit::Graph &graph = *state_of(session).graph;
    const std::string name = argument_name(text, size);
    const IValue value = Converter().infer(cell);
    jit::Value *input = graph.addInput(name)->setType(value.type());
    session.fixed_inputs[name] = value;
    if (value.isNone()) {
      return;
    }
    jit::Value *differs =
        value.isDouble() && std::isnan(value.toDouble())
            ? graph.insert(c10::aten::__not__, {graph.insert(c10::aten::isnan, {input})})
            : graph.insert(c10::aten::ne, {input, value});
    jit::WithInsertPoint inside(block_if(differs));
    raise_value_error(graph, c10::str("the trace holds only for ", name, "=", value,
                                      ": trace again for another value"));
  });
}
