// Some of libtorch's operators end the process on arguments that they do not check. libtorch has
// one table of operators for the whole process, so our checks go into that table, and act only
// inside a CheckedOperators. For torch's own JIT, each operator does what it did before.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/ThreadLocalDebugInfo.h>

namespace torchshim {

// While it lives, the checks act on this thread and in the tasks that TorchScript forks from it.
// Anything that runs or compiles TorchScript needs one, because the compiler folds constants.
class CheckedOperators {
public:
  CheckedOperators();

private:
  c10::DebugInfoGuard mark_;
};

// An operation for the table, which gives its arguments to `check` first.
torch::jit::Operation with_check(torch::jit::Operation operation,
                                 std::function<void(torch::jit::Stack &)> check);

// The first CheckedOperators calls these.
void add_division_checks();
void add_recurrent_checks();

} // namespace torchshim
