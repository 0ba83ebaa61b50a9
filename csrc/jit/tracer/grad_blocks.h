// Keeps the traced code's `no_grad` blocks, as TorchScript's `with` statements. The interpreter
// exits these when an operator fails, so the caller always gets its own grad mode back.
#pragma once

#include "session.h"

namespace torchshim {

// Replaces the grad marks of a flat trace by blocks, each of which lies within one call.
void insert_grad_blocks(Session &session, jit::Graph &flat);

// libtorch's optimizer computes equal expressions once, whatever their grad modes. After
// `with no_grad(): target = net(x)`, a second `net(x)` would then have no gradient. So the second
// gets its input through an operator that returns it as it is, which makes the two differ.
void separate_grad_modes(jit::Graph &flat);

// Whether the value is, or holds, a tensor of a dtype that can have a gradient.
bool may_have_gradient(const jit::Value *value);

} // namespace torchshim
