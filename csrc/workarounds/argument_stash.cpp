#include "argument_stash.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "current_state.h"

namespace torchshim {
namespace {

struct StashNames {
  std::set<std::string> numbers, lists;
};

StashNames collect_stash_names() {
  StashNames names;
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op) {
      continue;
    }
    for (const c10::Argument &argument : op->schema().arguments()) {
      c10::TypePtr type = argument.type();
      if (const auto optional = type->cast<c10::OptionalType>()) {
        type = optional->getElementType();
      }
      if (type->isSubtypeOf(*c10::NumberType::get())) {
        names.numbers.insert(argument.name());
      } else if (*type == *c10::ListType::ofInts()) {
        names.lists.insert(argument.name());
      }
    }
  }
  return names;
}

bool is_conversion(const jit::Node *node) {
  const c10::Symbol kind = node->kind();
  return kind == c10::aten::Int || kind == c10::aten::Float || kind == c10::aten::ScalarImplicit;
}

// Every stashed argument leaves a conversion in the graph. A conversion without uses is a sign that
// its operator never ran. If Python could edit the graph, uses prove nothing.
bool may_have_stashed(jit::Graph &graph, bool exposed) {
  bool found = false;
  for_each_node(graph.block(), [&](jit::Node *node) {
    found = found || ((exposed || !node->hasUses()) && is_conversion(node));
  });
  return found;
}

} // namespace

void drain_argument_stash(const OwnedState &shared) {
  CurrentState current(shared.state);
  jit::Graph &graph = *shared.state->graph;
  if (!may_have_stashed(graph, shared.exposed)) {
    return;
  }
  static const StashNames names = collect_stash_names();
  // libtorch fills the gaps of a stashed list from the array, up to the stashed length.
  static const std::vector<int64_t> gaps(1 << 16);

  jit::Node *scratch = graph.create(c10::prim::If, 0);
  {
    jit::WithInsertPoint inside(scratch->addBlock());
    for (const std::string &name : names.numbers) {
      jit::tracer::addInputs(scratch, name.c_str(), int64_t{0});
    }
    for (const std::string &name : names.lists) {
      jit::tracer::addInputs(scratch, name.c_str(), at::IntArrayRef(gaps.data(), size_t{0}));
    }
  }
  scratch->removeAllInputs();
  scratch->destroy();
}

void release_from_argument_stash(const jit::Node *node) {
  const Activation *activation = current_activation();
  if (activation && is_conversion(node) &&
      activation->state->state->graph.get() == node->owningGraph()) {
    drain_argument_stash(*activation->state);
  }
}

} // namespace torchshim
