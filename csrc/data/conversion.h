// Converting numbers as they are gathered.
#pragma once

#include <c10/core/ScalarType.h>

namespace torchshim {

using Conversion = void (*)(const char *from, char *to, size_t count);

// Only conversions on which C, NumPy and torch agree for every value. Raises for any other.
Conversion conversion(c10::ScalarType from, c10::ScalarType to);

} // namespace torchshim
