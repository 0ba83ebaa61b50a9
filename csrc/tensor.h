// Checks on a tensor's memory.
#pragma once

#include <ATen/core/TensorBase.h>

namespace torchshim {

// Whether the tensor's elements lie in its storage as its strides say.
bool has_plain_memory(const at::TensorBase &tensor);

// Refuses a tensor whose storage was shrunk under it, which operators would read out of bounds.
void require_backed(const at::TensorBase &tensor);

} // namespace torchshim
