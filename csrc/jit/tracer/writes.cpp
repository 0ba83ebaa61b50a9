#include "writes.h"

#include <torch/csrc/jit/ir/constants.h>

namespace torchshim {
namespace {

// The schemas of batch norm and instance norm do not declare that they write their statistics.
bool updates_statistics(const jit::Node *node, const c10::FunctionSchema &schema) {
  const auto mean = schema.argumentIndexWithName("running_mean");
  if (!mean || node->input(*mean)->mustBeNone()) {
    return false;
  }
  return std::ranges::any_of(std::array{"training", "use_input_stats"}, [&](const char *name) {
    const auto flag = schema.argumentIndexWithName(name);
    return flag && jit::constant_as<bool>(node->input(*flag)).value_or(true);
  });
}

// These may return the tensor that they were given, which their schemas do not declare.
bool may_return_input(const jit::Node *node) {
  return node->kind() == c10::aten::type_as ||
         std::string_view(node->kind().toUnqualString()).ends_with("dropout");
}

} // namespace

bool writes_in_place(const jit::Node *node) {
  const c10::FunctionSchema *schema = node->maybeSchema();
  return schema && (schema->is_mutable() || updates_statistics(node, *schema));
}

bool may_write(const jit::Use &first) {
  std::vector<jit::Use> pending{first};
  std::unordered_set<const jit::Node *> followed;
  while (!pending.empty()) {
    const auto [user, offset] = pending.back();
    pending.pop_back();
    const c10::FunctionSchema *schema = user->maybeSchema();
    bool makes_view = true;
    if (schema && offset < schema->arguments().size()) {
      const c10::Argument &formal = schema->arguments()[offset];
      if ((formal.alias_info() && formal.alias_info()->isWrite()) ||
          (formal.name().starts_with("running_") && updates_statistics(user, *schema))) {
        return true;
      }
      makes_view = formal.alias_info() || (offset == 0 && may_return_input(user));
    } else if (user->kind() == c10::prim::CallMethod) {
      return true;
    }
    if (makes_view && followed.insert(user).second) {
      for (const jit::Value *view : user->outputs()) {
        pending.insert(pending.end(), view->uses().begin(), view->uses().end());
      }
    }
  }
  return false;
}

bool may_be_written(const jit::Value *value) {
  return std::ranges::any_of(value->uses(), may_write);
}

} // namespace torchshim
