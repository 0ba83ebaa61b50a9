// A shuffle that computes any of its positions on demand.
//
// Saved loader states depend on this exact order, on every platform: it must never change.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchshim {

class Permutation {
public:
  // `size` is at most 2^60.
  Permutation(uint64_t size, uint64_t seed, uint64_t epoch);

  // Replaces each position, which must be below `size`, with its row.
  void apply(int64_t *positions, size_t count) const;

  static constexpr size_t kRoundPairs = 4;

  // A Feistel network over position = high * 2^low_bits + low, with high below high_count.
  struct Network {
    uint32_t low_bits;
    uint32_t high_count;
    std::array<uint32_t, 4 * kRoundPairs> keys;
  };

private:
  uint64_t size_;
  // A Feistel network is visibly biased on a handful of rows, so small sizes get a Fisher-Yates
  // table.
  std::vector<uint16_t> table_;
  Network network_{};
};

} // namespace torchshim
