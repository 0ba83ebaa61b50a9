// Freezing and tuning a module, and the setting of libtorch's fuser.
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/freeze_module.h>
#include <torch/csrc/jit/passes/frozen_graph_optimizations.h>

#include <algorithm>
#include <unordered_set>

#include "ivalue.h"
#include "jit/ir/ir.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"
#include "workarounds/large_stack.h"

using namespace torchshim;

namespace {

using Functions = std::unordered_set<const jit::Function *>;

jit::InlinedCallStackPtr redirected(const jit::InlinedCallStackPtr &stack, const Functions &alive,
                                    jit::Function &stand_in) {
  std::string name = stack->function_name();
  auto copy = c10::make_intrusive<jit::InlinedCallStack>(
      alive.contains(stack->function()) ? stack->function() : &stand_in, stack->source_range(),
      stack->module_instance(), name);
  if (const auto callee = stack->callee()) {
    copy->setCallee(redirected(*callee, alive, stand_in));
  }
  return copy;
}

void redirect_call_stacks(jit::Graph &graph, const Functions &alive, jit::Function &stand_in) {
  for_each_node(graph.block(), [&](jit::Node *node) {
    if (const auto stack = node->callstack()) {
      node->setCallStack(redirected(*stack, alive, stand_in));
    }
    if (node->hasAttribute(c10::attr::Subgraph)) {
      redirect_call_stacks(*node->g(c10::attr::Subgraph), alive, stand_in);
    }
  });
}

// Freezing frees the methods that it has inlined. Their nodes still point at them, and the
// interpreter follows those pointers to describe an error.
void forget_removed_methods(const jit::Module &root) {
  const std::vector<jit::Function *> listed = root._ivalue()->compilation_unit()->get_functions();
  const Functions alive(listed.begin(), listed.end());
  for (const jit::Module &module : root.modules()) {
    for (jit::Function *method : module.type()->methods()) {
      if (jit::GraphFunction *scripted = jit::tryToGraphFunction(*method)) {
        redirect_call_stacks(*scripted->graph(), alive, *method);
        scripted->clear_optimized_graphs();
      }
    }
  }
}

// Whether it is a constant number below one, or a list that has one.
bool has_non_positive(const jit::Value *value) {
  if (value->node()->kind() == c10::prim::ListConstruct) {
    return std::ranges::any_of(value->node()->inputs(), has_non_positive);
  }
  const c10::IValue constant = jit::toIValue(value).value_or(c10::IValue());
  if (constant.isIntList()) {
    return std::ranges::any_of(constant.toIntVector(), [](int64_t item) { return item < 1; });
  }
  return constant.isInt() && constant.toInt() < 1;
}

// Tuning hands the constants to oneDNN without the checks that a call has.
void require_sound_convolution(jit::Node *node) {
  const c10::Symbol kind = node->kind();
  const bool convolves =
      kind == c10::aten::conv2d || kind == c10::aten::conv3d || kind == c10::aten::_convolution;
  if (!convolves || !node->maybeSchema()) {
    return;
  }
  for (const char *name : {"stride", "dilation", "groups"}) {
    if (has_non_positive(node->namedInput(name))) {
      fail(TS_VALUE_ERROR, "the ", name, " of ", kind.toQualString(), " must be positive");
    }
  }
  const at::Tensor *weight = tensor_constant(node->namedInput("weight")->node());
  const at::Tensor *bias = tensor_constant(node->namedInput("bias")->node());
  if ((weight && weight->dim() < 3) || (bias && bias->defined() && bias->dim() != 1)) {
    fail(TS_VALUE_ERROR, "the weight or bias of ", kind.toQualString(), " has the wrong rank");
  }
}

// Replies with the module that `transform` makes of the handle's.
ts_reply transformed(ts_object *handle, c10::function_ref<jit::Module(jit::Module)> transform) {
  return replying([&](Reply &reply) {
    // The passes add classes to the module's unit.
    StateAccess access(deref(handle).lock, Access::Write);
    require_intact(handle->object, Check::Whole);
    Untraced untraced;
    CheckedOperators checked;
    Gil gil;
    jit::Module module(handle->object);
    size_t nodes = 0;
    for (const jit::Method &method : module.get_methods()) {
      for_each_node(method.graph()->block(), require_backed_constants);
      nodes += expanded_size(method.graph()->block());
    }
    with_stack_for(nodes, [&] { module = transform(module); });
    forget_removed_methods(module);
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
      for_each_node(method.graph()->block(), require_sound_convolution);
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
