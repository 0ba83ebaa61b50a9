// Deep copies of TorchScript values.
#include <ATen/core/function.h>
#include <ATen/ops/empty.h>

#include "ivalue.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"

namespace torchshim {
namespace {

using Copies = c10::IValue::HashIdentityIValueMap;

// Null for a tensor that is more than a strided window on one storage.
const c10::StorageImpl *plain_storage(const at::Tensor &tensor) {
  const bool is_plain = tensor.defined() && tensor.has_storage() && !tensor.is_quantized() &&
                        !tensor.is_nested() && tensor.layout() == at::kStrided &&
                        !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  return is_plain ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

bool has_scripted_state(const c10::IValue &value) {
  if (!value.isObject()) {
    return false;
  }
  const c10::ClassTypePtr type = value.toObjectRef().type();
  return type->hasMethod("__getstate__") && type->hasMethod("__setstate__") &&
         type->getMethod("__getstate__").isGraphFunction();
}

// libtorch's deepcopy gives each tensor a storage of its own, clones a parameter into its autograd
// graph, hands the result of __getstate__ to the copy as it is, and fails on a complex number. This
// copies those four itself, and leaves the containers and objects around them to libtorch.
class Copier {
public:
  explicit Copier(const c10::IValue &root) {
    std::unordered_map<const c10::StorageImpl *, const c10::TensorImpl *> first_holders;
    root.visit([&](const c10::IValue &value) {
      if (const auto *storage = value.isTensor() ? plain_storage(value.toTensor()) : nullptr) {
        const c10::TensorImpl *holder = value.unsafeToTensorImpl();
        if (first_holders.try_emplace(storage, holder).first->second != holder) {
          shared_storages_.try_emplace(storage);
        }
      }
      return false;
    });
  }

  // A state that __getstate__ returns is copied with `state_copies`.
  c10::IValue copy(const c10::IValue &original, Copies &copies, Copies &state_copies) {
    original.visit([&](const c10::IValue &value) {
      if (copies.contains(value)) {
        return true;
      }
      if (value.isTensor()) {
        copies[value] = copy_tensor(value.toTensor());
      } else if (value.isComplexDouble()) {
        copies[value] = value;
      } else if (has_scripted_state(value)) {
        copies[value] = copy_through_state(value, state_copies);
        return true;
      }
      return false;
    });
    return original.deepcopy(copies);
  }

private:
  at::Tensor copy_tensor(const at::Tensor &tensor) {
    if (!tensor.defined()) {
      return tensor;
    }
    const auto shared = shared_storages_.find(plain_storage(tensor));
    if (shared == shared_storages_.end()) {
      return tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    }
    if (!shared->second) {
      const at::Tensor bytes = at::empty({0}, tensor.options().dtype(at::kByte));
      shared->second = bytes.set_(tensor.storage()).clone().storage();
    }
    at::Tensor window = at::empty({0}, tensor.options());
    window.set_(shared->second, tensor.storage_offset(), tensor.sizes(), tensor.strides());
    window._set_conj(tensor.is_conj());
    window._set_neg(tensor.is_neg());
    return window.set_requires_grad(tensor.requires_grad());
  }

  c10::IValue copy_through_state(const c10::IValue &object, Copies &copies) {
    const c10::ClassTypePtr type = object.toObjectRef().type();
    const c10::IValue fresh = c10::ivalue::Object::create(
        c10::StrongTypePtr(type->compilation_unit(), type), type->numAttributes());
    const c10::IValue state = type->getMethod("__getstate__")({object});
    type->getMethod("__setstate__")({fresh, copy(state, copies, copies)});
    return fresh;
  }

  // Each storage that several tensors use, with its copy once that is made.
  std::unordered_map<const c10::StorageImpl *, c10::Storage> shared_storages_;
};

} // namespace

c10::IValue deep_copy(const c10::IValue &original, Copies copies) {
  require_intact(original, Check::Whole);
  Untraced untraced;
  CheckedOperators checked;
  // A __setstate__ may compute with its tensors, so it never gets the caller's replacements.
  Copies state_copies;
  return Copier(original).copy(original, copies, copies.empty() ? copies : state_copies);
}

} // namespace torchshim
