// Handles of TorchScript objects, modules among them, and the lock on their state.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <c10/util/SmallVector.h>

#include <mutex>
#include <shared_mutex>

#include "cells.h"

namespace torchshim {

using ObjectPtr = c10::intrusive_ptr<c10::ivalue::Object>;

// Types and functions point into their CompilationUnit without owning it.
using Units = std::vector<std::shared_ptr<torch::jit::CompilationUnit>>;

struct MethodCache;

struct SlotGate {
  std::mutex turnstile; // keeps a stream of readers from starving a writer
  std::shared_mutex mutex;
};
using SlotGates = c10::SmallVector<std::shared_ptr<SlotGate>, 2>;

// One per tree of modules: libtorch does not guard slots against concurrent writes.
struct StateLock {
  // For a tree that has taken in part of another.
  void share_gates_of(StateLock &other);

  std::mutex mutex; // guards the members below
  SlotGates gates{std::make_shared<SlotGate>()};
  // What the tree's methods learned on earlier calls, whichever handle made them.
  std::unordered_map<const void *, std::shared_ptr<MethodCache>> caches;
};
using StateLocks = c10::SmallVector<std::shared_ptr<StateLock>, 2>;

enum class Access { Read, Write };

// Holds locks in address order. One that this thread already holds is left as it is.
class StateAccess {
public:
  StateAccess(const StateLocks &locks, Access access);
  ~StateAccess();
  StateAccess(const StateAccess &) = delete;
  StateAccess &operator=(const StateAccess &) = delete;

private:
  SlotGates taken_;
  Access access_;
};

// Raises ValueError for a tensor whose storage was shrunk, and for a value that contains itself.
// A quick check leaves out the containers that are not lists of tensors.
enum class Check { Quick, Whole };
void require_intact(const c10::IValue &value, Check check, int depth = 0);

struct ObjectRef {
  ObjectRef(ObjectPtr object, std::shared_ptr<StateLock> lock);
  ObjectPtr object;
  std::shared_ptr<torch::jit::CompilationUnit> unit;
  std::shared_ptr<StateLock> lock;
};

} // namespace torchshim

struct ts_object : torchshim::Handle, torchshim::ObjectRef {
  explicit ts_object(torchshim::ObjectRef ref);
};

struct ts_class : torchshim::Handle {
  explicit ts_class(const torchshim::ObjectRef &instance);
  c10::ClassTypePtr type;
  std::shared_ptr<torch::jit::CompilationUnit> unit;
};
