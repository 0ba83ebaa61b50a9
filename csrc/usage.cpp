// c10's DDP usage logger. It calls its hook under the reducer's mutex, on any thread and even while
// the interpreter shuts down, so the hook only copies into queues that Python reads later.
#include <deque>
#include <set>

#include "ddp.h"

using namespace torchshim;

namespace {

constexpr size_t kMaxUsageRecords = 1024;

struct Subscribers {
  std::mutex mutex;
  std::set<ts_usage *> queues;
};

// Never freed: a DDP model may be destroyed, and log, after the statics are.
Subscribers &subscribers() {
  static auto *all = new Subscribers;
  return *all;
}

} // namespace

struct ts_usage : Handle {
  ts_usage() : Handle(Kind::UsageQueue, this) {
    std::lock_guard lock(subscribers().mutex);
    subscribers().queues.insert(this);
  }

  ~ts_usage() override {
    std::lock_guard lock(subscribers().mutex);
    subscribers().queues.erase(this);
  }

  std::deque<c10::DDPLoggingData> records;
  size_t dropped = 0;
};

namespace {

void dispatch_usage(const c10::DDPLoggingData &record) noexcept {
  std::lock_guard lock(subscribers().mutex);
  for (ts_usage *queue : subscribers().queues) {
    try {
      queue->records.push_back(record);
    } catch (const std::bad_alloc &) {
      ++queue->dropped;
    }
    if (queue->records.size() > kMaxUsageRecords) {
      queue->records.pop_front();
      ++queue->dropped;
    }
  }
}

} // namespace

ts_new ts_usage_new(void) {
  return guarded([] {
    // Replacing the hook while another thread is inside it would crash, so it is set just once.
    static std::once_flag once;
    std::call_once(once, [] { c10::SetPyTorchDDPUsageLogger(dispatch_usage); });
    return std::make_unique<ts_usage>();
  });
}

ts_reply ts_usage_contents(ts_usage *queue) {
  return replying([&](Reply &reply) {
    std::lock_guard lock(subscribers().mutex);
    reply.open(TS_TUPLE, 2).open(TS_LIST, deref(queue).records.size());
    for (const c10::DDPLoggingData &record : queue->records) {
      reply.add(std::make_unique<ts_ddp>(record));
    }
    reply.add(queue->dropped);
  });
}
