// The tracer has two hooks for the whole process: one gives each node its source, and one issues
// warnings. Neither has a getter, so torch's cannot be restored and ours stay in place. For a trace
// that is not ours they do what torch's own do.
#pragma once

#include "core.h"

namespace torchshim {

// Call before each trace: importing torch replaces both hooks, and may come at any time.
void install_tracer_hooks(HostObject on_warning);

} // namespace torchshim
