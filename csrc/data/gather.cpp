#include "gather.h"

#include <algorithm>
#include <cstring>

#include "vectorized.h"

namespace torchshim {
namespace {

constexpr size_t kPrefetchBytes = 8192;
// Some processors drop a prefetch when too many cache lines are already in flight.
constexpr size_t kShortRowPrefetchBytes = 3072;
constexpr size_t kPageBytes = 4096;
constexpr size_t kStreams = 4;
constexpr size_t kRowsToLookUp = 16;
constexpr size_t kMinInterleavedBytes = 512;
constexpr size_t kMaxInterleavedBytes = 64 << 10;
// The part of a batch beyond this size is written with non-temporal stores, which bypass the cache.
// Either extreme is slow on some hosts: a wholly cached batch evicts itself, and a wholly uncached
// one waits for writes to memory.
constexpr size_t kMaxCachedBytes = 6 << 20;

// Prefetches into L2, which can have far more lines in flight than L1.
[[gnu::always_inline]] inline void prefetch(const char *address) {
  __builtin_prefetch(address, 0, 2);
}

// Rows of exactly `Bytes`, for which the copy is one move.
template <size_t Bytes>
void gather_fixed(const char *base, int64_t stride, const int64_t *rows, size_t count, char *out) {
  for (size_t i = 0; i < std::min(count, kIndexSlack); ++i) {
    prefetch(base + rows[i] * stride);
  }
  for (size_t i = 0; i < count; ++i, out += Bytes) {
    prefetch(base + rows[i + kIndexSlack] * stride);
    std::memcpy(out, base + rows[i] * stride, Bytes);
  }
}

template <size_t Block> [[gnu::always_inline]] inline void copy_block(char *to, const char *from) {
  if constexpr (Block == kCacheLine) {
    copy_line(to, from);
  } else {
    std::memcpy(to, from, Block);
  }
}

// Rows of at least `Block` bytes, copied in blocks of which the last overlaps the one before it.
template <size_t Block>
[[gnu::always_inline]] inline void gather_blocks(const char *base, int64_t stride, size_t bytes,
                                                 const int64_t *rows, size_t count, char *out) {
  const size_t ahead = std::clamp<size_t>(kShortRowPrefetchBytes / bytes, 1, kIndexSlack);
  const size_t last = bytes - Block;
  // Without this, a single small batch would wait for each of its first rows in turn.
  for (size_t i = 0; i < std::min(count, ahead); ++i) {
    for (size_t offset = 0; offset < bytes; offset += Block) {
      prefetch(base + rows[i] * stride + offset);
    }
  }
  for (size_t i = 0; i < count; ++i, out += bytes) {
    const char *row = base + rows[i] * stride;
    const char *later = base + rows[i + ahead] * stride;
    for (size_t offset = 0; offset < last; offset += Block) {
      prefetch(later + offset);
      copy_block<Block>(out + offset, row + offset);
    }
    prefetch(later + last);
    prefetch(later + bytes - 1);
    copy_block<Block>(out + last, row + last);
  }
}

TS_VECTORIZED void gather_lines(const char *base, int64_t stride, size_t bytes, const int64_t *rows,
                                size_t count, char *out) {
  gather_blocks<kCacheLine>(base, stride, bytes, rows, count, out);
}

// The hardware prefetcher needs a few lines to detect a stream, so copying several at once uses
// more of the memory bandwidth.
struct Streams {
  const char *from[kStreams];
  const char *later[kStreams]; // what each will read next
  char *to[kStreams];
};

// Prefetches a fixed distance ahead of `offset`. Near the end of a stream, that is in the next one.
[[gnu::always_inline]] inline void prefetch_ahead(const Streams &streams, size_t offset,
                                                  size_t bytes) {
  const size_t lead = offset + std::min(bytes, kPrefetchBytes / kStreams);
  if (lead < bytes) {
#pragma GCC unroll 4
    for (const char *from : streams.from) {
      prefetch(from + lead);
    }
  } else {
#pragma GCC unroll 4
    for (const char *later : streams.later) {
      prefetch(later + lead - bytes);
    }
  }
}

[[gnu::always_inline]] inline void copy_cached(const Streams streams, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kCacheLine) {
    const size_t offset = std::min(line, bytes - kCacheLine);
    prefetch_ahead(streams, line, bytes);
#pragma GCC unroll 4
    for (size_t i = 0; i < kStreams; ++i) {
      copy_line(streams.to[i] + offset, streams.from[i] + offset);
    }
  }
}

// The first `uncached` streams bypass the cache. Only whole, aligned lines can, so each stream's
// two ends are copied plainly.
[[gnu::always_inline]] inline void copy_uncached(Streams streams, size_t bytes, size_t uncached) {
  const size_t middle = (bytes - (kCacheLine - 1)) / kCacheLine * kCacheLine;
  for (size_t i = 0; i < kStreams; ++i) {
    const size_t head = -reinterpret_cast<uintptr_t>(streams.to[i]) % kCacheLine;
    std::memcpy(streams.to[i], streams.from[i], head);
    streams.to[i] += head;
    streams.from[i] += head;
    std::memcpy(streams.to[i] + middle, streams.from[i] + middle, bytes - head - middle);
    prefetch(streams.later[i] + middle);
    prefetch(streams.later[i] + middle + kCacheLine);
  }
  for (size_t offset = 0; offset < middle; offset += kCacheLine) {
    prefetch_ahead(streams, offset, middle);
#pragma GCC unroll 4
    for (size_t i = 0; i < kStreams; ++i) {
      if (i < uncached) {
        copy_line_uncached(streams.to[i] + offset, streams.from[i] + offset);
      } else {
        copy_line(streams.to[i] + offset, streams.from[i] + offset);
      }
    }
  }
}

// Each stream is a row, or for the widest rows and any left over, a part of one.
TS_VECTORIZED void gather_streams(const char *base, int64_t stride, size_t bytes,
                                  const int64_t *rows, size_t count, char *out, size_t uncached) {
  while (count > 0) {
    const size_t together = count >= kStreams && bytes <= kMaxInterleavedBytes ? kStreams : 1;
    const size_t length = together == 1 ? (bytes + kStreams - 1) / kStreams : bytes;
    Streams streams;
    for (size_t i = 0; i < kStreams; ++i) {
      const size_t row = i % together;
      const size_t offset = together == 1 ? std::min(i * length, bytes - length) : 0;
      streams.from[i] = base + rows[row] * stride + offset;
      streams.to[i] = out + row * bytes + offset;
      streams.later[i] = base + rows[row + together] * stride + offset;
      // Touching both ends early lets the processor look up a row's pages before it is needed.
      const char *distant = base + rows[row + kRowsToLookUp] * stride + offset;
      prefetch(distant);
      prefetch(distant + length - 1);
    }
    uncached ? copy_uncached(streams, length, uncached) : copy_cached(streams, length);
    count -= together, rows += together, out += together * bytes;
  }
  if (uncached) {
    finish_uncached_copies();
  }
}

void gather_dense(const char *base, int64_t stride, size_t bytes, const int64_t *rows, size_t count,
                  char *out, size_t uncached) {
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
  if (bytes >= kMinInterleavedBytes) {
    return gather_streams(base, stride, bytes, rows, count, out, uncached);
  }
  const auto kernel = bytes < 4            ? gather_blocks<2>
                      : bytes < 8          ? gather_blocks<4>
                      : bytes < 16         ? gather_blocks<8>
                      : bytes < 32         ? gather_blocks<16>
                      : bytes < kCacheLine ? gather_blocks<32>
                                           : gather_lines;
  kernel(base, stride, bytes, rows, count, out);
}

template <size_t Bytes>
char *copy_items(const char *from, int64_t stride, int64_t count, char *out) {
#pragma GCC unroll 8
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

size_t uncached_streams(const RowLayout &layout, size_t batch_bytes) {
  if (batch_bytes <= kMaxCachedBytes || layout.swap_bytes != 0) {
    return 0;
  }
  // Within one page, mixing cached and uncached writes is slower than either.
  return layout.row_bytes < kPageBytes ? kStreams
                                       : kStreams - kStreams * kMaxCachedBytes / batch_bytes;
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
                 char *out, size_t batch_bytes) {
  if (layout.row_bytes == 0) {
    return;
  }
  if (layout.grid_sizes.empty()) {
    gather_dense(base, layout.row_stride, layout.row_bytes, rows, count, out,
                 uncached_streams(layout, batch_bytes));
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
