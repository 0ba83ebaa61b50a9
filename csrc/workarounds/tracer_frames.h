// A TracingState keeps the Value of each tensor in private frames. They hold raw pointers, which
// dangle once a node is destroyed, and libtorch has no way to list, count or clear them.
#pragma once

#include "jit/ir/ir.h"

namespace torchshim {

size_t frame_count(TracingState &state);

// Whether TracingState::getOutput, which reads only the innermost frame, will find the tensor.
bool in_innermost_frame(TracingState &state, const c10::IValue &tensor);

void forget_values(TracingState &state, const std::unordered_set<const jit::Value *> &values);
void forget_all_values(TracingState &state);

// Whether a tensor that the state does not know is over the memory of one that the graph computes.
bool aliases_computed_tensor(TracingState &state, const at::Tensor &tensor);

} // namespace torchshim
