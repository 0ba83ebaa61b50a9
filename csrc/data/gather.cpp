#include "gather.h"

#include <algorithm>
#include <cstring>

namespace torchshim {
namespace {

constexpr size_t kCacheLine = 64;

// Rows of exactly `Bytes`, for which the copy is a few inline moves.
template <size_t Bytes>
void gather_fixed(const char *base, int64_t stride, const int64_t *rows, size_t count, char *out) {
  for (size_t i = 0; i < count; ++i, out += Bytes) {
    __builtin_prefetch(base + rows[i + kIndexSlack] * stride);
    std::memcpy(out, base + rows[i] * stride, Bytes);
  }
}

// Rows of at least `Block` bytes, copied in blocks of which the last overlaps the one before it.
template <size_t Block>
void gather_blocks(const char *base, int64_t stride, size_t bytes, const int64_t *rows,
                   size_t count, char *out) {
  const size_t ahead = std::clamp<size_t>(2048 / bytes, 2, kIndexSlack);
  const size_t last = bytes - Block;
  for (size_t i = 0; i < count; ++i, out += bytes) {
    const char *row = base + rows[i] * stride;
    const char *later = base + rows[i + ahead] * stride;
    for (size_t offset = 0; offset < last; offset += Block) {
      __builtin_prefetch(later + offset);
      std::memcpy(out + offset, row + offset, Block);
    }
    __builtin_prefetch(later + last);
    __builtin_prefetch(later + bytes - 1);
    std::memcpy(out + last, row + last, Block);
  }
}

void gather_dense(const char *base, int64_t stride, size_t bytes, const int64_t *rows, size_t count,
                  char *out) {
  switch (bytes) {
  case 1:
    return gather_fixed<1>(base, stride, rows, count, out);
  case 2:
    return gather_fixed<2>(base, stride, rows, count, out);
  case 4:
    return gather_fixed<4>(base, stride, rows, count, out);
  case 8:
    return gather_fixed<8>(base, stride, rows, count, out);
  }
  const auto kernel = bytes < 4            ? gather_blocks<2>
                      : bytes < 8          ? gather_blocks<4>
                      : bytes < 16         ? gather_blocks<8>
                      : bytes < 32         ? gather_blocks<16>
                      : bytes < kCacheLine ? gather_blocks<32>
                                           : gather_blocks<kCacheLine>;
  if (bytes <= 8192) {
    return kernel(base, stride, bytes, rows, count, out);
  }
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(out + i * bytes, base + rows[i] * stride, bytes);
  }
}

template <size_t Bytes>
char *copy_items(const char *from, int64_t stride, int64_t count, char *out) {
  for (int64_t i = 0; i < count; ++i, out += Bytes) {
    std::memcpy(out, from + i * stride, Bytes);
  }
  return out;
}

char *copy_grid(const RowLayout &layout, size_t axis, const char *from, char *out) {
  if (axis == layout.grid_sizes.size()) {
    return std::copy_n(from, layout.run_bytes, out);
  }
  const int64_t size = layout.grid_sizes[axis], stride = layout.grid_strides[axis];
  if (axis + 1 == layout.grid_sizes.size()) {
    switch (layout.run_bytes) {
    case 1:
      return copy_items<1>(from, stride, size, out);
    case 2:
      return copy_items<2>(from, stride, size, out);
    case 4:
      return copy_items<4>(from, stride, size, out);
    case 8:
      return copy_items<8>(from, stride, size, out);
    }
  }
  for (int64_t i = 0; i < size; ++i) {
    out = copy_grid(layout, axis + 1, from + i * stride, out);
  }
  return out;
}

template <size_t Bytes> void reverse_each(char *data, size_t bytes) {
  for (char *number = data; number != data + bytes; number += Bytes) {
    std::reverse(number, number + Bytes);
  }
}

} // namespace

RowLayout::RowLayout(const std::vector<int64_t> &sizes, const std::vector<int64_t> &strides,
                     size_t item_bytes, size_t swap)
    : row_stride(strides[0]), row_bytes(item_bytes), run_bytes(item_bytes), swap_bytes(swap) {
  for (size_t axis = sizes.size() - 1; axis > 0; --axis) {
    row_bytes *= sizes[axis];
    if (grid_sizes.empty() && strides[axis] == static_cast<int64_t>(run_bytes)) {
      run_bytes *= sizes[axis];
    } else if (sizes[axis] != 1) {
      grid_sizes.insert(grid_sizes.begin(), sizes[axis]);
      grid_strides.insert(grid_strides.begin(), strides[axis]);
    }
  }
}

void gather_rows(const RowLayout &layout, const char *base, const int64_t *rows, size_t count,
                 char *out) {
  if (layout.row_bytes == 0) {
    return;
  }
  if (layout.grid_sizes.empty()) {
    gather_dense(base, layout.row_stride, layout.row_bytes, rows, count, out);
  } else {
    for (size_t i = 0; i < count; ++i) {
      copy_grid(layout, 0, base + rows[i] * layout.row_stride, out + i * layout.row_bytes);
    }
  }
  if (layout.swap_bytes != 0) {
    const auto reverse = layout.swap_bytes == 2   ? reverse_each<2>
                         : layout.swap_bytes == 4 ? reverse_each<4>
                                                  : reverse_each<8>;
    reverse(out, count * layout.row_bytes);
  }
}

} // namespace torchshim
