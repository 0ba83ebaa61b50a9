// From a raw trace to a clean graph and the methods of a module.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/passes/fixup_trace_scope_blocks.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/normalize_ops.h>

#include "methods.h"
#include "workarounds/current_state.h"
#include "workarounds/integer_division.h"
#include "workarounds/tracer_frames.h"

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
  const c10::FunctionSchema *schema = node->maybeSchema();
  return !node->hasSideEffects() && !(schema && schema->is_mutable());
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

void clean_up(const std::shared_ptr<jit::Graph> &graph, Activation &activation) {
  bool forks = false;
  std::vector<jit::Node *> function_calls;
  for (jit::Node *node : graph->nodes()) {
    require_narrow(node);
    forks |= node->kind() == c10::prim::TracedFork;
    if (node->kind() == c10::prim::Constant) {
      settle_constant(node, activation);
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

// Takes the graph, and makes it the body of a method: `self` first, and one result.
void define_methods(Session &session, const std::string &name, std::shared_ptr<jit::Graph> graph) {
  if (!session.self) {
    graph->insertInput(0, "self")->setType(session.root->type());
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
  const auto unmark = c10::make_scope_exit([&] { remove_call_marks(live); });
  return copy_graph(*shared.owned);
}

} // namespace

GraphRef finish_trace(Session &session, const std::string &method, bool keep_graph) {
  OwnedState &shared = *session.activation->state;
  StateGuard guard(shared);
  const GraphRef shown = marked_graph(session, shared);
  const bool exposed = shown != shared.owned;
  Untraced untraced;
  CheckedDivision checked;
  Gil gil;
  if (!exposed) {
    forget_all_values(*shared.state);
  }
  clean_up(shown->graph, *session.activation);
  if (exposed) {
    validate(*shown->graph);
  }
  std::copy_if(shown->units.begin(), shown->units.end(),
               std::back_inserter(*session.borrowed_units),
               [&](const auto &unit) { return unit != session.unit; });
  if (!shown->graph->outputs().empty()) {
    define_methods(session, method, keep_graph ? shown->graph->copy() : shown->graph);
  }
  if (!keep_graph) {
    return nullptr;
  }
  remove_call_marks(*shown->graph);
  jit::Inline(*shown->graph);
  remove_dead_nodes(*shown->graph);
  return shown;
}

} // namespace torchshim
