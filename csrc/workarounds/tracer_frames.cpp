#include "tracer_frames.h"

namespace torchshim {

// An explicit instantiation may name a private member.
template <auto Member> struct FrameAccess {
  friend auto &frames_of(TracingState &state) { return state.*Member; }
};
auto &frames_of(TracingState &state);
template struct FrameAccess<&TracingState::env_stack>;

size_t frame_count(TracingState &state) { return frames_of(state).size(); }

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

namespace {

constexpr size_t kIndexedFrame = 0, kOutermostFrame = 1;

// Null for a tensor that has died.
const c10::StorageImpl *storage_of(const c10::WeakIValue &weak) {
  const c10::IValue known = weak.lock();
  const bool has_storage = known.isTensor() && known.toTensor().has_storage();
  return has_storage ? known.toTensor().storage().unsafeGetStorageImpl() : nullptr;
}

bool is_constant(const jit::Value *value) { return value->node()->kind() == c10::prim::Constant; }

} // namespace

void KnownMemory::index_new_tensors(TracingState &state) {
  auto &frames = frames_of(state);
  if (!std::exchange(has_frame_, true)) {
    frames.emplace(frames.begin());
  }
  // Not clear(), whose cost follows the largest size that the frame ever had.
  for (const auto &[weak, value] : std::exchange(frames[kOutermostFrame], {})) {
    frames[kIndexedFrame].insert_or_assign(weak, value);
    if (const c10::StorageImpl *storage = storage_of(weak)) {
      by_storage_[storage].push_back(weak);
    }
  }
}

bool KnownMemory::aliases_computed_tensor(TracingState &state, const at::Tensor &tensor) {
  if (!tensor.has_storage() || tensor.storage().use_count() == 1) {
    return false;
  }
  index_new_tensors(state);
  const auto &frames = frames_of(state);
  const c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
  // If a constant is among the aliases, then the others are views of it.
  std::vector<c10::WeakIValue> &aliases = by_storage_[storage];
  for (size_t i = 0; i < aliases.size();) {
    const auto entry = frames[kIndexedFrame].find(aliases[i]);
    if (entry == frames[kIndexedFrame].end() || storage_of(aliases[i]) != storage) {
      aliases[i] = aliases.back();
      aliases.pop_back();
    } else if (is_constant(entry->second)) {
      std::swap(aliases[i], aliases.front());
      return false;
    } else {
      ++i;
    }
  }
  bool found = !aliases.empty();
  for (size_t inner = kOutermostFrame + 1; inner < frames.size(); ++inner) {
    for (const auto &[weak, value] : frames[inner]) {
      if (storage_of(weak) == storage) {
        if (is_constant(value)) {
          return false;
        }
        found = true;
      }
    }
  }
  return found;
}

bool KnownMemory::reveal_to_get_output(TracingState &state, const c10::IValue &tensor) const {
  auto &frames = frames_of(state);
  if (has_frame_ && frames.size() == kOutermostFrame + 1) {
    if (const auto entry = frames[kIndexedFrame].find(tensor);
        entry != frames[kIndexedFrame].end()) {
      frames[kOutermostFrame].insert(*entry);
    }
  }
  return frames.back().contains(tensor);
}

} // namespace torchshim
