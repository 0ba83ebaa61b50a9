// Objects, their slots and their class types.
#include "object.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/api/module.h>

#include "ivalue.h"
#include "tensor.h"
#include "workarounds/current_state.h"

using namespace torchshim;

namespace {

constexpr int kMaxSlotDepth = 1000;

bool contains_object(const c10::IValue &root, const c10::ivalue::Object *wanted) {
  bool found = false;
  root.visit([&](const c10::IValue &value) {
    found = found || (value.isObject() && &value.toObjectRef() == wanted);
    return found;
  });
  return found;
}

// The caller holds the object's lock.
c10::IValue field_of(const ts_object &handle, const std::string &name) {
  const torch::jit::Object object(handle.object);
  if (!object.hasattr(name)) {
    fail(TS_KEY_ERROR, name);
  }
  return object.attr(name);
}

void add_containers(const c10::IValue &value, std::vector<uintptr_t> &addresses) {
  if (value.isList() || value.isGenericDict()) {
    addresses.push_back(reinterpret_cast<uintptr_t>(value.internalToPointer()));
  }
  if (value.isGenericDict()) {
    for (const auto &entry : value.toGenericDict()) {
      add_containers(entry.value(), addresses);
    }
  } else if (value.isList() || value.isTuple()) {
    const auto items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (const c10::IValue &item : items) {
      add_containers(item, addresses);
    }
  }
}

} // namespace

void torchshim::require_intact(const c10::IValue &value, Check check, int depth) {
  if (depth > kMaxSlotDepth) {
    fail(TS_VALUE_ERROR, "an attribute is nested over ", kMaxSlotDepth,
         " deep, or contains itself");
  }
  const auto check_each = [&](c10::ArrayRef<c10::IValue> items) {
    for (const c10::IValue &item : items) {
      require_intact(item, check, depth + 1);
    }
  };
  if (value.isTensor()) {
    require_backed(value.toTensor());
  } else if (value.isObject()) {
    check_each(value.toObjectRef().slots());
  } else if (check == Check::Whole ? value.isList() : value.isTensorList()) {
    check_each(value.toListRef());
  } else if (check == Check::Whole && value.isTuple()) {
    check_each(value.toTupleRef().elements().asArrayRef());
  } else if (check == Check::Whole && value.isGenericDict()) {
    for (const auto &entry : value.toGenericDict()) {
      check_each({entry.key(), entry.value()});
    }
  }
}

ObjectRef::ObjectRef(ObjectPtr held, std::shared_ptr<StateLock> shared)
    : object(std::move(held)), unit(object->type()->compilation_unit()),
      lock(shared ? std::move(shared) : std::make_shared<StateLock>()) {}

ts_object::ts_object(ObjectRef ref)
    : Handle(ref.object->type()->is_module() ? Kind::Module : Kind::Object, ref.object.get()),
      ObjectRef(std::move(ref)) {}

ts_class::ts_class(const c10::ClassTypePtr &type)
    : Handle(Kind::ClassType, type.get()), type(type), unit(type->compilation_unit()) {}

// Shares an object that torch's own bindings hold.
ts_reply ts_object_at(uintptr_t address) {
  return replying([&](Reply &reply) {
    write_value(reply, ObjectPtr::reclaim_copy(reinterpret_cast<c10::ivalue::Object *>(address)),
                nullptr);
  });
}

ts_reply ts_object_type(ts_object *object) {
  return replying(
      [&](Reply &reply) { reply.add(std::make_unique<ts_class>(deref(object).object->type())); });
}

ts_reply ts_object_get(ts_object *handle, const char *name, size_t size) {
  return replying([&](Reply &reply) {
    StateAccess access(deref(handle).lock, Access::Read);
    write_value(reply, field_of(*handle, {name, size}), handle->lock);
  });
}

ts_reply ts_object_containers(ts_object *handle, const char *name, size_t size) {
  return replying([&](Reply &reply) {
    StateAccess access(deref(handle).lock, Access::Read);
    const c10::IValue field = field_of(*handle, {name, size});
    // Writing the value refuses one that is nested too deeply to recurse through.
    Reply unsent;
    write_value(unsent, field, handle->lock);
    std::vector<uintptr_t> addresses;
    add_containers(field, addresses);
    reply.all(TS_LIST, addresses);
  });
}

