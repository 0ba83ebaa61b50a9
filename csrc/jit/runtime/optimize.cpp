// libtorch's passes over a whole module, and the setting of its fuser.
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/freeze_module.h>
#include <torch/csrc/jit/passes/frozen_graph_optimizations.h>

#include "ivalue.h"
#include "jit/ir/ir.h"
#include "workarounds/current_state.h"
#include "workarounds/integer_division.h"
#include "workarounds/large_stack.h"

using namespace torchshim;

namespace {

std::vector<std::string> texts_of(Cell names) {
  return c10::fmap(names.items(), [](Cell name) { return name.text(); });
}

// Writes the module that `transform` makes of the handle's.
void write_transformed(Reply &reply, ts_object *handle,
                       c10::function_ref<jit::Module(const jit::Module &)> transform) {
  // The passes add classes to the module's unit.
  StateAccess access(deref(handle).lock, Access::Write);
  require_intact(handle->object, Check::Whole);
  Untraced untraced;
  CheckedDivision checked;
  Gil gil;
  const jit::Module module(handle->object);
  size_t nodes = 0;
  for (const jit::Method &method : module.get_methods()) {
    for_each_node(method.graph()->block(), require_backed_constants);
    nodes += expanded_size(method.graph()->block());
  }
  c10::IValue result;
  with_stack_for(nodes, [&] { result = transform(module)._ivalue(); });
  write_value(reply, result, handle->lock);
}

jit::Module frozen(const jit::Module &module, const std::vector<std::string> &preserved,
                   bool optimize_numerics) {
  const jit::Module result = jit::freeze_module(module, preserved);
  for (const jit::Method &method : result.get_methods()) {
    std::shared_ptr<jit::Graph> graph = method.graph();
    jit::OptimizeFrozenGraph(graph, optimize_numerics);
  }
  return result;
}

} // namespace

ts_reply ts_module_freeze(ts_object *handle, ts_request preserved, int optimize_numerics) {
  return replying([&](Reply &reply) {
    write_transformed(reply, handle, [&](const jit::Module &module) {
      return frozen(module, texts_of(preserved), optimize_numerics);
    });
  });
}

ts_reply ts_module_optimize_for_inference(ts_object *handle, ts_request other_methods) {
  return replying([&](Reply &reply) {
    write_transformed(reply, handle, [&](const jit::Module &module) {
      const std::vector<std::string> methods = texts_of(other_methods);
      // libtorch edits a frozen module in place, under whoever is running it.
      jit::Module copy = module.hasattr("training") ? frozen(module, methods, true)
                                                    : module.clone(/*inplace=*/true);
      return jit::optimize_for_inference(copy, methods);
    });
  });
}

// Takes and returns a list of (whether shapes are dynamic, depth).
ts_reply ts_set_fusion_strategy(ts_request stages) {
  return replying([&](Reply &reply) {
    jit::FusionStrategy strategy;
    for (Cell stage : Cell(stages)) {
      const std::vector<Cell> parts = stage.items();
      strategy.emplace_back(parts[0].integer() ? jit::FusionBehavior::DYNAMIC
                                               : jit::FusionBehavior::STATIC,
                            parts[1].integer());
    }
    const jit::FusionStrategy old = jit::setFusionStrategy(strategy);
    reply.open(TS_LIST, old.size());
    for (const auto &[behavior, depth] : old) {
      reply.tuple(behavior == jit::FusionBehavior::DYNAMIC, depth);
    }
  });
}
