// In evaluation, dropout returns the tensor that it was given. The tracer knows a tensor by its
// identity, so it would record `x + f(drop(x))` as `d + f(d)`, which trains differently. Instead,
// a kernel that runs before the tracer's gives dropout a view of its input. It needs a dispatch key
// that a thread can switch on for itself, and only those for torch's own tests are free.
#pragma once

#include "jit/ir/ir.h"

namespace torchshim {

// Sets whether a dropout in evaluation mode gets a separate value in this thread's trace.
void set_dropout_distinct(bool on);

} // namespace torchshim
