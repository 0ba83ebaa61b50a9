// Makes a trace's constants mean in a module or an archive what they meant in the traced code.
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/jit/ir/constants.h>

#include "session.h"
#include "tensor.h"
#include "workarounds/current_state.h"

namespace torchshim {
namespace {

constexpr int64_t kMaxCapturedElements = 1 << 16;

// The tracer records the 0.5 of `x * 0.5` as a specially marked tensor. An archive loses the mark,
// and the result then changes its dtype, so the operator's overload for numbers is used instead.
void use_as_number(jit::Value *constant, const at::Scalar &number) {
  jit::WithInsertPoint before(constant->node());
  jit::Value *replacement = constant->owningGraph()->insertConstant(number);
  for (const jit::Use &use : jit::use_list(constant->uses())) {
    if (use.offset > 0 && use.user->kind().is_aten()) {
      use.user->replaceInput(use.offset, replacement);
      if (use.user->maybeSchema() == nullptr) {
        use.user->replaceInput(use.offset, constant);
      }
    }
  }
}

// Beside a tensor that is not of bools, True is the same as 1.
bool meets_only_numbers(const jit::Value *flag) {
  return std::all_of(flag->uses().begin(), flag->uses().end(), [](const jit::Use &use) {
    const auto other = use.user->input(0)->type()->cast<c10::TensorType>();
    return other && other->scalarType().value_or(at::kBool) != at::kBool;
  });
}

// The executor turns a constant second operand without dimensions into a number, and then finds
// no operator for a bool. It leaves the first operand alone.
void keep_flag_from_executor(jit::Value *flag, bool value) {
  for (const auto &[user, offset] : jit::use_list(flag->uses())) {
    const c10::Symbol kind = user->kind();
    const bool commutes = kind == c10::aten::mul ||
                          (kind == c10::aten::add && offset == 1 && user->inputs().size() == 3 &&
                           jit::toIValue(user->input(2)) == 1);
    if (offset == 1 && commutes) {
      user->replaceInput(1, user->input(0));
      user->replaceInput(0, flag);
    } else if (offset == 1 && (kind == c10::aten::add || kind == c10::aten::div)) {
      jit::WithInsertPoint before(user);
      user->replaceInput(1, flag->owningGraph()->insertConstant(int(value)));
    }
  }
}

// The overload that the traced code called, if it passed a bool for a number.
const c10::FunctionSchema *overload_with_bools_as_numbers(const jit::Node *node) {
  const auto fits = [](const jit::Value *input, const c10::Argument &formal) {
    return input->type()->isSubtypeOf(*formal.type()) ||
           (input->type() == c10::BoolType::get() && jit::toIValue(input) &&
            c10::NumberType::get()->isSubtypeOf(*formal.type()));
  };
  for (const auto &candidate : jit::getAllOperatorsFor(node->kind())) {
    const auto &formals = candidate->schema().arguments();
    if (std::equal(node->inputs().begin(), node->inputs().end(), formals.begin(), formals.end(),
                   fits)) {
      return &candidate->schema();
    }
  }
  return nullptr;
}

// The True of `mask.eq(True)` is no number to TorchScript. An operand becomes a tensor, which gives
// the result the same dtype. A factor, or a value to fill with, becomes a 1.
void replace_bools_as_numbers(jit::Node *user) {
  const c10::FunctionSchema *called = user->kind().is_aten() && user->maybeSchema() == nullptr
                                          ? overload_with_bools_as_numbers(user)
                                          : nullptr;
  if (called == nullptr) {
    return;
  }
  jit::Graph &graph = *user->owningGraph();
  jit::WithInsertPoint before(user);
  const std::vector<jit::Value *> given = user->inputs().vec();
  for (const bool as_tensors : {true, false}) {
    for (size_t i = 0; i < given.size(); ++i) {
      const c10::Argument &formal = called->arguments()[i];
      if (!given[i]->type()->isSubtypeOf(*formal.type())) {
        const bool value = *jit::constant_as<bool>(given[i]);
        const bool is_operand =
            as_tensors && formal.name() != "alpha" && !formal.name().ends_with("value");
        user->replaceInput(i, graph.insertConstant(is_operand ? at::scalar_tensor(value, at::kBool)
                                                              : c10::IValue(int(value))));
        if (is_operand) {
          keep_flag_from_executor(user->input(i), value);
        }
      }
    }
    if (user->maybeSchema() != nullptr) {
      break;
    }
  }
  if (user->kind() == c10::aten::full && user->maybeSchema() && user->hasNamedInput("dtype") &&
      user->namedInput("dtype")->mustBeNone()) {
    user->replaceInput(*user->schema().argumentIndexWithName("dtype"),
                       graph.insertConstant(at::kBool));
  }
}

// torch.tensor(...) is recorded as a constant that is converted and then detached.
bool is_literal(const jit::Value *value) {
  for (const c10::Symbol kind : {c10::aten::to, c10::aten::detach}) {
    if (value->uses().size() != 1 || value->uses()[0].user->kind() != kind) {
      return false;
    }
    value = value->uses()[0].user->output();
  }
  return true;
}

bool edits_in_place(jit::Graph &graph, Activation &activation) {
  if (!activation.edits_in_place) {
    activation.edits_in_place =
        std::any_of(graph.nodes().begin(), graph.nodes().end(), [](const jit::Node *node) {
          const c10::FunctionSchema *schema = node->maybeSchema();
          return schema ? schema->is_mutable()
                        : !node->blocks().empty() || node->kind() == c10::prim::CallMethod ||
                              node->kind() == c10::prim::CallFunction;
        });
  }
  return *activation.edits_in_place;
}

void settle_tensor(jit::Node *node, const at::Tensor tensor, Activation &activation) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    const bool is_flag = tensor.scalar_type() == at::kBool;
    if (!is_flag || meets_only_numbers(node->output())) {
      use_as_number(node->output(), is_flag ? tensor.item<int64_t>() : tensor.item());
    }
    return;
  }
  const auto captured = activation.captured.find(tensor.unsafeGetTensorImpl());
  const bool is_captured = captured != activation.captured.end();
  const bool was_edited = is_captured && captured->second.second != tensor._version();
  if (was_edited && is_literal(node->output())) {
    // As in `total = torch.tensor(0.); total += x`, each call must start from a fresh copy.
    node->t_(c10::attr::value, captured->second.first);
    jit::WithInsertPoint after(node->next());
    jit::Value *fresh = node->owningGraph()->insert(c10::aten::clone, {node->output()});
    node->output()->replaceAllUsesAfterNodeWith(fresh->node(), fresh);
  } else if (is_captured && !(was_edited && edits_in_place(*node->owningGraph(), activation))) {
    // Whatever has changed it since, such as NumPy, is no part of the trace.
    node->t_(c10::attr::value, captured->second.first);
  } else if (node->hasUses()) {
    // It shares its memory with the user's tensor, who may go on to change it.
    require_backed(tensor);
    node->t_(c10::attr::value, tensor.clone());
  }
}

} // namespace

