#include "ddp.h"

using namespace torchshim;

namespace {

template <typename Visit> auto with_map(ts_ddp *handle, ts_map map, Visit &&visit) {
  std::lock_guard lock(deref(handle).mutex);
  return map == TS_STRS_MAP ? visit(handle->data.strs_map) : visit(handle->data.ints_map);
}

void assign(std::string &slot, Cell cell) { slot = cell.text(); }
void assign(int64_t &slot, Cell cell) { slot = cell.integer(); }

} // namespace

ts_new ts_ddp_new(void) {
  return guarded([] { return std::make_unique<ts_ddp>(); });
}

ts_status ts_ddp_size(ts_ddp *data, ts_map map) {
  return guarded([&] { return with_map(data, map, [](auto &items) { return items.size(); }); });
}

ts_reply ts_ddp_items(ts_ddp *data, ts_map map) {
  return replying([&](Reply &reply) {
    with_map(data, map, [&](auto &items) {
      reply.open(TS_DICT, 2 * items.size());
      for (const auto &[key, value] : items) {
        reply.add(key).add(value);
      }
    });
  });
}

ts_reply ts_ddp_get(ts_ddp *data, ts_map map, const char *key, size_t key_size) {
  return replying([&](Reply &reply) {
    with_map(data, map, [&](auto &items) {
      const auto found = items.find(std::string(key, key_size));
      found == items.end() ? reply.none() : reply.add(found->second);
    });
  });
}

ts_status ts_ddp_erase(ts_ddp *data, ts_map map, const char *key, size_t key_size) {
  return guarded([&] {
    return with_map(data, map,
                    [&](auto &items) { return items.erase(std::string(key, key_size)); });
  });
}

ts_status ts_ddp_update(ts_ddp *data, ts_map map, ts_request changes, int replace) {
  return guarded([&] {
    with_map(data, map, [&](auto &items) {
      if (replace) {
        items.clear();
      }
      for (const auto &[key, value] : Cell(changes).pairs()) {
        assign(items[key.text()], value);
      }
    });
  });
}
