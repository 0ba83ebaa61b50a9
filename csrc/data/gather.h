// Copying scattered rows into consecutive ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchshim {

// How the rows of a column lie in memory. Strides are in bytes, and may be negative or zero.
struct RowLayout {
  RowLayout() = default;
  RowLayout(const std::vector<int64_t> &sizes, const std::vector<int64_t> &strides,
            size_t item_bytes, size_t swap_bytes);

  int64_t row_stride = 0;
  size_t row_bytes = 0;
  // A row is a grid of contiguous runs; a dense row is a single run.
  size_t run_bytes = 0;
  std::vector<int64_t> grid_sizes, grid_strides;
  // The width of the numbers whose bytes must be reversed, or zero.
  size_t swap_bytes = 0;
};

// The kernels read this many indices past the last, to prefetch without a bounds check.
constexpr size_t kIndexSlack = 64;

// `out` points into a batch of `batch_bytes`.
void gather_rows(const RowLayout &layout, const char *base, const int64_t *rows, size_t count,
                 char *out, size_t batch_bytes);

} // namespace torchshim
