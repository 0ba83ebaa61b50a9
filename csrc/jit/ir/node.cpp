// Nodes and values.
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/irparser.h>

#include "ir.h"
#include "jit/runtime/ivalue.h"
#include "jit/tracer/state.h"
#include "workarounds/argument_stash.h"
#include "workarounds/current_state.h"

namespace torchshim {

c10::Symbol parse_symbol(const std::string &qualified) {
  const size_t colons = qualified.find("::");
  if (colons == 0 || colons == std::string::npos || colons + 2 == qualified.size() ||
      qualified.find('\0') != std::string::npos) {
    fail(TS_VALUE_ERROR, "'", qualified, "' is not a qualified name such as 'aten::relu'");
  }
  return c10::Symbol::fromQualString(qualified);
}

std::string checked_value_name(const std::string &name) {
  if (!name.empty() && name.find_first_not_of("0123456789") == std::string::npos) {
    fail(TS_VALUE_ERROR, "'", name, "' cannot name a value: numbers are kept for unnamed ones");
  }
  return name;
}

void set_constant(jit::Node *node, Cell cell) {
  const std::optional<c10::IValue> old =
      node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value)
          ? jit::toIValue(node->output())
          : std::nullopt;
  if (!old ||
      !(old->isInt() || old->isBool() || old->isDouble() || old->isString() || old->isDevice())) {
    fail(TS_VALUE_ERROR, "only a constant that is a number, a string or a device can be set");
  }
  const c10::IValue value = Converter().convert(cell, old->type(), "constant", "value");
  for (const jit::Use &use : node->output()->uses()) {
    require_known_dtype(use.user, use.offset, value);
  }
  if (value.isDouble()) {
    node->f_(c10::attr::value, value.toDouble());
  } else if (value.isInt() || value.isBool()) {
    node->i_(c10::attr::value, value.isInt() ? value.toInt() : value.toBool());
  } else {
    node->s_(c10::attr::value, value.isDevice() ? value.toDevice().str() : value.toStringRef());
  }
}

const at::Tensor *tensor_constant(const jit::Node *node) {
  const bool holds_tensor = node->kind() == c10::prim::Constant &&
                            node->hasAttribute(c10::attr::value) &&
                            node->kindOf(c10::attr::value) == jit::AttributeKind::t;
  return holds_tensor ? &node->t(c10::attr::value) : nullptr;
}

void write_source(Reply &reply, const jit::Node *node) {
  const jit::SourceRange compiled = node->sourceRange();
  const jit::SourceRange original = compiled.findSourceRangeThatGenerated().value_or(compiled);
  const jit::SourceRange &range = original.file_line_col() ? original : compiled;
  const auto place = range.file_line_col();
  if (!place) {
    reply.none();
    return;
  }
  const jit::Source &source = *range.source();
  reply.tuple(std::get<0>(*place), std::get<1>(*place),
              source.get_line(source.lineno_for_offset(range.start())).str());
}

} // namespace torchshim

using namespace torchshim;

namespace {

template <typename T, Kind K, typename Body> ts_reply reading(Element<T, K> *handle, Body &&body) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(handle).owner);
    body(reply, handle->get());
  });
}

template <typename T, Kind K, typename Body> ts_status editing(Element<T, K> *handle, Body &&body) {
  return guarded([&] {
    const auto lock = access(*deref(handle).owner);
    body(handle->get());
  });
}

// A generator has no Python form, but a graph that holds one must still be readable.
void write_constant(Reply &reply, const c10::IValue &constant) {
  if (constant.isGenerator()) {
    reply.add(c10::str("Generator(", constant.toGenerator().device(), ")"));
  } else {
    write_value(reply, constant, nullptr);
  }
}

