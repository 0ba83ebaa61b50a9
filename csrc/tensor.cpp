// Tensor handles, and their exchange with NumPy and DLPack.
#include "tensor.h"

#include <ATen/DLConvertor.h>
#include <ATen/EmptyTensor.h>

#include "cells.h"
#include "workarounds/current_state.h"
#include "workarounds/fixed_storage.h"

using namespace torchshim;

struct ts_tensor : Handle {
  explicit ts_tensor(at::Tensor held)
      : Handle(Kind::Tensor, held.unsafeGetTensorImpl()), tensor(std::move(held)) {}
  const at::Tensor tensor;
};

namespace {

// A tensor for an outside consumer: it has no lazy conjugation or negation, and cannot be resized.
at::Tensor lend(const at::Tensor &tensor, bool copy) {
  require_backed(tensor);
  Untraced untraced;
  c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks); // a mode could make it a fake
  at::Tensor plain = tensor.tensor_data();
  if (copy || plain.is_conj() || plain.is_neg()) {
    plain = plain.resolve_conj().resolve_neg().clone();
  }
  forbid_resizing(plain);
  return plain;
}

void require_forward_strides(const DLTensor &layout) {
  for (int axis = 0; layout.strides != nullptr && axis < layout.ndim; ++axis) {
    if (layout.strides[axis] < 0) {
      fail(TS_VALUE_ERROR, "torch cannot hold negative strides: pass a contiguous copy");
    }
  }
}

at::Tensor consume(DLManagedTensor *source) {
  require_forward_strides(source->dl_tensor);
  return at::fromDLPack(source);
}

at::Tensor consume(DLManagedTensorVersioned *source) {
  if (source->version.major != DLPACK_MAJOR_VERSION) {
    fail(TS_BUFFER_ERROR, "this torch cannot read DLPack version ", source->version.major);
  }
  require_forward_strides(source->dl_tensor);
  if ((source->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0) {
    return at::fromDLPackVersioned(source);
  }
  // Torch has no read-only tensors.
  at::Tensor copy = at::fromDLPackVersioned(source, [](void *) {}).clone();
  if (source->deleter != nullptr) {
    source->deleter(source);
  }
  return copy;
}

// Turns libtorch's refusal of a device or dtype into the error that the DLPack protocol asks for.
template <typename Describe> auto in_dlpack_terms(Describe &&describe) {
  try {
    return describe();
  } catch (const c10::Error &error) {
    fail(TS_BUFFER_ERROR, brief(error));
  }
}

// The NumPy kind of a dtype, or zero if NumPy has none.
char numpy_kind(at::ScalarType dtype) {
  switch (dtype) {
  case at::kBool:
    return 'b';
  case at::kChar:
  case at::kShort:
  case at::kInt:
  case at::kLong:
    return 'i';
  case at::kByte:
  case at::kUInt16:
  case at::kUInt32:
  case at::kUInt64:
    return 'u';
  case at::kHalf:
  case at::kFloat:
  case at::kDouble:
    return 'f';
  case at::kComplexFloat:
  case at::kComplexDouble:
    return 'c';
  default:
    return 0;
  }
}

} // namespace

bool torchshim::has_plain_memory(const at::TensorBase &tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_meta() && tensor.has_storage() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::python_ks) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

void torchshim::require_backed(const at::TensorBase &tensor) {
  if (!has_plain_memory(tensor) || tensor.numel() == 0) {
    return;
  }
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.storage().nbytes() < needed) {
    fail(TS_VALUE_ERROR, "a tensor of shape ", tensor.sizes(), " needs ", needed,
         " bytes, but its storage was resized to ", tensor.storage().nbytes());
  }
}

ts_new ts_tensor_from_impl(uintptr_t impl) {
  return guarded([&] { return std::make_unique<ts_tensor>(tensor_from_impl(impl)); });
}

ts_new ts_tensor_from_dlpack(uintptr_t managed, int versioned) {
  return guarded([&] {
    Untraced untraced;
    return std::make_unique<ts_tensor>(
        versioned ? consume(reinterpret_cast<DLManagedTensorVersioned *>(managed))
                  : consume(reinterpret_cast<DLManagedTensor *>(managed)));
  });
}

