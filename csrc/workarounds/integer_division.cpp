// libtorch divides TorchScript integers unchecked, so `a % 0` in a model ends the process.
#include <torch/csrc/jit/runtime/operator.h>

#include "checked_operators.h"
#include "jit/ir/ir.h"

namespace torchshim {
namespace {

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
      jit::Operation checked = with_check(op->getOperation(), check);
      *op = jit::Operator(c10::str(op->schema()), std::move(checked), op->aliasAnalysisKind());
    }
  }
}

} // namespace

void add_division_checks() {
  for (const char *name : {"remainder", "floordiv", "__round_to_zero_floordiv", "divmod"}) {
    add_check(name, check_divisor);
  }
  add_check("gcd", avoid_minus_one);
}

} // namespace torchshim
