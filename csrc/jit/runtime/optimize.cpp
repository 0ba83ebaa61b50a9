// Freezing and tuning a module, and the setting of libtorch's fuser.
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

// Replies with the module that `transform` makes of the handle's.
ts_reply transformed(ts_object *handle, c10::function_ref<jit::Module(jit::Module)> transform) {
  return replying([&](Reply &reply) {
    // The passes add classes to the module's unit.
    StateAccess access(deref(handle).lock, Access::Write);
    require_intact(handle->object, Check::Whole);
    Untraced untraced;
    CheckedDivision checked;
    Gil gil;
    jit::Module module(handle->object);
    size_t nodes = 0;
    for (const jit::Method &method : module.get_methods()) {
      for_each_node(method.graph()->block(), require_backed_constants);
      nodes += expanded_size(method.graph()->block());
    }
    with_stack_for(nodes, [&] { module = transform(module); });
    write_value(reply, module._ivalue(), handle->lock);
  });
}

} // namespace

ts_reply ts_module_freeze(ts_object *handle, ts_request preserved, int optimize_numerics) {
  return transformed(handle, [&](jit::Module module) {
    const auto names = c10::fmap(Cell(preserved).items(), [](Cell name) { return name.text(); });
    module = jit::freeze_module(module, names);
    for (const jit::Method &method : module.get_methods()) {
      std::shared_ptr<jit::Graph> graph = method.graph();
      jit::OptimizeFrozenGraph(graph, optimize_numerics);
    }
    return module;
  });
}

ts_reply ts_module_tune(ts_object *frozen) {
  return transformed(frozen, [](jit::Module module) {
    module = module.clone(/*inplace=*/true); // libtorch edits a frozen module in place
    std::vector<std::string> others;
    for (const jit::Method &method : module.get_methods()) {
      if (method.name() != "forward") {
        others.push_back(method.name());
      }
    }
    return jit::optimize_for_inference(module, others);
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