void write_attribute(Reply &reply, const GraphRef &owner, const jit::Node *node, c10::Symbol name) {
  using Attribute = jit::AttributeKind;
  const auto add_copy = [&](const std::shared_ptr<jit::Graph> &graph) {
    reply.add(std::make_unique<ts_graph>(copy_graph(*own_graph(graph, owner->units))));
  };
  switch (node->kindOf(name)) {
  case Attribute::f:
    return void(reply.add(node->f(name)));
  case Attribute::fs:
    return void(reply.all(TS_LIST, node->fs(name)));
  case Attribute::c:
    return void(reply.add(node->c(name)));
  case Attribute::cs:
    return void(reply.all(TS_LIST, node->cs(name)));
  case Attribute::i:
    return void(reply.add(node->i(name)));
  case Attribute::is:
    return void(reply.all(TS_LIST, node->is(name)));
  case Attribute::s:
    return void(reply.add(node->s(name)));
  case Attribute::ss:
    return void(reply.all(TS_LIST, node->ss(name)));
  case Attribute::t:
    return void(reply.add(node->t(name)));
  case Attribute::ts:
    return void(reply.all(TS_LIST, node->ts(name)));
  case Attribute::ival:
    return write_constant(reply, node->ival(name));
  case Attribute::g:
    return add_copy(node->g(name));
  case Attribute::gs:
    reply.open(TS_LIST, node->gs(name).size());
    return void(std::for_each(node->gs(name).begin(), node->gs(name).end(), add_copy));
  case Attribute::ty:
    return void(reply.add(node->ty(name)->annotation_str()));
  case Attribute::tys:
    return void(reply.all(TS_LIST, c10::fmap(node->tys(name), [](const c10::TypePtr &type) {
                            return type->annotation_str();
                          })));
  }
}

// The interpreter trusts these types to find slots and functions by position.
bool is_trusted_type(const c10::TypePtr &type) {
  const auto kind = type->kind();
  const auto parts = type->containedTypes();
  return kind == c10::TypeKind::ClassType || kind == c10::TypeKind::InterfaceType ||
         kind == c10::TypeKind::FunctionType ||
         std::any_of(parts.begin(), parts.end(), is_trusted_type);
}

c10::TypePtr parse_type(const std::string &text) {
  jit::Graph scratch;
  try {
    jit::parseIR("graph(%x : " + text + "):\n  return (%x)\n", &scratch);
  } catch (const std::exception &) {
    fail(TS_VALUE_ERROR, "'", text,
         "' is not a type as graphs print it, such as 'Tensor', "
         "'int[]', 'float?' or '(Tensor, int)'");
  }
  if (scratch.inputs().size() != 1) {
    fail(TS_VALUE_ERROR, "'", text, "' is not a single type");
  }
  return scratch.inputs()[0]->type();
}

// The values that destroying the node would free. Raises if anything that stays still uses one.
std::unordered_set<const jit::Value *> unused_values_of(jit::Node *node) {
  std::unordered_set<const jit::Value *> values;
  std::unordered_set<const jit::Node *> inside;
  const auto collect = [&](jit::Node *inner) {
    inside.insert(inner);
    values.insert(inner->outputs().begin(), inner->outputs().end());
    for (jit::Block *block : inner->blocks()) {
      inside.insert(block->return_node());
      values.insert(block->inputs().begin(), block->inputs().end());
    }
  };
  collect(node);
  for (jit::Block *block : node->blocks()) {
    for_each_node(block, collect);
  }
  for (const jit::Value *value : values) {
    for (const jit::Use &use : value->uses()) {
      if (!inside.contains(use.user) || value->node() == node) {
        fail(TS_VALUE_ERROR, "%", value->debugName(), " is still used: replace its uses first");
      }
    }
  }
  return values;
}

void require_ordinary(const jit::Node *node) {
  if (node->kind() == c10::prim::Param || node->kind() == c10::prim::Return) {
    fail(TS_VALUE_ERROR, "the node that holds a block's inputs or outputs cannot be edited");
  }
}

} // namespace

ts_reply ts_node_list(ts_node *handle, ts_part part) {
  return reading(handle, [&](Reply &reply, jit::Node *node) {
    if (part == TS_BLOCKS) {
      write_elements<ts_block>(reply, handle->owner, node->blocks());
    } else {
      write_elements<ts_value>(reply, handle->owner,
                               part == TS_INPUTS ? node->inputs() : node->outputs());
    }
  });
}

ts_reply ts_node_kind(ts_node *handle) {
  return reading(handle, [](Reply &reply, jit::Node *node) {
    reply.add(std::string(node->kind().toQualString()));
  });
}

ts_reply ts_node_text(ts_node *handle) {
  return reading(handle, [](Reply &reply, jit::Node *node) {
    require_backed_constants(node);
    Untraced untraced;
    std::ostringstream text;
    node->print(text, 0, nullptr);
    reply.add(text.str());
  });
}

ts_reply ts_node_attributes(ts_node *handle) {
  return reading(handle, [&](Reply &reply, jit::Node *node) {
    reply.open(TS_DICT, 2 * node->numAttributes());
    for (const c10::Symbol name : node->attributeNames()) {
      reply.add(std::string(name.toUnqualString()));
      write_attribute(reply, handle->owner, node, name);
    }
  });
}

