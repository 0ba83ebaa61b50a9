#include "permutation.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "splitmix.h"
#include "vectorized.h"

namespace torchshim {
namespace {

constexpr uint64_t kLargestTable = 4096;
constexpr size_t kLanes = 64;

// Only its high bits are used.
[[gnu::always_inline]] inline uint32_t round_hash(uint32_t half, const uint32_t *keys) {
  const uint32_t bits = (half + keys[0]) * 0x9e3779b1u;
  return (bits ^ (bits >> 15) ^ keys[1]) * 0x85ebca6bu;
}

// A fixed number of lanes lets the compiler use vector instructions throughout.
template <size_t Lanes>
[[gnu::always_inline]] inline void encipher(const Permutation::Network network, int64_t *values) {
  uint32_t high[Lanes], low[Lanes];
  for (size_t i = 0; i < Lanes; ++i) {
    high[i] = uint64_t(values[i]) >> network.low_bits;
    low[i] = values[i] & ((uint32_t{1} << network.low_bits) - 1);
  }
  for (size_t pair = 0; pair < Permutation::kRoundPairs; ++pair) {
    const uint32_t *keys = &network.keys[4 * pair];
    for (size_t i = 0; i < Lanes; ++i) {
      low[i] ^= round_hash(high[i], keys) >> (32 - network.low_bits);
      const uint32_t step = (uint64_t{round_hash(low[i], keys + 2)} * network.high_count) >> 32;
      high[i] = std::min(high[i] + step, high[i] + step - network.high_count);
    }
  }
  for (size_t i = 0; i < Lanes; ++i) {
    values[i] = uint64_t{high[i]} << network.low_bits | low[i];
  }
}

TS_VECTORIZED void encipher_all(const Permutation::Network &network, int64_t *values,
                                size_t count) {
  size_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    encipher<kLanes>(network, values + done);
  }
  for (; done < count; ++done) {
    encipher<1>(network, values + done);
  }
}

} // namespace

Permutation::Permutation(uint64_t size, uint64_t seed, uint64_t epoch) : size_(size) {
  uint64_t state = epoch_state(size, seed, epoch);
  if (size <= kLargestTable) {
    table_.resize(size);
    std::iota(table_.begin(), table_.end(), 0);
    for (uint64_t left = size; left > 1; --left) {
      std::swap(table_[left - 1], table_[next_random(state) % left]);
    }
    return;
  }
  network_.low_bits = std::bit_width(size - 1) / 2;
  network_.high_count = ((size - 1) >> network_.low_bits) + 1;
  for (uint32_t &key : network_.keys) {
    key = next_random(state) >> 32;
  }
}

void Permutation::apply(int64_t *positions, size_t count) const {
  if (size_ <= kLargestTable) {
    std::transform(positions, positions + count, positions, [&](int64_t at) { return table_[at]; });
    return;
  }
  encipher_all(network_, positions, count);
  // The network covers a few values past the end. Following their cycles leads back inside.
  for (int64_t *value = positions; value != positions + count; ++value) {
    while (uint64_t(*value) >= size_) {
      encipher<1>(network_, value);
    }
  }
}

} // namespace torchshim
