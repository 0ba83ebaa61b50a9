// libtorch compiles and prints a graph by recursing along each chain of operators, so a long trace,
// such as an unrolled recurrent network, overflows an ordinary stack.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/jit/ir/ir.h>

namespace torchshim {

// Counts the nodes of a block, and of the functions that it calls.
size_t expanded_size(torch::jit::Block *block);

// Runs `body` on this thread, with room for a chain of that many nodes.
void with_stack_for(size_t nodes, c10::function_ref<void()> body);

} // namespace torchshim
