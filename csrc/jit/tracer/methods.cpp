#include "methods.h"

#include <torch/csrc/jit/passes/shape_analysis.h>

namespace torchshim {
namespace {

// A loop over time steps repeats a few calls. Looking further back would take quadratic time.
constexpr size_t kComparedMethods = 8;

bool is_identifier(const std::string &name) {
  const auto fits = [](unsigned char c) { return c < 128 && (std::isalnum(c) || c == '_'); };
  return !name.empty() && !std::isdigit(name[0]) && std::all_of(name.begin(), name.end(), fits);
}

bool same_attribute(const jit::Node *a, const jit::Node *b, c10::Symbol name) {
  if (!b->hasAttribute(name) || a->kindOf(name) != b->kindOf(name)) {
    return false;
  }
  switch (a->kindOf(name)) {
  case jit::AttributeKind::i:
    return a->i(name) == b->i(name);
  case jit::AttributeKind::f:
    return std::bit_cast<int64_t>(a->f(name)) == std::bit_cast<int64_t>(b->f(name));
  case jit::AttributeKind::s:
    return a->s(name) == b->s(name);
  case jit::AttributeKind::t:
    return a->t(name).is_same(b->t(name));
  default:
    return false;
  }
}

// Both were built in the same way, so equal values have equal numbers.
bool same_node(const jit::Node *a, const jit::Node *b) {
  const auto same_value = [](const jit::Value *x, const jit::Value *y) {
    return x->unique() == y->unique() && *x->type() == *y->type();
  };
  const auto same_values = [&](auto x, auto y) {
    return std::equal(x.begin(), x.end(), y.begin(), y.end(), same_value);
  };
  const std::vector<c10::Symbol> names = a->attributeNames();
  return a->kind() == b->kind() && a->kind() != c10::prim::PythonOp && a->blocks().empty() &&
         same_values(a->inputs(), b->inputs()) && same_values(a->outputs(), b->outputs()) &&
         names.size() == b->numAttributes() &&
         std::all_of(names.begin(), names.end(),
                     [&](c10::Symbol name) { return same_attribute(a, b, name); });
}

bool same_graph(const jit::Graph &a, const jit::Graph &b) {
  return same_node(a.param_node(), b.param_node()) && same_node(a.return_node(), b.return_node()) &&
         std::equal(a.nodes().begin(), a.nodes().end(), b.nodes().begin(), b.nodes().end(),
                    same_node);
}

jit::Function &add_method(Session &session, const c10::ClassTypePtr &type, const std::string &name,
                          const std::shared_ptr<jit::Graph> &graph,
                          std::vector<c10::Argument> arguments) {
  jit::Function *method =
      session.unit->create_function(c10::QualifiedName(*type->name(), name), graph);
  method->setSchema(
      {name, "", std::move(arguments), {c10::Argument("", graph->outputs()[0]->type())}});
  type->addMethod(method);
  return *method;
}

} // namespace

bool is_reserved_name(const std::string &name) {
  static const std::unordered_set<std::string> names{
      "torch",          "ops",           "aten",  "attribute", "CONSTANTS", "annotate",
      "getattr",        "int",           "float", "bool",      "range",     "isinstance",
      "unchecked_cast", "uninitialized", "print", "fork",      "inf",       "nan"};
  return names.contains(name);
}

bool is_usable_name(const std::string &name) {
  return is_identifier(name) && !is_reserved_name(name);
}

const jit::Function &layer_method(Session &session, const ObjectPtr &layer,
                                  const std::shared_ptr<jit::Graph> &graph,
                                  const std::vector<std::string> &parameters, size_t positional) {
  jit::EraseShapeInformation(graph);
  const c10::ClassTypePtr type = layer->type();
  const c10::ArrayRef<jit::Function *> earlier = type->methods();
  for (jit::Function *method :
       earlier.slice(earlier.size() - std::min(earlier.size(), kComparedMethods))) {
    if (same_graph(*jit::toGraphFunction(*method).graph(), *graph)) {
      return *method;
    }
  }
  std::string name = earlier.empty() ? "forward" : c10::str("forward", earlier.size());
  while (type->hasAttribute(name)) {
    name += "_";
  }
  std::vector<c10::Argument> arguments;
  for (const jit::Value *input : graph->inputs()) {
    arguments.emplace_back(parameters[arguments.size()], input->type(), std::nullopt, std::nullopt,
                           /*kwarg_only=*/arguments.size() > positional);
  }
  return add_method(session, type, name, graph, std::move(arguments));
}

void define_root_method(Session &session, const std::string &name,
                        const std::shared_ptr<jit::Graph> &graph) {
  jit::EraseShapeInformation(graph);
  // Only a trailing run of arguments can have defaults.
  size_t required = graph->inputs().size();
  while (session.fixed_inputs.contains(graph->inputs()[required - 1]->debugNameBase())) {
    --required;
  }
  std::vector<c10::Argument> arguments;
  for (const jit::Value *input : graph->inputs()) {
    const std::string parameter = input->hasDebugName() && is_identifier(input->debugNameBase())
                                      ? input->debugNameBase()
                                      : c10::str("argument_", arguments.size());
    std::optional<c10::IValue> fallback;
    if (arguments.size() >= required) {
      fallback = session.fixed_inputs.at(parameter);
    }
    arguments.emplace_back(parameter, input->type(), std::nullopt, std::move(fallback));
  }
  add_method(session, session.root->type(), name, graph, std::move(arguments));
}

} // namespace torchshim
