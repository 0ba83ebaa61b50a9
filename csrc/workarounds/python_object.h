// The tracer records torch.tensor([0.0]), which each call makes anew, just as it records a tensor
// that outlives the call. Only the first has no Python object yet, which a private slot of the
// TensorImpl shows.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchshim {

inline bool has_python_object(const at::Tensor &tensor) {
  const auto read = [](const auto &slot) -> const void * {
    if constexpr (requires { slot.load_pyobj(); }) {
      return slot.load_pyobj();
    } else {
      return slot._unchecked_untagged_pyobj(); // its name in older versions of torch
    }
  };
  return read(*tensor.unsafeGetTensorImpl()->pyobj_slot()) != nullptr;
}

} // namespace torchshim
