#include "integer_division.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "jit/ir/ir.h"

namespace torchshim {
namespace {

void check_divisor(const jit::Stack &stack) {
  const c10::IValue &dividend = stack.at(stack.size() - 2), &divisor = stack.back();
  if (dividend.isInt() && divisor.isInt()) {
    TORCH_CHECK(divisor.toInt() != 0, "ZeroDivisionError: integer division or modulo by zero");
    TORCH_CHECK(divisor.toInt() != -1 || dividend.toInt() != INT64_MIN,
                "OverflowError: the quotient does not fit in 64 bits");
  }
}

bool divides_integers(const jit::Operator &op) {
  const auto &arguments = op.schema().arguments();
  return !op.isC10Op() && op.hasOperation() && arguments.size() == 2 &&
         std::all_of(arguments.begin(), arguments.end(), [](const c10::Argument &argument) {
           return c10::IntType::get()->isSubtypeOf(*argument.type());
         });
}

} // namespace

void guard_integer_division() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const char *name : {"remainder", "floordiv", "__round_to_zero_floordiv", "divmod"}) {
      for (const auto &op : jit::getAllOperatorsFor(c10::Symbol::aten(name))) {
        if (divides_integers(*op)) {
          jit::Operation checked = [divide = op->getOperation()](jit::Stack &stack) mutable {
            check_divisor(stack);
            divide(stack);
          };
          *op = jit::Operator(c10::str(op->schema()), std::move(checked), op->aliasAnalysisKind());
        }
      }
    }
  });
}

} // namespace torchshim
