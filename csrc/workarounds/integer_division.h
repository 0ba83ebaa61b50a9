// libtorch divides TorchScript integers unchecked, so `a % 0` in a model ends the process.
#pragma once

namespace torchshim {

// Makes libtorch's integer division raise instead of trap, in code that is compiled from now on.
void guard_integer_division();

} // namespace torchshim
