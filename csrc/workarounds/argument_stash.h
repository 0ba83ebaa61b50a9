// Torch's argument parser stashes the Value of each traced size under the argument's name, for the
// operator to pick up. If parsing then fails, the entry stays, outlives its graph and crashes the
// thread's next trace. The stash is not exported, so it is emptied by asking for every name.
#pragma once

#include "jit/tracer/state.h"

namespace torchshim {

// Empties this thread's stash, which points into the state's graph.
void drain_argument_stash(const OwnedState &shared);

// Empties it if it may point at an output of `node`, which is about to get another type.
void release_from_argument_stash(const jit::Node *node);

} // namespace torchshim
