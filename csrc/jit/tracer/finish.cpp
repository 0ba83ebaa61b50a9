// From a raw trace to a clean graph and the methods of a module.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/passes/fixup_trace_scope_blocks.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/normalize_ops.h>

#include "grad_blocks.h"
#include "methods.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"
#include "workarounds/tracer_frames.h"
#include "writes.h"

namespace torchshim {
namespace {

bool is_dead(const jit::Node *node) {
  if (node->hasUses() || node->outputs().empty() || !node->blocks().empty()) {
    return false;
  }
  // Unpacking an input also checks its length.
  if (node->kind() == c10::prim::ListUnpack) {
    return node->input()->node()->kind() != c10::prim::Param;
  }
  if (node->kind() == c10::prim::Constant || node->kind() == c10::prim::GetAttr) {
    return true;
  }
  return !node->hasSideEffects() && !writes_in_place(node);
}

// libtorch's pass builds an alias analysis that grows faster than the trace. This one keeps every
// in-place operator instead, and takes one sweep.
void remove_dead_nodes(jit::Graph &graph) {
  auto nodes = graph.nodes().reverse();
  for (auto node = nodes.begin(); node != nodes.end(); ++node) {
    if (is_dead(*node)) {
      node.destroyCurrent();
    }
  }
}

// A function belongs to a unit that the trace does not keep alive, unlike the model's methods.
void inline_functions(const std::vector<jit::Node *> &calls) {
  for (jit::Node *call : calls) {
    jit::Function *callee = call->input(0)->type()->expectRef<c10::FunctionType>().function();
    if (jit::GraphFunction *scripted = jit::tryToGraphFunction(*callee)) {
      call->removeInput(0);
      jit::inlineCallTo(call, scripted);
    }
  }
}

// After `x.data = y` the two share memory, which libtorch's optimizer does not know. It could drop
// or move a write to one that is read only through the other.
void require_visible_writes(const jit::Node *assignment) {
  const auto is_later = [&](const jit::Use &use) { return use.user->isAfter(assignment); };
  const auto writes_later = [&](const jit::Use &use) {
    return is_later(use) && use.user->kind() != c10::aten::set_data && may_write(use);
  };
  const jit::use_list &target = assignment->input(0)->uses(),
                      &source = assignment->input(1)->uses();
  if (std::ranges::any_of(source, writes_later) ||
      (std::ranges::any_of(target, writes_later) && std::ranges::any_of(source, is_later))) {
    const auto place = assignment->sourceRange().file_line_col();
    fail(TS_TRACE_ERROR, "a trace cannot follow a write to the memory that `x.data = y`",
         place ? c10::str(" at ", std::get<0>(*place), ":", std::get<1>(*place)) : "",
         " made the two tensors share: assign a clone instead");
  }
}

// `x.data` differs from `x.detach()` only in hiding writes from autograd, and fewer tools know it.
void prefer_detach(jit::Node *data) {
  if (!may_be_written(data->output())) {
    data->replaceWithNewSymbol(c10::aten::detach); // the old node is left without uses
  }
}

// `x.type_as(y)` may be x itself, but only `x.to(y)` says so. libtorch would drop a write to it.
void declare_alias(jit::Node *type_as) {
  if (may_be_written(type_as->output())) {
    jit::WithInsertPoint before(type_as);
    jit::Value *converted = type_as->owningGraph()->insert(
        c10::aten::to, {type_as->input(0), type_as->input(1)}, {}, type_as->sourceRange());
    type_as->output()->replaceAllUsesWith(converted->copyMetadata(type_as->output()));
  }
}

void clean_up(const std::shared_ptr<jit::Graph> &graph) {
  const c10::Symbol data = c10::Symbol::prim("data");
  bool forks = false;
  std::vector<jit::Node *> function_calls;
  for (jit::Node *node : graph->nodes()) {
    require_narrow(node);
    forks |= node->kind() == c10::prim::TracedFork;
    if (node->kind() == data) {
      prefer_detach(node);
    } else if (node->kind() == c10::aten::type_as) {
      declare_alias(node);
    } else if (hides_write(node)) {
      node->input(0)->replaceAllUsesAfterNodeWith(node, node->output());
    } else if (node->kind() == c10::aten::set_data) {
      require_visible_writes(node);
    } else if (node->kind() == c10::prim::CallFunction && !node->inputs().empty()) {
      function_calls.push_back(node);
    } else if (node->kind() == c10::prim::GetAttr &&
               is_reserved_name(node->output()->debugNameBase())) {
      node->output()->setDebugName("");
    }
  }
  inline_functions(function_calls);
  if (forks) {
    std::shared_ptr<jit::Graph> same = graph;
    jit::FixupTraceScopeBlocks(same, nullptr);
    jit::Inline(*graph);
  }
  remove_dead_nodes(*graph);
  jit::NormalizeOps(graph);
}

// An archive stores equal constants once, and libtorch takes a write to one for dead code. So the
// constants that are state become attributes of the root module.
void move_state_to_attributes(Session &session, jit::Graph &graph,
                              const std::vector<at::Tensor> &state) {
  std::unordered_set<const c10::TensorImpl *> tensors;
  for (const at::Tensor &tensor : state) {
    tensors.insert(tensor.unsafeGetTensorImpl());
  }
  jit::Module root(session.root);
  size_t number = 0;
  for (auto node = graph.nodes().begin(); node != graph.nodes().end(); ++node) {
    const at::Tensor *tensor = tensor_constant(*node);
    if (tensor && tensors.contains(tensor->unsafeGetTensorImpl())) {
      std::string name;
      do {
        name = c10::str("_state_", number++);
      } while (root.hasattr(name));
      root.register_attribute(name, c10::TensorType::get(), *tensor);
      jit::WithInsertPoint before(*node);
      node->output()->replaceAllUsesWith(graph.insertGetAttr(graph.inputs()[0], name));
      node.destroyCurrent();
    }
  }
}

// Takes ownership of the graph, and makes it the body of a method: `self` first, and one result.
void define_methods(Session &session, const std::string &name, std::shared_ptr<jit::Graph> graph,
                    const std::vector<at::Tensor> &state) {
  if (!session.self) {
    graph->insertInput(0, "self")->setType(session.root->type());
  }
  if (!state.empty()) {
    move_state_to_attributes(session, *graph, state);
  }
  if (graph->outputs().size() > 1) {
    jit::Value *tuple = graph->insertNode(graph->createTuple(graph->outputs()))->output();
    graph->block()->removeAllOutputs();
    graph->registerOutput(tuple);
  }
  if (std::any_of(graph->nodes().begin(), graph->nodes().end(), is_call_mark)) {
    graph = outline_calls(session, *graph);
    remove_dead_nodes(*graph);
  }
  define_root_method(session, name, graph);
}

// Only a graph that Python has seen needs a copy, which takes most of the time.
GraphRef marked_graph(Session &session, OwnedState &shared) {
  jit::Graph &live = *shared.owned->graph;
  session.layer_calls.mark(live);
  if (!shared.exposed) {
    return shared.owned;
  }
  const auto unmark = c10::make_scope_exit([&] { remove_marks(live); });
  return copy_graph(*shared.owned);
}

} // namespace

GraphRef finish_trace(Session &session, const std::string &method, bool keep_graph) {
  OwnedState &shared = *session.activation->state;
  StateGuard guard(shared);
  const GraphRef shown = marked_graph(session, shared);
  const bool exposed = shown != shared.owned;
  Untraced untraced;
  CheckedOperators checked;
  Gil gil;
  if (!exposed) {
    forget_all_values(*shared.state);
  }
  read_assigned_attributes(*shown->graph, session);
  const std::vector<at::Tensor> state = settle_constants(*shown->graph, session);
  clean_up(shown->graph);
  if (exposed) {
    validate(*shown->graph);
  }
  if (std::any_of(shown->graph->nodes().begin(), shown->graph->nodes().end(), is_grad_mark)) {
    insert_grad_blocks(session, *shown->graph);
    shown->keep({session.unit});
  }
  std::copy_if(shown->units.begin(), shown->units.end(),
               std::back_inserter(*session.borrowed_units),
               [&](const auto &unit) { return unit != session.unit; });
  if (!shown->graph->outputs().empty()) {
    define_methods(session, method, keep_graph ? shown->graph->copy() : shown->graph, state);
  }
  apply_assignments(session);
  if (!keep_graph) {
    return nullptr;
  }
  remove_marks(*shown->graph);
  jit::Inline(*shown->graph);
  remove_dead_nodes(*shown->graph);
  return shown;
}

} // namespace torchshim
