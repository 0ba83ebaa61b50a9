// Which values of a trace its operators may change in place.
#pragma once

#include "jit/ir/ir.h"

namespace torchshim {

// Whether a node changes one of its inputs.
bool writes_in_place(const jit::Node *node);

// Whether this use, or one of a view that it makes, may change the value.
bool may_write(const jit::Use &use);

bool may_be_written(const jit::Value *value);

// Whether the node is a dropout in evaluation, whose input and result are one tensor, and a write
// to one of them is read through the other. libtorch's optimizer could drop or move that write.
bool hides_write(const jit::Node *node);

} // namespace torchshim
