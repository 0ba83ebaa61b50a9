// Many draws from torch's CPU generator at once. Python checks the results against torch's own, and
// falls back to torch if they differ.
#include <ATen/CPUGeneratorImpl.h>

#include <cstring>

#include "cells.h"
#include "vectorized.h"

using namespace torchshim;

namespace {

constexpr uint32_t kWords = at::MERSENNE_STATE_N, kMiddle = at::MERSENNE_STATE_M, kLanes = 8;
typedef uint32_t Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Unplaced __attribute__((may_alias));

// The Mersenne Twister's next block of numbers, eight at a time.
TS_VECTORIZED void twist(uint32_t *state) {
  // Each word depends on later ones, which wrap around to those that were just made.
  uint32_t words[2 * kWords];
  std::memcpy(words, state, 4 * kWords);
  for (uint32_t i = 0; i < kWords; i += kLanes) {
    const auto word = [&](uint32_t offset) -> Lanes * {
      return reinterpret_cast<Lanes *>(words + i + offset);
    };
    const Lanes mixed = (*word(0) & at::UMASK) | (*word(1) & at::LMASK);
    *word(kWords) = *word(kMiddle) ^ (mixed >> 1) ^ (-(mixed & 1) & at::MATRIX_A);
  }
  std::memcpy(state, words + kWords, 4 * kWords);
}

TS_VECTORIZED void temper(const uint32_t *state, uint32_t *numbers) {
  for (uint32_t i = 0; i < kWords; i += kLanes) {
    Lanes y = *reinterpret_cast<const Lanes *>(state + i);
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c5680;
    y ^= (y << 15) & 0xefc60000;
    *reinterpret_cast<Lanes *>(numbers + i) = y ^ (y >> 18);
  }
}

// A Fisher-Yates shuffle. Each block's swap partners are drawn and prefetched before any is
// swapped.
void shuffle(at::mt19937_data_pod &twister, int64_t *rows, uint32_t count) {
  // The rows that are still to be placed lie in the second half of the result, in 32 bits each, so
  // that more of them fit the cache. Writing the placed rows never overwrites an unplaced one.
  Unplaced *unplaced = nullptr;
  if (rows != nullptr && count > 0) {
    unplaced = reinterpret_cast<Unplaced *>(rows) + count;
    for (uint32_t i = 0; i < count; ++i) {
      unplaced[i] = i;
    }
  }
  for (uint32_t first = 0, length; first + 1 < count; first += length) {
    if (twister.left_ == 1 || twister.next_ >= kWords) {
      twist(twister.state_.data());
      twister.left_ = kWords + 1, twister.next_ = 0;
    }
    length = std::min({uint32_t(twister.left_ - 1), kWords - twister.next_, count - 1 - first});
    if (unplaced != nullptr) {
      uint32_t numbers[kWords], *partners = numbers + twister.next_;
      temper(twister.state_.data(), numbers);
      for (uint32_t i = 0; i < length; ++i) {
        partners[i] = first + i + partners[i] % (count - first - i);
        __builtin_prefetch(unplaced + partners[i], 1);
      }
      for (uint32_t i = 0; i < length; ++i) {
        const uint32_t chosen = unplaced[partners[i]];
        unplaced[partners[i]] = unplaced[first + i];
        rows[first + i] = chosen;
      }
    }
    twister.left_ -= length, twister.next_ += length;
  }
  if (unplaced != nullptr) {
    rows[count - 1] = unplaced[count - 1];
  }
}

} // namespace

// Draws 32-bit words. torch.rand(1) and a small torch.randint each consume one such word.
ts_status ts_torch_draw(uintptr_t cpu_generator, void *words, size_t count) {
  return guarded([&] {
    auto &generator = *reinterpret_cast<at::CPUGeneratorImpl *>(cpu_generator);
    const std::lock_guard lock(generator.mutex_);
    std::generate_n(static_cast<uint32_t *>(words), count, [&] { return generator.random(); });
  });
}

// The permutation of torch.randperm, in a third of the time. Without `rows`, it only moves the
// generator on as the shuffle would.
ts_status ts_torch_shuffle(uintptr_t cpu_generator, void *rows, size_t count) {
  return guarded([&] {
    auto &generator = *reinterpret_cast<at::CPUGeneratorImpl *>(cpu_generator);
    const std::lock_guard lock(generator.mutex_);
    at::mt19937 engine = generator.engine();
    at::mt19937_data_pod twister = engine.data();
    shuffle(twister, static_cast<int64_t *>(rows), count);
    engine.set_data(twister);
    generator.set_engine(engine);
  });
}
