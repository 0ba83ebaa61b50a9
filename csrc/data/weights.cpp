#include "weights.h"

#include <algorithm>
#include <numeric>

#include "splitmix.h"

namespace torchshim {

Weights::Weights(const double *weights, size_t size) : sums_(size), guides_(size) {
  std::partial_sum(weights, weights + size, sums_.begin());
  size_t row = 0;
  for (size_t slice = 0; slice < size; ++slice) {
    while (row + 1 < size && sums_[row] <= sums_.back() * slice / size) {
      ++row;
    }
    guides_[slice] = row;
  }
}

// The first row whose sum is above that share of the total. The guide only shortens the search.
size_t Weights::row_at(double share) const {
  const size_t last = sums_.size() - 1;
  const double target = share * sums_[last];
  size_t row = guides_[std::min<size_t>(share * sums_.size(), last)];
  while (row > 0 && sums_[row - 1] > target) {
    --row;
  }
  while (row < last && sums_[row] <= target) {
    ++row;
  }
  return row;
}

void Weights::apply(uint64_t seed, uint64_t epoch, int64_t *positions, size_t count) const {
  const uint64_t start = epoch_state(sums_.size(), seed, epoch);
  for (int64_t *position = positions; position != positions + count; ++position) {
    uint64_t state = start + uint64_t(*position) * kSplitMixStep;
    *position = row_at((next_random(state) >> 11) * 0x1p-53);
  }
}

} // namespace torchshim
