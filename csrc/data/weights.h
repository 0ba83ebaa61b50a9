// Weighted draws with replacement. The draw at any position can be computed on demand.
//
// Saved loader states depend on these exact draws, on every platform: they must never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchshim {

class Weights {
public:
  // The weights are at least zero, and the largest of them is one.
  Weights(const double *weights, size_t size);

  // Replaces each position in an epoch with the row that is drawn there.
  void apply(uint64_t seed, uint64_t epoch, int64_t *positions, size_t count) const;

private:
  size_t row_at(double share) const;

  std::vector<double> sums_;   // of the weights up to and including each row
  std::vector<size_t> guides_; // the first row of each of `size` equal slices of the total
};

} // namespace torchshim
