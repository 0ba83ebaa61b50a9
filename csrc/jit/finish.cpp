// From a raw trace to a clean graph and a module's forward method.
#include <torch/csrc/jit/passes/fixup_trace_scope_blocks.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/normalize_ops.h>
#include <torch/csrc/jit/passes/shape_analysis.h>

#include "../untraced.h"
#include "session.h"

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

// A captured tensor shares its memory with the user's, who may go on to change it.
void detach_constants(jit::Graph &graph) {
  for (jit::Node *node : graph.nodes()) {
    if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value) &&
        node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      node->t_(c10::attr::value, node->t(c10::attr::value).clone());
    }
  }
}

c10::FunctionSchema forward_schema(const jit::Graph &graph, const Session &session) {
  // Only a trailing run of arguments can have defaults.
  size_t required = graph.inputs().size();
  while (session.fixed_inputs.contains(graph.inputs()[required - 1]->debugNameBase())) {
    --required;
  }
  std::vector<c10::Argument> arguments;
  for (const jit::Value *input : graph.inputs()) {
    const std::string name =
        input->hasDebugName() ? input->debugNameBase() : c10::str("argument_", arguments.size());
    std::optional<c10::IValue> fallback;
    if (arguments.size() >= required) {
      fallback = session.fixed_inputs.at(name);
    }
    arguments.emplace_back(name, input->type(), std::nullopt, std::move(fallback));
  }
  return {"forward", "", std::move(arguments), {c10::Argument("", graph.outputs()[0]->type())}};
}

void define_forward(Session &session, std::shared_ptr<jit::Graph> graph) {
  if (!session.self) {
    graph->insertInput(0, "self")->setType(session.root->type());
  }
  if (graph->outputs().size() > 1) {
    jit::Value *tuple = graph->insertNode(graph->createTuple(graph->outputs()))->output();
    graph->block()->removeAllOutputs();
    graph->registerOutput(tuple);
  }
  jit::EraseShapeInformation(graph);
  const c10::ClassTypePtr type = session.root->type();
  jit::Function *forward =
      session.unit->create_function(c10::QualifiedName(*type->name(), "forward"), graph);
  forward->setSchema(forward_schema(*graph, session));
  type->addMethod(forward);
}

} // namespace

GraphRef finish_trace(Session &session) {
  OwnedState &shared = *session.activation->state;
  StateGuard guard(shared);
  // The state still points into its own graph, so passes run on a copy.
  const GraphRef shown = copy_graph(*shared.owned);
  Untraced untraced;
  Gil gil;
  const auto nodes = shown->graph->nodes();
  if (std::any_of(nodes.begin(), nodes.end(),
                  [](const jit::Node *node) { return node->kind() == c10::prim::TracedFork; })) {
    jit::FixupTraceScopeBlocks(shown->graph, nullptr);
  }
  remove_dead_nodes(*shown->graph);
  detach_constants(*shown->graph);
  jit::Inline(*shown->graph);
  jit::NormalizeOps(shown->graph);
  validate(*shown->graph);
  std::copy_if(shown->units.begin(), shown->units.end(),
               std::back_inserter(*session.borrowed_units),
               [&](const auto &unit) { return unit != session.unit; });
  if (!shown->graph->outputs().empty()) {
    define_forward(session, shown->graph->copy());
  }
  return shown;
}

} // namespace torchshim