ts_new ts_tensor_copy(ts_tensor *tensor) {
  return guarded(
      [&] { return std::make_unique<ts_tensor>(deref(tensor).tensor.detach().clone()); });
}

ts_new ts_tensor_row(ts_tensor *tensor, int64_t index) {
  return guarded(
      [&] { return std::make_unique<ts_tensor>(deref(tensor).tensor.select(0, index)); });
}

ts_reply ts_tensor_get(ts_tensor *tensor) {
  return replying([&](Reply &reply) { reply.add(deref(tensor).tensor); });
}

ts_reply ts_tensor_describe(ts_tensor *handle) {
  return replying([&](Reply &reply) {
    const at::Tensor &tensor = deref(handle).tensor;
    if (tensor.is_nested()) {
      fail(TS_TYPE_ERROR, "a nested tensor has no single shape: pad it, or use .torch()");
    }
    reply.open(TS_TUPLE, 6).all(TS_TUPLE, tensor.sizes());
    reply.add(dtype_name(tensor.scalar_type())).add(tensor.device().str());
    reply.add(tensor.requires_grad()).add(tensor.numel() * tensor.itemsize());
    const bool has_data = has_plain_memory(tensor) && tensor.storage().data() != nullptr;
    reply.add(has_data ? reinterpret_cast<int64_t>(tensor.const_data_ptr()) : 0);
  });
}

ts_reply ts_tensor_expose(uintptr_t impl) {
  return replying([&](Reply &reply) {
    const at::Tensor source(tensor_from_impl(impl));
    const char kind = numpy_kind(source.scalar_type());
    if (kind == 0 || !source.is_cpu() || !has_plain_memory(source)) {
      reply.none();
      return;
    }
    const at::Tensor tensor = lend(source, /*copy=*/false);
    reply.open(TS_TUPLE, 5).add(reinterpret_cast<int64_t>(tensor.data_ptr()));
    reply.add(kind + std::to_string(tensor.itemsize())).all(TS_TUPLE, tensor.sizes());
    reply.open(TS_TUPLE, tensor.dim());
    for (const int64_t stride : tensor.strides()) {
      reply.add(stride * tensor.itemsize());
    }
    reply.cell(TS_DLPACK, reinterpret_cast<int64_t>(at::toDLPack(tensor)));
  });
}

ts_reply ts_tensor_dlpack_device(ts_tensor *tensor) {
  return replying([&](Reply &reply) {
    const at::Device place = deref(tensor).tensor.device();
    const DLDevice device = in_dlpack_terms([&] { return at::torchDeviceToDLDevice(place); });
    reply.tuple(static_cast<int>(device.device_type), device.device_id);
  });
}

ts_reply ts_tensor_to_dlpack(ts_tensor *handle, int versioned, ts_copying copying) {
  return replying([&](Reply &reply) {
    const at::Tensor &source = deref(handle).tensor;
    if (!has_plain_memory(source)) {
      fail(TS_BUFFER_ERROR, "only a dense tensor with memory of its own has a DLPack form");
    }
    in_dlpack_terms([&] { return at::getDLDataType(source); });
    const bool copies = copying == TS_COPY_ALWAYS || source.is_conj() || source.is_neg();
    if (copies && copying == TS_COPY_NEVER) {
      fail(TS_BUFFER_ERROR, "a lazily conjugated or negated tensor can be exported only as a copy");
    }
    const at::Tensor tensor = lend(source, copies);
    Untraced untraced;
    if (versioned) {
      DLManagedTensorVersioned *managed = at::toDLPackVersioned(tensor);
      managed->flags |= copies ? DLPACK_FLAG_BITMASK_IS_COPIED : 0;
      reply.cell(TS_DLPACK, reinterpret_cast<int64_t>(managed), true);
    } else {
      reply.cell(TS_DLPACK, reinterpret_cast<int64_t>(at::toDLPack(tensor)), false);
    }
  });
}
