// Methods of modules and objects.
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/serialization/python_print.h>

#include "call.h"
#include "ivalue.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"
#include "workarounds/large_stack.h"
#include "workarounds/no_grad_executor.h"

using namespace torchshim;

struct torchshim::MethodCache {
  std::shared_ptr<jit::CompilationUnit> unit;
  std::once_flag analyzed;
  std::optional<Effects> effects, effects_with_hooks;
  ExecutorsByGradMode executors;
};

namespace {

std::shared_ptr<MethodCache> cache_for(const ObjectRef &owner, const jit::Function &function) {
  std::lock_guard lock(owner.lock->mutex);
  std::shared_ptr<MethodCache> &cache = owner.lock->caches[&function];
  if (!cache) {
    cache = freed_under_gil(new MethodCache);
    cache->unit = owner.unit;
  }
  return cache;
}

} // namespace

struct ts_method : Handle {
  ts_method(const ObjectRef &owner, jit::Function &function, bool with_hooks)
      : Handle(Kind::Method, &function), owner(owner), function(function),
        cache(cache_for(owner, function)),
        runs_hooks(with_hooks && !(owner.object->type()->getForwardHooks().empty() &&
                                   owner.object->type()->getForwardPreHooks().empty())) {}

  Identity identity() const override { return {owner.object.get(), &function}; }

  const ObjectRef owner;
  jit::Function &function;
  const std::shared_ptr<MethodCache> cache;
  const bool runs_hooks;
};

namespace {

GraphRef method_graph(const ts_method &method, bool inlined) {
  const jit::GraphFunction *function = jit::tryToGraphFunction(method.function);
  if (function == nullptr) {
    fail(TS_TYPE_ERROR, "'", method.function.name(), "' is implemented in C++ and has no graph");
  }
  Untraced untraced;
  CheckedOperators checked;
  Gil gil;
  GraphRef owned = own_graph(function->graph()->copy(), {method.owner.unit});
  if (inlined) {
    jit::Inline(*owned->graph);
  }
  return owned;
}

// A graph that only calls the method.
GraphRef calling_graph(const ts_method &method) {
  const c10::FunctionSchema &schema = method.function.getSchema();
  auto graph = std::make_shared<jit::Graph>();
  jit::Node *call = graph->create(c10::prim::CallMethod)->s_(c10::attr::name, schema.name());
  for (const c10::Argument &parameter : schema.arguments()) {
    call->addInput(graph->addInput()->setType(parameter.type()));
  }
  graph->registerOutput(graph->appendNode(call)->output()->setType(schema.returns().at(0).type()));
  return own_graph(std::move(graph), {method.owner.unit});
}

const Effects &effects_of(const ts_method &method) {
  MethodCache &cache = *method.cache;
  std::call_once(cache.analyzed, [&] {
    const bool has_graph = method.function.isGraphFunction();
    const GraphRef inlined =
        has_graph ? method_graph(method, true) : own_graph(std::make_shared<jit::Graph>());
    cache.effects.emplace(*inlined->graph);
    cache.effects->writes_state |= !has_graph;
    cache.effects_with_hooks = cache.effects;
    cache.effects_with_hooks->writes_state = true;
  });
  return method.runs_hooks ? *cache.effects_with_hooks : *cache.effects;
}

// Matches Python's positional and keyword arguments to the method's schema.
Call bind_arguments(const ts_method &method, Cell positional, Cell keywords) {
  const std::string &name = method.function.name();
  const auto &parameters = method.function.getSchema().arguments();
  Call call;
  call.cells.resize(parameters.size());
  size_t next = 1;
  for (Cell cell : positional) {
    if (next == parameters.size() || parameters[next].kwarg_only()) {
      fail(TS_TYPE_ERROR, name, "() takes at most ", next - 1, " positional argument(s), got ",
           positional.size());
    }
    call.cells[next++] = cell;
  }
  for (const auto &[key, cell] : keywords.pairs()) {
    const int index = method.function.getSchema().argumentIndexWithName(key.text()).value_or(0);
    if (index == 0 || call.cells[index]) {
      fail(TS_TYPE_ERROR, name, "() got ", index == 0 ? "an unexpected" : "a second value for",
           " argument '", key.text(), "'");
    }
    call.cells[index] = cell;
  }
  Converter converter{{method.owner.lock}};
  call.stack.reserve(parameters.size() + 8);
  call.stack.emplace_back(method.owner.object);
  for (size_t i = 1; i < parameters.size(); ++i) {
    const c10::Argument &parameter = parameters[i];
    if (call.cells[i]) {
      call.stack.push_back(
          converter.convert(*call.cells[i], parameter.type(), "argument", parameter.name()));
    } else if (parameter.default_value()) {
      call.stack.push_back(*parameter.default_value());
    } else {
      fail(TS_TYPE_ERROR, name, "() is missing its argument '", parameter.name(), "'");
    }
  }
  call.locks = std::move(converter.locks);
  return call;
}

} // namespace

