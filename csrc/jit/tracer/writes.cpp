#include "writes.h"

#include <c10/util/FunctionRef.h>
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

bool is_dropout(const jit::Node *node) {
  return std::string_view(node->kind().toUnqualString()).ends_with("dropout");
}

const c10::Argument *formal_of(const jit::Use &use) {
  const c10::FunctionSchema *schema = use.user->maybeSchema();
  return schema && use.offset < schema->arguments().size() ? &schema->arguments()[use.offset]
                                                           : nullptr;
}

// Assigning to an attribute counts as a write, because a later call may write to that tensor.
bool is_write(const jit::Use &use) {
  const c10::Argument *formal = formal_of(use);
  if (formal == nullptr) {
    return use.user->kind() == c10::prim::CallMethod || use.user->kind() == c10::prim::SetAttr;
  }
  return (formal->alias_info() && formal->alias_info()->isWrite()) ||
         (formal->name().starts_with("running_") &&
          updates_statistics(use.user, use.user->schema()));
}

// Dropout and type_as may return the tensor that they were given, which their schemas do not say.
bool makes_view(const jit::Use &use) {
  const c10::Argument *formal = formal_of(use);
  return formal == nullptr || formal->alias_info() ||
         (use.offset == 0 && (use.user->kind() == c10::aten::type_as || is_dropout(use.user)));
}

// Whether `test` holds for one of the uses, or for a use of a view that they make.
bool any_use(jit::use_list pending, c10::function_ref<bool(const jit::Use &)> test) {
  std::unordered_set<const jit::Node *> followed;
  while (!pending.empty()) {
    const jit::Use use = pending.back();
    pending.pop_back();
    if (test(use)) {
      return true;
    }
    if (makes_view(use) && followed.insert(use.user).second) {
      for (const jit::Value *view : use.user->outputs()) {
        pending.insert(pending.end(), view->uses().begin(), view->uses().end());
      }
    }
  }
  return false;
}

// Whether one of the `readers` comes after one of the `writers` has changed its tensor.
bool sees_write(const jit::use_list &readers, const jit::use_list &writers) {
  return any_use(writers, [&](const jit::Use &write) {
    return is_write(write) &&
           any_use(readers, [&](const jit::Use &read) { return read.user->isAfter(write.user); });
  });
}

} // namespace

bool writes_in_place(const jit::Node *node) {
  const c10::FunctionSchema *schema = node->maybeSchema();
  return schema && (schema->is_mutable() || updates_statistics(node, *schema));
}

bool may_write(const jit::Use &use) { return any_use({use}, is_write); }

bool may_be_written(const jit::Value *value) { return any_use(value->uses(), is_write); }

bool hides_write(const jit::Node *node) {
  if (!is_dropout(node) || node->inputs().size() != 3 || node->outputs().size() != 1 ||
      jit::constant_as<bool>(node->input(2)) != false) {
    return false;
  }
  jit::use_list of_input = node->input(0)->uses();
  std::erase_if(of_input, [&](const jit::Use &use) { return !use.user->isAfter(node); });
  const jit::use_list &of_result = node->output()->uses();
  return !of_input.empty() && (sees_write(of_input, of_result) || sees_write(of_result, of_input));
}

} // namespace torchshim
