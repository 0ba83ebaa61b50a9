// libtorch divides TorchScript integers unchecked, so `a % 0` in a model ends the process. It has
// one table of operators for the whole process, so the checks go into that table, and act only
// inside a CheckedDivision. For torch's own JIT, each operator does what it did before.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

namespace torchshim {

// While it lives, integer division raises instead of trapping, on this thread and in its forks.
// Anything that runs or compiles TorchScript needs one, because the compiler folds constants.
class CheckedDivision {
public:
  CheckedDivision();

private:
  c10::DebugInfoGuard mark_;
};

} // namespace torchshim
