// The lock on a tree of modules: libtorch does not guard their attributes against other threads.
#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>

namespace torchshim {

struct MethodCache;

// The mutex that a call takes. Trees that share an object must share a gate, so gates can be
// merged: one then only points to the other, as in a union-find.
struct SlotGate {
  std::mutex turnstile; // keeps a stream of readers from starving a writer
  std::shared_mutex mutex;
  std::atomic<bool> merged = false;
  std::shared_ptr<SlotGate> successor; // set once, before `merged`
  int rank = 0;                        // the longest chain of gates that leads here
};

// One for each tree, shared by the handles of all its parts.
struct StateLock {
  const std::shared_ptr<SlotGate> first_gate = std::make_shared<SlotGate>();
  std::mutex mutex; // guards `caches`
  // Each method's cached analysis and executors, shared by all of its handles.
  std::unordered_map<const void *, std::shared_ptr<MethodCache>> caches;
};
using StateLocks = c10::SmallVector<std::shared_ptr<StateLock>, 2>;

// Makes the locks exclude each other from now on. Returns the first, or null if there is none.
std::shared_ptr<StateLock> join_locks(const StateLocks &locks);

enum class Access { Read, Write };

// Holds one gate, unless this thread holds it already.
class HeldGate {
public:
  HeldGate(std::shared_ptr<SlotGate> gate, Access access);
  ~HeldGate();
  HeldGate(const HeldGate &) = delete;
  HeldGate &operator=(const HeldGate &) = delete;

private:
  std::shared_ptr<SlotGate> taken_;
  Access access_;
};

// Holds a tree's lock. A null one needs no holding.
class StateAccess {
public:
  StateAccess(const std::shared_ptr<StateLock> &lock, Access access);

private:
  std::optional<HeldGate> held_;
};

} // namespace torchshim
