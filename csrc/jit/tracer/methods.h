// The methods that a trace gives to the modules of its session.
#pragma once

#include "session.h"

namespace torchshim {

// Whether an archive's code can have a variable of this name.
bool is_usable_name(const std::string &name);

// Defines the methods of the submodules that `flat` calls, and returns the graph that is left.
std::shared_ptr<jit::Graph> outline_calls(Session &session, jit::Graph &flat);

// Returns a method of `layer` that runs `graph`: an existing equal one, or else a new forward,
// forward1 and so on. Its parameters start with `self`; the first `positional` after that may be
// given by position.
const jit::Function &layer_method(Session &session, const ObjectPtr &layer,
                                  const std::shared_ptr<jit::Graph> &graph,
                                  const std::vector<std::string> &parameters, size_t positional);

// Gives the root module a method that runs `graph`, with defaults for the fixed inputs.
void define_root_method(Session &session, const std::string &name,
                        const std::shared_ptr<jit::Graph> &graph);

} // namespace torchshim
