#include "state_lock.h"

#include <algorithm>
#include <vector>

namespace torchshim {
namespace {

thread_local std::vector<const SlotGate *> held_gates;

const std::shared_ptr<SlotGate> &current_gate(const StateLock &lock) {
  const std::shared_ptr<SlotGate> *gate = &lock.first_gate;
  while ((*gate)->merged) {
    gate = &(*gate)->successor;
  }
  return *gate;
}

// Returns false if another thread merged one of the gates first.
bool try_to_merge(std::shared_ptr<SlotGate> kept, std::shared_ptr<SlotGate> dropped) {
  // In address order, so that two merges cannot wait for each other.
  const HeldGate first(std::min(kept, dropped), Access::Write);
  const HeldGate second(std::max(kept, dropped), Access::Write);
  if (kept->merged || dropped->merged) {
    return false;
  }
  if (kept->rank < dropped->rank) {
    std::swap(kept, dropped);
  }
  kept->rank = std::max(kept->rank, dropped->rank + 1);
  dropped->successor = kept;
  dropped->merged = true;
  return true;
}

void join_pair(const StateLock &one, const StateLock &other) {
  while (true) {
    const std::shared_ptr<SlotGate> &ours = current_gate(one), &theirs = current_gate(other);
    if (ours == theirs || try_to_merge(ours, theirs)) {
      return;
    }
  }
}

} // namespace

std::shared_ptr<StateLock> join_locks(const StateLocks &locks) {
  for (size_t i = 1; i < locks.size(); ++i) {
    join_pair(*locks.front(), *locks[i]);
  }
  return locks.empty() ? nullptr : locks.front();
}

HeldGate::HeldGate(std::shared_ptr<SlotGate> gate, Access access) : access_(access) {
  if (std::count(held_gates.begin(), held_gates.end(), gate.get()) == 0) {
    std::lock_guard turn(gate->turnstile);
    access == Access::Write ? gate->mutex.lock() : gate->mutex.lock_shared();
    held_gates.push_back(gate.get());
    taken_ = std::move(gate);
  }
}

HeldGate::~HeldGate() {
  if (taken_) {
    std::erase(held_gates, taken_.get());
    access_ == Access::Write ? taken_->mutex.unlock() : taken_->mutex.unlock_shared();
  }
}

StateAccess::StateAccess(const std::shared_ptr<StateLock> &lock, Access access) {
  while (lock && !held_) {
    const std::shared_ptr<SlotGate> &gate = current_gate(*lock);
    held_.emplace(gate, access);
    if (gate->merged) { // while this thread was waiting for it
      held_.reset();
    }
  }
}

} // namespace torchshim