ts_new ts_method_find(ts_object *object, const char *name, size_t size, int with_hooks) {
  return guarded([&] {
    jit::Function *function = deref(object).object->type()->findMethod({name, size});
    if (function == nullptr) {
      fail(TS_KEY_ERROR, std::string(name, size));
    }
    return std::make_unique<ts_method>(*object, *function, with_hooks);
  });
}

ts_status ts_method_runs_hooks(ts_method *method) {
  return guarded([&] { return deref(method).runs_hooks; });
}

ts_reply ts_method_signature(ts_method *method) {
  return replying([&](Reply &reply) {
    const c10::FunctionSchema &schema = deref(method).function.getSchema();
    reply.open(TS_TUPLE, 2).open(TS_LIST, schema.arguments().size() - 1);
    for (const c10::Argument &parameter : c10::ArrayRef(schema.arguments()).slice(1)) {
      reply.tuple(parameter.name(), parameter.type()->annotation_str(), parameter.kwarg_only());
    }
    reply.add(schema.returns().at(0).type()->annotation_str());
  });
}

ts_reply ts_method_schema(ts_method *method) {
  return replying([&](Reply &reply) { reply.add(c10::str(deref(method).function.getSchema())); });
}

// `position` counts the nodes of the method's graph, with those of each block after its node.
ts_status ts_method_set_constant(ts_method *method, size_t position, ts_request value) {
  return guarded([&] {
    StateAccess access(deref(method).owner.lock, Access::Write);
    Gil gil;
    std::vector<jit::Node *> nodes;
    for_each_node(jit::toGraphFunction(method->function).graph()->block(),
                  [&](jit::Node *node) { nodes.push_back(node); });
    if (position >= nodes.size()) {
      fail(TS_INDEX_ERROR, "the graph has only ", nodes.size(), " nodes");
    }
    set_constant(nodes[position], value);
    // Any caller may have inlined the old value. Freezing leaves null for each method it removes.
    for (jit::Function *function : method->owner.unit->get_functions()) {
      if (auto *scripted = function ? jit::tryToGraphFunction(*function) : nullptr) {
        scripted->clear_optimized_graphs();
      }
    }
  });
}

ts_reply ts_method_defaults(ts_method *method) {
  return replying([&](Reply &reply) {
    c10::impl::GenericDict defaults(c10::StringType::get(), c10::AnyType::get());
    for (const c10::Argument &parameter : deref(method).function.getSchema().arguments()) {
      if (parameter.default_value()) {
        defaults.insert(parameter.name(), *parameter.default_value());
      }
    }
    write_value(reply, defaults, nullptr);
  });
}

ts_reply ts_method_graph(ts_method *method, int inlined) {
  return replying([&](Reply &reply) {
    reply.add(std::make_unique<ts_graph>(method_graph(deref(method), inlined)));
  });
}

ts_reply ts_method_source(ts_method *method) {
  return replying([&](Reply &reply) {
    const GraphRef copy = method_graph(deref(method), /*inlined=*/false);
    std::vector<c10::IValue> constants;
    jit::PrintDepsTable types;
    jit::PythonPrint printer(constants, types);
    Untraced untraced;
    for_each_node(copy->graph->block(), require_backed_constants);
    with_stack_for(expanded_size(copy->graph->block()),
                   [&] { printer.printMethod(method->function); });
    reply.add(printer.str());
  });
}

ts_reply ts_method_call(ts_method *handle, ts_request arguments, ts_request keywords) {
  return replying([&](Reply &reply) {
    ts_method &method = deref(handle);
    const Effects &effects = effects_of(method);
    const auto run = [&](jit::Stack &stack) {
      // The executor compiles on its first runs.
      with_stack_for(effects.nodes, [&] {
        if (method.runs_hooks) {
          stack = {jit::Module(method.owner.object)({stack.begin() + 1, stack.end()})};
        } else {
          method.cache->executors.run(method.function, stack);
        }
      });
    };
    const auto callee = [&] {
      if (method.runs_hooks) {
        fail(TS_TRACE_ERROR, "a module with forward hooks cannot be traced: call its "
                             "method(\"forward\"), which skips them");
      }
      return is_layer_of_traced_model(method.owner.object) ? calling_graph(method)
                                                           : method_graph(method, /*inlined=*/true);
    };
    perform(reply, bind_arguments(method, arguments, keywords), effects, run, callee);
  });
}
