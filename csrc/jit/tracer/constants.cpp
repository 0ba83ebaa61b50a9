// Rewrites a trace's constants so that they behave in a module or an archive as in the traced code.
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/ir/constants.h>

#include "session.h"
#include "tensor.h"
#include "workarounds/current_state.h"
#include "workarounds/python_object.h"
#include "writes.h"

namespace torchshim {
namespace {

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

// If the other operand is a non-bool tensor, True is the same as 1.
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

// TorchScript does not accept the True of `mask.eq(True)` as a number. An operand becomes a tensor,
// which gives the result the same dtype. A factor, or a value to fill with, becomes a 1.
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

const void *memory_of(const at::Tensor &tensor) {
  return has_plain_memory(tensor) ? static_cast<void *>(tensor.storage().unsafeGetStorageImpl())
                                  : tensor.unsafeGetTensorImpl();
}

// Copies the tensors that are state. Those that share memory go on sharing it.
class StateCopies {
public:
  void add_memory_of(const at::Tensor &tensor) { copies_.try_emplace(memory_of(tensor)); }

  // For a parameter or buffer. The trace shares it with the model, so it must share its views too.
  void share_memory_of(const at::Tensor &tensor) { shared_.insert(memory_of(tensor)); }

  bool holds(const at::Tensor &tensor) const { return copies_.contains(memory_of(tensor)); }

  at::Tensor copy(const at::Tensor &tensor) {
    require_backed(tensor);
    if (shared_.contains(memory_of(tensor))) {
      return tensor;
    }
    c10::InferenceMode ordinary(false);
    at::Tensor &whole = copies_.at(memory_of(tensor));
    if (!has_plain_memory(tensor)) {
      return whole.defined() ? whole : whole = ordinary_copy(tensor);
    }
    if (!whole.defined()) {
      whole =
          ordinary_copy(at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()));
    }
    return at::empty({0}, tensor.options())
        .set_(whole.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

private:
  std::unordered_map<const void *, at::Tensor> copies_;
  std::unordered_set<const void *> shared_;
};

const CapturedTensor *capture_of(const at::Tensor &tensor, const Activation &activation) {
  const auto found = activation.captured.find(tensor.unsafeGetTensorImpl());
  return found == activation.captured.end() ? nullptr : &found->second;
}

// torch.tensor(...) and its like are recorded as a new constant that is then converted or lifted.
bool is_literal(const jit::Node *node, const Activation &activation) {
  const CapturedTensor *captured = capture_of(*tensor_constant(node), activation);
  const jit::use_list &uses = node->output()->uses();
  return captured && captured->is_new && uses.size() == 1 &&
         (uses[0].user->kind() == c10::aten::to || uses[0].user->kind() == c10::aten::lift_fresh);
}

void settle_tensor(jit::Node *node, const at::Tensor tensor, const Activation &activation) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    const bool is_flag = tensor.scalar_type() == at::kBool;
    if (!is_flag || meets_only_numbers(node->output())) {
      use_as_number(node->output(), is_flag ? tensor.item<int64_t>() : tensor.item());
    }
  } else if (node->hasUses()) {
    // Whatever has changed it since its first use, such as NumPy, is no part of the trace.
    const CapturedTensor *captured = capture_of(tensor, activation);
    node->t_(c10::attr::value, captured ? captured->values : ordinary_copy(tensor));
  }
  if (may_be_written(node->output())) {
    // As in `total = torch.tensor(0.); total += x`, each call must start from a fresh copy.
    jit::WithInsertPoint after(node->next());
    jit::Value *fresh = node->owningGraph()->insert(c10::aten::clone, {node->output()});
    node->output()->replaceAllUsesAfterNodeWith(fresh->node(), fresh);
  } else if (tensor.dim() == 0 && tensor.scalar_type() == at::kBool && !tensor.is_meta()) {
    keep_flag_from_executor(node->output(), tensor_constant(node)->item<bool>());
  }
}

} // namespace

at::Tensor ordinary_copy(const at::Tensor &tensor) {
  require_backed(tensor);
  Untraced untraced;
  c10::InferenceMode ordinary(false);
  return tensor.clone();
}

void capture_constant(const at::Tensor &constant, Activation &activation) {
  require_backed(constant);
  OwnedState &shared = *activation.state;
  if (shared.memory.aliases_computed_tensor(*shared.state, constant)) {
    jit::tracer::warn(
        "Using tensor.data outside a session, or a view that the trace did not record,",
        jit::tracer::WARN_PYTHON_DATAFLOW);
  }
  if (shared.in_session) {
    activation.captured[constant.unsafeGetTensorImpl()] = {ordinary_copy(constant),
                                                           !has_python_object(constant)};
  }
}

std::vector<at::Tensor> settle_constants(jit::Graph &graph, const Session &session) {
  const Activation &activation = *session.activation;
  std::vector<jit::Node *> constants;
  StateCopies copies;
  for (jit::Node *node : graph.nodes()) {
    if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value)) {
      constants.push_back(node);
      const at::Tensor *tensor = tensor_constant(node);
      if (tensor && !tensor->unsafeGetTensorImpl()->is_wrapped_number() &&
          may_be_written(node->output()) && !is_literal(node, activation)) {
        copies.add_memory_of(*tensor);
      }
    } else if (node->kind() == c10::prim::GetAttr) {
      const c10::IValue slot = slot_read_by(session, node->output());
      if (slot.isTensor() && slot.toTensor().defined()) {
        copies.share_memory_of(slot.toTensor());
        if (may_be_written(node->output())) {
          copies.add_memory_of(slot.toTensor());
        }
      }
    }
  }
  std::vector<at::Tensor> state;
  for (jit::Node *node : constants) {
    const at::Tensor *tensor = tensor_constant(node);
    if (tensor && copies.holds(*tensor)) {
      node->t_(c10::attr::value, state.emplace_back(copies.copy(*tensor)));
    } else if (tensor) {
      settle_tensor(node, *tensor, activation);
    } else if (node->output()->type() == c10::BoolType::get()) {
      for (const jit::Use &use : jit::use_list(node->output()->uses())) {
        replace_bools_as_numbers(use.user);
      }
    }
  }
  return state;
}

} // namespace torchshim
