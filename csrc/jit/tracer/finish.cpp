// From a raw trace to a clean graph and a module's forward method.
#include <torch/csrc/jit/passes/fixup_trace_scope_blocks.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/normalize_ops.h>
#include <torch/csrc/jit/passes/shape_analysis.h>

#include "session.h"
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

void clean_up(const std::shared_ptr<jit::Graph> &graph, Activation &activation) {
  bool forks = false;
  for (jit::Node *node : graph->nodes()) {
    require_narrow(node);
    forks |= node->kind() == c10::prim::TracedFork;
    if (node->kind() == c10::prim::Constant) {
      settle_constant(node, activation);
    } else if (node->kind() == c10::prim::GetAttr &&
               is_reserved_name(node->output()->debugNameBase())) {
      node->output()->setDebugName("");
    }
  }
  if (forks) {
    std::shared_ptr<jit::Graph> same = graph;
    jit::FixupTraceScopeBlocks(same, nullptr);
  }
  remove_dead_nodes(*graph);
  jit::Inline(*graph);
  jit::NormalizeOps(graph);
}

bool is_identifier(const std::string &name) {
  const auto fits = [](unsigned char c) { return c < 128 && (std::isalnum(c) || c == '_'); };
  return !name.empty() && !std::isdigit(name[0]) && std::all_of(name.begin(), name.end(), fits);
}

c10::FunctionSchema forward_schema(const jit::Graph &graph, const Session &session) {
  // Only a trailing run of arguments can have defaults.
  size_t required = graph.inputs().size();
  while (session.fixed_inputs.contains(graph.inputs()[required - 1]->debugNameBase())) {
    --required;
  }
  std::vector<c10::Argument> arguments;
  for (const jit::Value *input : graph.inputs()) {
    const std::string name = input->hasDebugName() && is_identifier(input->debugNameBase())
                                 ? input->debugNameBase()
                                 : c10::str("argument_", arguments.size());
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

bool is_reserved_name(const std::string &name) {
  static const std::unordered_set<std::string> names{
      "torch",          "ops",           "aten",  "attribute", "CONSTANTS", "annotate",
      "getattr",        "int",           "float", "bool",      "range",     "isinstance",
      "unchecked_cast", "uninitialized", "print", "fork",      "inf",       "nan"};
  return names.contains(name);
}

GraphRef finish_trace(Session &session, bool keep_graph) {
  OwnedState &shared = *session.activation->state;
  StateGuard guard(shared);
  // Copies take most of the time, and only a graph that Python has seen needs one and a check.
  const bool exposed = shared.exposed;
  const GraphRef shown = exposed ? copy_graph(*shared.owned) : shared.owned;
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
    define_forward(session, keep_graph ? shown->graph->copy() : shown->graph);
  }
  return keep_graph ? shown : nullptr;
}

} // namespace torchshim
