// Handles of TorchScript objects, modules among them.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include "cells.h"
#include "state_lock.h"

namespace torchshim {

using ObjectPtr = c10::intrusive_ptr<c10::ivalue::Object>;

// Types and functions point into their CompilationUnit without owning it.
using Units = std::vector<std::shared_ptr<torch::jit::CompilationUnit>>;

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
  explicit ts_class(const c10::ClassTypePtr &type);
  c10::ClassTypePtr type;
  std::shared_ptr<torch::jit::CompilationUnit> unit;
};
