// A TracingState keeps the Value of each tensor in private frames. They hold raw pointers, which
// dangle once a node is destroyed, and libtorch has no way to list, count or clear them.
#pragma once

#include "jit/ir/ir.h"

namespace torchshim {

size_t frame_count(TracingState &state);

void forget_values(TracingState &state, const std::unordered_set<const jit::Value *> &values);
void forget_all_values(TracingState &state);

// Looks up a state's tensors by their storage, without rescanning them for each search. libtorch
// does not say when it adds one. So each search moves the outermost frame's entries to an extra
// frame below it, and indexes them: whatever the next search finds there is new.
class KnownMemory {
public:
  // The frames that it has added to the state.
  size_t extra_frames() const { return has_frame_; }

  // Whether a tensor that the state does not know shares memory with one that the graph computes.
  bool aliases_computed_tensor(TracingState &state, const at::Tensor &tensor);

  // TracingState::getOutput reads only the innermost frame. Returns whether it will find a tensor.
  bool reveal_to_get_output(TracingState &state, const c10::IValue &tensor) const;

private:
  void index_new_tensors(TracingState &state);

  bool has_frame_ = false;
  std::unordered_map<const c10::StorageImpl *, std::vector<c10::WeakIValue>> by_storage_;
};

} // namespace torchshim