ts_status ts_object_set(ts_object *handle, const char *name, size_t size, ts_request value) {
  return guarded([&] {
    const c10::ClassTypePtr type = deref(handle).object->type();
    const std::string field(name, size);
    if (type->hasConstant(field)) {
      fail(TS_TYPE_ERROR, "'", field, "' is a constant, compiled into the code");
    }
    const auto slot = type->findAttributeSlot(field);
    if (!slot) {
      fail(TS_KEY_ERROR, field);
    }
    Converter converter{{handle->lock}};
    c10::IValue converted = converter.convert(value, type->getAttribute(*slot), "attribute", field);
    StateAccess access(join_locks(converter.locks), Access::Write);
    require_intact(converted, Check::Whole);
    if (contains_object(converted, handle->object.get())) {
      fail(TS_VALUE_ERROR, "setting '", field, "' would put the object inside itself");
    }
    handle->object->setSlot(*slot, std::move(converted));
  });
}

// `replacements` alternates between a tensor and what the copy gets in its place.
ts_reply ts_object_deepcopy(ts_object *handle, ts_request replacements) {
  return replying([&](Reply &reply) {
    c10::IValue::HashIdentityIValueMap copies;
    for (const auto &[original, replacement] : Cell(replacements).pairs()) {
      copies[original.tensor()] = replacement.tensor();
    }
    StateAccess access(deref(handle).lock, Access::Read);
    write_value(reply, deep_copy(handle->object, std::move(copies)), nullptr);
  });
}

// The copy has slots of its own, which start with the very same values.
ts_reply ts_object_shallow_copy(ts_object *handle) {
  return replying([&](Reply &reply) {
    StateAccess access(deref(handle).lock, Access::Read);
    write_value(reply, handle->object->copy(), handle->lock);
  });
}

ts_status ts_module_train(ts_object *handle, int on) {
  return guarded([&] {
    StateAccess access(deref(handle).lock, Access::Write);
    // Module::train asserts on a frozen module, which has no such attribute.
    for (torch::jit::Module module : torch::jit::Module(handle->object).modules()) {
      if (module.type()->hasAttribute("training")) {
        module.setattr("training", on != 0);
      }
    }
  });
}

// Module::to would also cast integer buffers, which nn.Module.to leaves alone.
ts_status ts_module_convert(ts_object *handle, ts_request tensors, ts_request device_cell,
                            ts_request dtype_cell, int non_blocking) {
  return guarded([&] {
    const auto device = optional_device(device_cell);
    std::optional<at::ScalarType> dtype;
    if (Cell(dtype_cell).tag() != TS_NONE) {
      dtype = Cell(dtype_cell).dtype();
      if (!at::isFloatingType(*dtype) && !at::isComplexType(*dtype)) {
        fail(TS_TYPE_ERROR, "a module takes a floating point or complex dtype, not ",
             dtype_name(*dtype));
      }
    }
    StateAccess access(deref(handle).lock, Access::Write);
    Untraced untraced;
    at::NoGradGuard no_grad;
    std::vector<std::pair<at::Tensor, at::Tensor>> changes;
    const auto plan_change = [&](const at::Tensor &tensor) {
      const bool casts = dtype && (tensor.is_floating_point() || tensor.is_complex());
      const at::Tensor moved = tensor.to(device.value_or(tensor.device()),
                                         casts ? *dtype : tensor.scalar_type(), non_blocking != 0);
      if (!tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(moved.key_set())) {
        fail(TS_VALUE_ERROR, "tensors cannot move in place from ", tensor.device(), " to ",
             moved.device(), ": pass the device to load()");
      }
      if (!moved.is_same(tensor)) {
        changes.emplace_back(tensor, moved);
      }
    };
    for (Cell cell : Cell(tensors)) {
      const at::Tensor tensor(cell.tensor());
      plan_change(tensor);
      if (tensor.is_leaf() && tensor.grad().defined()) {
        plan_change(tensor.grad());
      }
    }
    for (const auto &[tensor, moved] : changes) {
      tensor.set_data(moved);
    }
  });
}

ts_reply ts_class_name(ts_class *type) {
  return replying([&](Reply &reply) { reply.add(deref(type).type->name()->qualifiedName()); });
}

ts_reply ts_class_attributes(ts_class *handle) {
  return replying([&](Reply &reply) {
    const c10::ClassType &type = *deref(handle).type;
    reply.open(TS_LIST, type.numAttributes());
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      reply.tuple(type.getAttributeName(slot), type.getAttribute(slot)->annotation_str(),
                  type.is_module() && type.is_parameter(slot),
                  type.is_module() && type.is_buffer(slot), type.getAttribute(slot)->is_module());
    }
  });
}

ts_reply ts_class_methods(ts_class *handle) {
  return replying([&](Reply &reply) {
    const auto &methods = deref(handle).type->methods();
    reply.open(TS_LIST, methods.size());
    for (const torch::jit::Function *method : methods) {
      reply.add(method->name());
    }
  });
}
