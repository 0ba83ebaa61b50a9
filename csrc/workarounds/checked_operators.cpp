#include "checked_operators.h"

namespace torchshim {
namespace {

// Debug info is the only extensible thread-local state that TorchScript's fork passes on. In older
// versions of torch its kinds are a closed list, of which only those for tests are unused.
c10::DebugInfoKind check_mark_kind() { return c10::DebugInfoKind::TEST_INFO; }

struct CheckMark : c10::DebugInfoBase {};

const std::shared_ptr<CheckMark> &check_mark() {
  // Never freed: another thread may be in a call when the process exits.
  static const auto *mark = [] {
    add_division_checks();
    add_recurrent_checks();
    return new auto(std::make_shared<CheckMark>());
  }();
  return *mark;
}

} // namespace

CheckedOperators::CheckedOperators() : mark_(check_mark_kind(), check_mark()) {}

torch::jit::Operation with_check(torch::jit::Operation operation,
                                 std::function<void(torch::jit::Stack &)> check) {
  return [operation = std::move(operation),
          check = std::move(check)](torch::jit::Stack &stack) mutable {
    if (dynamic_cast<CheckMark *>(c10::ThreadLocalDebugInfo::get(check_mark_kind()))) {
      check(stack);
    }
    operation(stack);
  };
}

} // namespace torchshim