void capture_constant(const at::Tensor &constant, Activation &activation) {
  require_backed(constant);
  OwnedState &shared = *activation.state;
  if (shared.memory.aliases_computed_tensor(*shared.state, constant)) {
    jit::tracer::warn("Using tensor.data, or a view that was made while paused,",
                      jit::tracer::WARN_PYTHON_DATAFLOW);
  }
  if (constant.numel() <= kMaxCapturedElements && !constant.is_inference()) {
    Untraced untraced;
    activation.captured[constant.unsafeGetTensorImpl()] = {constant.clone(), constant._version()};
  }
}

void settle_constant(jit::Node *node, Activation &activation) {
  if (const at::Tensor *tensor = tensor_constant(node)) {
    const bool is_flag =
        tensor->dim() == 0 && tensor->scalar_type() == at::kBool && !tensor->is_meta();
    settle_tensor(node, *tensor, activation);
    if (is_flag) {
      keep_flag_from_executor(node->output(), tensor_constant(node)->item<bool>());
    }
  } else if (node->hasAttribute(c10::attr::value) &&
             node->output()->type() == c10::BoolType::get()) {
    for (const jit::Use &use : jit::use_list(node->output()->uses())) {
      replace_bools_as_numbers(use.user);
    }
  }
}

} // namespace torchshim
