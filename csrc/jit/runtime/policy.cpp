// torch::jit::detail::ModulePolicy, its siblings, and the slot lists built on them.
#include <torch/csrc/jit/api/module.h>

#include "ivalue.h"

using namespace torchshim;
namespace slots_api = torch::jit::detail;

struct ts_policy : Handle {
  template <typename Policy>
  ts_policy(Kind kind, std::shared_ptr<Policy> held) : Handle(kind, held.get()), policy(held) {}
  const std::shared_ptr<void> policy;
};

struct ts_cursor : Handle {
  ts_cursor() : Handle(Kind::SlotCursor, &cursor) {}
  std::mutex mutex;
  slots_api::SlotCursor cursor;
  std::shared_ptr<StateLock> lock;
};

namespace {

template <typename Visit> auto with_policy(ts_slots slots, Visit &&visit) {
  switch (slots) {
  case TS_MODULES:
    return visit(slots_api::ModulePolicy(), Kind::ModulePolicy);
  case TS_PARAMETERS:
    return visit(slots_api::ParameterPolicy(), Kind::ParameterPolicy);
  case TS_BUFFERS:
    return visit(slots_api::BufferPolicy(), Kind::BufferPolicy);
  default:
    return visit(slots_api::AttributePolicy(), Kind::AttributePolicy);
  }
}

c10::IValue slot_value(const torch::jit::Module &module) { return module._ivalue(); }
c10::IValue slot_value(c10::IValue value) { return value; }

void require_slot(const c10::ClassType &type, int64_t slot, int64_t lowest) {
  if (slot < lowest || slot >= static_cast<int64_t>(type.numAttributes())) {
    fail(TS_INDEX_ERROR, "slot ", slot, " is out of range: ", type.annotation_str(), " has ",
         type.numAttributes());
  }
}

void point_cursor(ts_cursor &handle, const ts_object &module, int64_t index) {
  require_slot(*module.object->type(), index, -1);
  slots_api::SlotCursor next{module.object, index};
  std::lock_guard lock(handle.mutex);
  std::swap(handle.cursor, next);
  handle.lock = module.lock;
}

} // namespace

ts_new ts_policy_new(ts_slots slots) {
  return guarded([&] {
    return with_policy(slots, []<typename Policy>(Policy, Kind kind) {
      return std::make_unique<ts_policy>(kind, std::make_shared<Policy>());
    });
  });
}

ts_status ts_policy_all_slots(ts_slots slots) {
  return with_policy(slots, []<typename Policy>(Policy, Kind) { return Policy::all_slots; });
}

ts_status ts_policy_valid(ts_slots slots, ts_class *type, size_t slot, ts_request request) {
  return guarded([&] {
    require_slot(*deref(type).type, slot, 0);
    const c10::IValue value = Converter().infer(request);
    if ((slots == TS_PARAMETERS || slots == TS_BUFFERS) && !type->type->is_module()) {
      return false; // only a module has them, and libtorch asserts that it is asked about one
    }
    return with_policy(slots, [&]<typename Policy>(Policy, Kind) {
      return Policy::valid(type->type, slot, value);
    });
  });
}

ts_reply ts_policy_create(ts_slots slots, ts_request handles, ts_request request) {
  return replying([&](Reply &reply) {
    std::vector<slots_api::SlotCursor> cursors;
    for (Cell cell : Cell(handles)) {
      auto &handle = dynamic_cast<ts_cursor &>(cell.handle());
      std::lock_guard lock(handle.mutex);
      cursors.push_back(handle.cursor);
    }
    Converter converter;
    const c10::IValue value = converter.infer(request);
    if (slots == TS_MODULES ? !value.isModule() : slots != TS_ATTRIBUTES && !value.isTensor()) {
      fail(TS_TYPE_ERROR, "expected a ", slots == TS_MODULES ? "Module" : "tensor", ", got ",
           describe(request));
    }
    with_policy(slots, [&]<typename Policy>(Policy, Kind) {
      write_value(reply, slot_value(Policy::create(cursors, value)), join_locks(converter.locks));
    });
  });
}

ts_reply ts_policy_list(ts_slots slots, ts_object *module, int recurse, int with_root) {
  return replying([&](Reply &reply) {
    StateAccess access(deref(module).lock, Access::Read);
    std::vector<torch::jit::NameValue> found;
    with_policy(slots, [&]<typename Policy>(Policy, Kind) {
      using List = torch::jit::slot_list_impl<slots_api::NamedPolicy<Policy>>;
      for (const auto &slot : List(module->object, recurse, with_root)) {
        found.push_back({slot.name, slot_value(slot.value)});
      }
    });
    reply.open(TS_LIST, found.size());
    for (const auto &[name, value] : found) {
      write_value(reply.open(TS_TUPLE, 2).add(name), value, module->lock);
    }
  });
}

ts_new ts_cursor_new(ts_object *module, int64_t index) {
  return guarded([&] {
    auto handle = std::make_unique<ts_cursor>();
    point_cursor(*handle, deref(module), index);
    return handle;
  });
}

ts_reply ts_cursor_get(ts_cursor *handle) {
  return replying([&](Reply &reply) {
    std::lock_guard lock(deref(handle).mutex);
    write_value(reply.open(TS_TUPLE, 2), handle->cursor.module_._ivalue(), handle->lock);
    reply.add(handle->cursor.i_);
  });
}

ts_status ts_cursor_set(ts_cursor *handle, ts_object *module, int64_t index) {
  return guarded([&] { point_cursor(deref(handle), deref(module), index); });
}
