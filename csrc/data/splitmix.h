// SplitMix64, as published by Steele, Lea and Flood. Saved sampler states depend on its exact
// output.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace torchshim {

constexpr uint64_t kSplitMixStep = 0x9e3779b97f4a7c15;

inline uint64_t next_random(uint64_t &state) {
  uint64_t bits = state += kSplitMixStep;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// The state from which an epoch's order is drawn.
inline uint64_t epoch_state(uint64_t size, uint64_t seed, uint64_t epoch) {
  uint64_t state = seed;
  for (const uint64_t ingredient : {epoch, size}) {
    state = next_random(state) + ingredient;
  }
  return next_random(state);
}

} // namespace torchshim