ts_reply ts_node_source(ts_node *handle) { return reading(handle, write_source); }

ts_reply ts_node_schema(ts_node *handle) {
  return reading(handle, [](Reply &reply, jit::Node *node) {
    const c10::FunctionSchema *schema = node->maybeSchema();
    if (schema == nullptr) {
      reply.none();
      return;
    }
    reply.open(TS_TUPLE, 4).add(schema->name()).add(schema->overload_name());
    reply.open(TS_TUPLE, schema->arguments().size());
    for (const c10::Argument &argument : schema->arguments()) {
      const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      reply.tuple(argument.name(), argument.real_type()->str(), argument.kwarg_only(), is_written);
    }
    reply.open(TS_TUPLE, schema->returns().size());
    for (const c10::Argument &result : schema->returns()) {
      reply.add(result.real_type()->str());
    }
  });
}

ts_status ts_node_add_input(ts_node *handle, ts_value *value) {
  return editing(handle, [&](jit::Node *node) {
    require_ordinary(node);
    node->addInput(deref(value).get_in(*handle->owner));
  });
}

ts_status ts_node_destroy(ts_node *handle) {
  return editing(handle, [&](jit::Node *node) {
    require_ordinary(node);
    if (node->owningGraph()->insertPoint() != node->owningGraph()->return_node()) {
      fail(TS_TRACE_ERROR, "nodes cannot be destroyed while the tracer is inside an operator");
    }
    forget_values(*handle->owner, unused_values_of(node));
    Gil gil;
    node->destroy();
  });
}

ts_reply ts_value_debug_name(ts_value *handle) {
  return reading(handle, [](Reply &reply, jit::Value *value) { reply.add(value->debugName()); });
}

ts_status ts_value_set_debug_name(ts_value *handle, const char *name, size_t size) {
  return editing(handle,
                 [&](jit::Value *value) { value->setDebugName(checked_value_name({name, size})); });
}

ts_reply ts_value_type(ts_value *handle) {
  return reading(handle,
                 [](Reply &reply, jit::Value *value) { reply.add(c10::str(*value->type())); });
}

ts_status ts_value_set_type(ts_value *handle, const char *text, size_t size) {
  return editing(handle, [&](jit::Value *value) {
    const std::string wanted(text, size);
    if (wanted == c10::str(*value->type())) {
      return;
    }
    const c10::TypePtr type = parse_type(wanted);
    if (is_trusted_type(type) || is_trusted_type(value->type())) {
      fail(TS_TYPE_ERROR, "a value cannot change to or from a class or function type");
    }
    release_from_argument_stash(value->node());
    value->setType(type);
  });
}

ts_reply ts_value_node(ts_value *handle) {
  return reading(handle, [&](Reply &reply, jit::Value *value) {
    reply.add(std::make_unique<ts_node>(handle->owner, value->node()));
  });
}

ts_reply ts_value_uses(ts_value *handle) {
  return reading(handle, [&](Reply &reply, jit::Value *value) {
    reply.open(TS_LIST, value->uses().size());
    for (const jit::Use &use : value->uses()) {
      reply.tuple(std::make_unique<ts_node>(handle->owner, use.user), use.offset);
    }
  });
}

ts_reply ts_value_constant(ts_value *handle) {
  return reading(handle, [](Reply &reply, jit::Value *value) {
    if (value->node()->kind() != c10::prim::Constant) {
      fail(TS_VALUE_ERROR, "%", value->debugName(),
           " is not a constant: ", value->node()->kind().toQualString(), " produces it");
    }
    if (const auto function = value->type()->cast<c10::FunctionType>()) {
      reply.add(function->function()->qualname().qualifiedName());
    } else {
      write_constant(reply, jit::toIValue(value).value_or(c10::IValue()));
    }
  });
}

ts_status ts_value_set_constant(ts_value *handle, ts_request constant) {
  return editing(handle, [&](jit::Value *value) { set_constant(value->node(), constant); });
}

ts_status ts_value_replace_uses(ts_value *handle, ts_value *other) {
  return editing(handle, [&](jit::Value *value) {
    jit::Value *replacement = deref(other).get_in(*handle->owner);
    if ((is_trusted_type(value->type()) || is_trusted_type(replacement->type())) &&
        *value->type() != *replacement->type()) {
      fail(TS_TYPE_ERROR, "a ", *replacement->type(), " cannot replace a ", *value->type());
    }
    // libtorch loops until no use is left, which replacing a value with itself never reaches.
    if (replacement != value) {
      value->replaceAllUsesWith(replacement);
    }
  });
}
