#include "tracer_frames.h"

namespace torchshim {

// An explicit instantiation may name a private member.
template <auto Member> struct FrameAccess {
  friend auto &frames_of(TracingState &state) { return state.*Member; }
};
auto &frames_of(TracingState &state);
template struct FrameAccess<&TracingState::env_stack>;

size_t frame_count(TracingState &state) { return frames_of(state).size(); }

bool in_innermost_frame(TracingState &state, const c10::IValue &tensor) {
  return frames_of(state).back().contains(tensor);
}

void forget_values(TracingState &state, const std::unordered_set<const jit::Value *> &values) {
  for (auto &frame : frames_of(state)) {
    std::erase_if(frame, [&](const auto &entry) { return values.contains(entry.second); });
  }
}

void forget_all_values(TracingState &state) {
  for (auto &frame : frames_of(state)) {
    frame.clear();
  }
}

bool aliases_computed_tensor(TracingState &state, const at::Tensor &tensor) {
  if (!tensor.has_storage() || tensor.storage().use_count() == 1) {
    return false;
  }
  bool found = false;
  for (const auto &frame : frames_of(state)) {
    for (const auto &[weak, value] : frame) {
      const c10::IValue known = weak.lock();
      if (known.isTensor() && known.toTensor().has_storage() &&
          known.toTensor().storage().is_alias_of(tensor.storage())) {
        if (value->node()->kind() == c10::prim::Constant) {
          return false; // the others are views of a constant
        }
        found = true;
      }
    }
  }
  return found;
}

} // namespace torchshim
