// Finds the expressions that a trace computes both with and without gradients, by value numbering.
// Values that libtorch's optimizer may find equal get the same number, also in doubtful cases.
#include <torch/csrc/jit/ir/constants.h>

#include <map>

#include "grad_blocks.h"
#include "writes.h"

namespace torchshim {
namespace {

bool is_tensor_value(const jit::Value *value) {
  return value->type()->kind() == c10::TypeKind::TensorType;
}

bool holds_tensors(const jit::Value *value) {
  return is_tensor_value(value) || may_have_gradient(value);
}

// The places where a node reads tensors, also through a list that was made for it.
std::vector<jit::Use> tensor_operands(jit::Node *node) {
  std::vector<jit::Use> operands;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    jit::Value *input = node->input(i);
    if (input->node()->kind() == c10::prim::ListConstruct) {
      std::ranges::copy(tensor_operands(input->node()), std::back_inserter(operands));
    } else if (holds_tensors(input)) {
      operands.emplace_back(node, i);
    }
  }
  return operands;
}

jit::Value *value_at(const jit::Use &use) { return use.user->input(use.offset); }

std::optional<double> constant_number(const jit::Value *value) {
  const c10::IValue constant = jit::toIValue(value).value_or(c10::IValue());
  return constant.isScalar() && !constant.isComplexDouble()
             ? std::optional(constant.toScalar().toDouble())
             : std::nullopt;
}

// Whether the optimizer may replace the node by an earlier value, as in x * 1 or x.t().t().
bool may_be_removed(const jit::Node *node) {
  switch (node->kind()) {
  case c10::aten::t:
  case c10::aten::expand:
  case c10::aten::type_as:
  case c10::aten::dropout:
    return true;
  case c10::aten::mul:
  case c10::aten::div:
    return constant_number(node->input(1)) == 1;
  case c10::aten::add:
  case c10::aten::sub:
    return constant_number(node->input(1)) == 0;
  default:
    return false;
  }
}

// Whether the node computes tensors, and the optimizer may take them from an equal node instead.
bool is_mergeable(const jit::Node *node) {
  const c10::Symbol kind = node->kind();
  return kind != c10::prim::Constant && kind != c10::prim::GetAttr &&
         kind != c10::prim::ListConstruct && !writes_in_place(node) &&
         !node->isNondeterministic() && std::ranges::any_of(node->outputs(), holds_tensors);
}

class ValueNumbers {
public:
  explicit ValueNumbers(jit::Graph &flat) : flat_(flat) {
    std::vector<jit::Node *> open;
    for (jit::Node *node : flat.nodes()) {
      if (is_call_mark(node) && ends_call(node)) {
        call_ends_[open.back()] = node;
        open.pop_back();
      } else if (is_call_mark(node)) {
        open.push_back(node);
      }
    }
  }

  void separate() {
    for (jit::Node *node : flat_.nodes()) {
      if (is_grad_mark(node)) {
        enabled_ = grad_block_of(node).enabled;
      } else if (is_call_mark(node)) {
        ends_call(node) ? calls_.pop_back() : calls_.push_back(node);
      } else if (is_mergeable(node)) {
        while (has_twin(node) && insert_barrier(node)) {
        }
        assign_numbers(node);
      }
    }
  }

private:
  using Key = std::vector<size_t>;

  struct Expression {
    size_t first_number;
    bool occurs[2] = {false, false}; // by grad mode
  };

  size_t number_of(const jit::Value *value) {
    if (value->node()->kind() == c10::prim::Constant) {
      return 0; // equal constants are merged too
    }
    return numbers_.try_emplace(value, next_number_++).first->second;
  }

  Key key_of(jit::Node *node) {
    Key key{node->kind(), node->outputs().size()};
    for (const jit::Use &operand : tensor_operands(node)) {
      key.push_back(number_of(value_at(operand)));
    }
    for (const jit::Value *input : node->inputs()) {
      if (const auto number = constant_number(input)) {
        key.push_back(std::hash<double>()(*number));
      }
    }
    return key;
  }

  bool has_twin(jit::Node *node) {
    const auto found = expressions_.find(key_of(node));
    return found != expressions_.end() && found->second.occurs[!enabled_] &&
           node->kind() != c10::aten::detach &&
           std::ranges::any_of(node->outputs(), may_have_gradient);
  }

  void assign_numbers(jit::Node *node) {
    Key key = key_of(node);
    Expression &expression =
        expressions_.try_emplace(std::move(key), Expression{next_number_}).first->second;
    next_number_ += node->outputs().size();
    expression.occurs[enabled_] = true;
    for (size_t i = 0; i < node->outputs().size(); ++i) {
      const size_t number =
          may_be_removed(node) ? number_of(node->input(0)) : expression.first_number + i;
      numbers_[node->output(i)] = number;
    }
    for (const jit::Use &operand : tensor_operands(node)) {
      last_reader_[value_at(operand)] = node;
    }
  }

  jit::Value *barrier_before(jit::Node *place, jit::Value *value) {
    jit::Node *barrier = flat_.create(c10::aten::resolve_neg, {value})->insertBefore(place);
    assign_numbers(barrier);
    return barrier->output()->setType(value->type());
  }

  // With the barrier on a call's argument, the layer needs only one method for both grad modes.
  bool insert_barrier_at_call(jit::Node *start, jit::Value *value) {
    const auto reader = last_reader_.find(value);
    if (std::ranges::count(start->inputs(), value) == 0 ||
        (reader != last_reader_.end() && reader->second->isAfter(start))) {
      return false;
    }
    jit::Value *separate = barrier_before(start, value);
    for (jit::Node *node = start; node != call_ends_[start]->next(); node = node->next()) {
      node->replaceInputWith(value, separate);
    }
    return true;
  }

  bool insert_barrier(jit::Node *node) {
    std::vector<jit::Use> operands = tensor_operands(node);
    std::erase_if(operands, [](const jit::Use &use) { return !is_tensor_value(value_at(use)); });
    for (jit::Node *start : calls_) {
      for (const jit::Use &operand : operands) {
        // A list that an earlier operator made lies outside the call.
        if (operand.user->isAfter(start) && insert_barrier_at_call(start, value_at(operand))) {
          return true;
        }
      }
    }
    if (!operands.empty()) {
      const jit::Use first = operands.front();
      first.user->replaceInput(first.offset, barrier_before(first.user, value_at(first)));
    }
    return !operands.empty();
  }

  jit::Graph &flat_;
  bool enabled_ = true;
  std::vector<jit::Node *> calls_; // the marks of those in progress, outermost first
  std::unordered_map<const jit::Node *, jit::Node *> call_ends_;
  std::unordered_map<const jit::Value *, size_t> numbers_;
  std::unordered_map<const jit::Value *, const jit::Node *> last_reader_;
  std::map<Key, Expression> expressions_;
  size_t next_number_ = 1;
};

} // namespace

void separate_grad_modes(jit::Graph &flat) { ValueNumbers(flat).separate(); }

} // namespace torchshim
