// What an archive declares: its types, its functions and its classes' constants, as plain values.
#include <ATen/core/enum_type.h>
#include <torch/csrc/jit/api/function_impl.h>

#include "ivalue.h"
#include "jit/ir/ir.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"

using namespace torchshim;

namespace {

void write_type(Reply &reply, const c10::TypePtr &type) {
  const auto named = type->cast<c10::NamedType>();
  const auto instances = type->cast<c10::ClassType>();
  const auto tuple = type->cast<c10::TupleType>();
  const auto members = type->cast<c10::EnumType>();
  reply.open(TS_TUPLE, 6).add(std::string(c10::typeKindToString(type->kind())));
  const auto name = members ? members->qualifiedClassName() : named ? named->name() : std::nullopt;
  reply.add(name ? name->qualifiedName() : std::string());
  // A class contains the types of its attributes, which its ClassType gives on request.
  const auto items = instances ? c10::ArrayRef<c10::TypePtr>() : type->containedTypes();
  reply.open(TS_TUPLE, items.size());
  for (const c10::TypePtr &item : items) {
    write_type(reply, item);
  }
  std::vector<std::string> names;
  std::vector<c10::IValue> values;
  if (tuple && tuple->schema()) {
    names = c10::fmap(tuple->schema()->arguments(), [](const auto &field) { return field.name(); });
  } else if (members) {
    for (const auto &[member, value] : members->enumNamesValues()) {
      names.push_back(member);
      values.push_back(value);
    }
  }
  reply.all(TS_TUPLE, names);
  write_value(reply, c10::ivalue::Tuple::create(std::move(values)), nullptr);
  instances ? reply.add(std::make_unique<ts_class>(instances)) : reply.none();
}

void write_defaults(Reply &reply, const c10::FunctionSchema &schema) {
  c10::impl::GenericDict defaults(c10::StringType::get(), c10::AnyType::get());
  for (const c10::Argument &parameter : schema.arguments()) {
    if (parameter.default_value()) {
      defaults.insert(parameter.name(), *parameter.default_value());
    }
  }
  write_value(reply, defaults, nullptr);
}

void write_function(Reply &reply, jit::Function &function, const Units &units) {
  const c10::FunctionSchema &schema = function.getSchema();
  reply.open(TS_TUPLE, 4).add(function.qualname().qualifiedName());
  if (const jit::GraphFunction *compiled = jit::tryToGraphFunction(function)) {
    Untraced untraced;
    CheckedOperators checked;
    Gil gil;
    reply.add(std::make_unique<ts_graph>(own_graph(compiled->graph()->copy(), units)));
  } else {
    reply.none();
  }
  reply.open(TS_TUPLE, schema.arguments().size());
  for (const c10::Argument &parameter : schema.arguments()) {
    reply.tuple(parameter.name(), parameter.kwarg_only());
  }
  write_defaults(reply, schema);
}

bool may_alias(const c10::Argument &argument, const c10::Argument &result) {
  // A list of views, as `split` gives, is annotated on its elements.
  return argument.alias_info() != nullptr && result.alias_info() != nullptr;
}

} // namespace

ts_reply ts_value_type_info(ts_value *value) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(value).owner);
    write_type(reply, value->get()->type());
  });
}

ts_reply ts_value_function(ts_value *value) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(value).owner);
    const auto type = value->get()->type()->cast<c10::FunctionType>();
    if (!type) {
      fail(TS_VALUE_ERROR, "%", value->get()->debugName(), " is not a function");
    }
    write_function(reply, *type->function(), value->owner->units);
  });
}

ts_reply ts_node_defaults(ts_node *node) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(node).owner);
    const c10::FunctionSchema *schema = node->get()->maybeSchema();
    schema ? write_defaults(reply, *schema) : void(reply.open(TS_DICT, 0));
  });
}

ts_reply ts_node_aliased_inputs(ts_node *node) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(node).owner);
    const c10::FunctionSchema *schema = node->get()->maybeSchema();
    std::vector<size_t> positions;
    for (size_t i = 0; schema && i < schema->arguments().size(); ++i) {
      if (std::ranges::any_of(schema->returns(), [&](const c10::Argument &result) {
            return may_alias(schema->arguments()[i], result);
          })) {
        positions.push_back(i);
      }
    }
    reply.all(TS_LIST, positions);
  });
}

ts_reply ts_class_attribute_types(ts_class *handle) {
  return replying([&](Reply &reply) {
    const auto types = deref(handle).type->containedTypes();
    reply.open(TS_LIST, types.size());
    for (const c10::TypePtr &type : types) {
      write_type(reply, type);
    }
  });
}

ts_reply ts_class_constants(ts_class *handle) {
  return replying([&](Reply &reply) {
    const c10::ClassType &type = *deref(handle).type;
    reply.open(TS_DICT, 2 * type.numConstants());
    for (size_t slot = 0; slot < type.numConstants(); ++slot) {
      reply.add(type.getConstantName(slot));
      write_value(reply, type.getConstant(slot), nullptr);
    }
  });
}

// The methods, the forward pre-hooks and the forward hooks.
ts_reply ts_class_functions(ts_class *handle) {
  return replying([&](Reply &reply) {
    const c10::ClassType &type = *deref(handle).type;
    reply.open(TS_TUPLE, 3);
    for (const auto *functions :
         {&type.methods(), &type.getForwardPreHooks(), &type.getForwardHooks()}) {
      reply.open(TS_LIST, functions->size());
      for (jit::Function *function : *functions) {
        write_function(reply, *function, {handle->unit});
      }
    }
  });
}
