// Resizing a tensor frees the memory that NumPy, a DLPack consumer or a loader may be reading.
// Tensor.numpy() prevents that with a flag of the StorageImpl, which no public function sets.
#pragma once

#include <ATen/core/TensorBase.h>

namespace torchshim {

inline void forbid_resizing(const at::TensorBase &tensor) {
  tensor.storage().unsafeGetStorageImpl()->set_resizable(false);
}

} // namespace torchshim
