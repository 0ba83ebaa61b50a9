#include "integer_division.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "jit/ir/ir.h"

namespace torchshim {
namespace {

// Debug info is the one kind of thread-local state that follows a fork and that others can add to.
// In older versions of torch its kinds are a closed list, of which only those for tests are unused.
c10::DebugInfoKind division_mark_kind() { return c10::DebugInfoKind::TEST_INFO; }

struct DivisionMark : c10::DebugInfoBase {};

bool is_division_checked() {
  return dynamic_cast<DivisionMark *>(c10::ThreadLocalDebugInfo::get(division_mark_kind()));
}

void check_divisor(jit::Stack &stack) {
  const c10::IValue &dividend = stack.at(stack.size() - 2), &divisor = stack.back();
  if (dividend.isInt() && divisor.isInt()) {
    TORCH_CHECK(divisor.toInt() != 0, "ZeroDivisionError: integer division or modulo by zero");
    TORCH_CHECK(divisor.toInt() != -1 || dividend.toInt() != INT64_MIN,
                "OverflowError: the quotient does not fit in 64 bits");
  }
}

// Euclid's algorithm would divide the smallest integer by -1. With 1 the result is the same.
void avoid_minus_one(jit::Stack &stack) {
  c10::IValue &a = stack.at(stack.size() - 2), &b = stack.back();
  if (a.isInt() && b.isInt() && std::min(a.toInt(), b.toInt()) == INT64_MIN &&
      std::max(a.toInt(), b.toInt()) == -1) {
    a = b = 1;
  }
}

bool divides_integers(const jit::Operator &op) {
  const auto &arguments = op.schema().arguments();
  return !op.isC10Op() && op.hasOperation() && arguments.size() == 2 &&
         std::all_of(arguments.begin(), arguments.end(), [](const c10::Argument &argument) {
           return c10::IntType::get()->isSubtypeOf(*argument.type());
         });
}

void add_check(const char *name, void (*check)(jit::Stack &)) {
  for (const auto &op : jit::getAllOperatorsFor(c10::Symbol::aten(name))) {
    if (divides_integers(*op)) {
      jit::Operation checked = [check, divide = op->getOperation()](jit::Stack &stack) mutable {
        if (is_division_checked()) {
          check(stack);
        }
        divide(stack);
      };
      *op = jit::Operator(c10::str(op->schema()), std::move(checked), op->aliasAnalysisKind());
    }
  }
}

void add_division_checks() {
  for (const char *name : {"remainder", "floordiv", "__round_to_zero_floordiv", "divmod"}) {
    add_check(name, check_divisor);
  }
  add_check("gcd", avoid_minus_one);
}

const std::shared_ptr<DivisionMark> &division_mark() {
  // Never freed: another thread may be in a call when the process exits.
  static const auto *mark = (add_division_checks(), new auto(std::make_shared<DivisionMark>()));
  return *mark;
}

} // namespace

CheckedDivision::CheckedDivision() : mark_(division_mark_kind(), division_mark()) {}

} // namespace torchshim
