// Deals out a job's rows to threads as they become free, so that a late one holds nobody up.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

namespace torchshim {

// Each batch is cut into as many slices as there are lanes, and a thread does its own lane first.
// Torch's operators split a batch alike, so each thread finds its slice in its own cache.
class Pieces {
public:
  static constexpr size_t kMaxRows = 2048;

  Pieces(size_t rows, size_t row_bytes, size_t batch_size, size_t threads)
      : rows_(rows), min_rows_(std::max<size_t>(kMinBytes / row_bytes, 1)),
        taken_(std::clamp<size_t>(std::min(batch_size, rows) / min_rows_, 1, threads)),
        period_(taken_.size() == 1 ? rows : std::min(batch_size, rows)) {}

  // Calls `work(first, count)` until no piece is left. It is one of `threads` that do.
  template <typename Work> void take(size_t thread, size_t threads, Work &&work) {
    const size_t lanes = taken_.size(), shares = 2 * std::max<size_t>(threads / lanes, 1);
    for (size_t i = 0; i < lanes; ++i) {
      take_lane((thread * lanes / threads + i) % lanes, shares, work);
    }
  }

private:
  static constexpr size_t kMinBytes = 128 << 10;

  template <typename Work> void take_lane(size_t lane, size_t shares, Work &work) {
    const size_t start = lane * period_ / taken_.size();
    const size_t width = (lane + 1) * period_ / taken_.size() - start;
    const size_t total = (rows_ + period_ - 1) / period_ * width;
    const size_t smallest = std::clamp<size_t>(total / shares, 1, min_rows_);
    for (size_t taken = taken_[lane]; taken < total;) {
      // The pieces shrink, so that the threads finish together.
      const size_t share = std::bit_floor(std::max((total - taken) / shares, smallest));
      const size_t count = std::min({share, kMaxRows, width - taken % width});
      if (taken_[lane].compare_exchange_weak(taken, taken + count)) {
        const size_t first = taken / width * period_ + start + taken % width;
        if (first < rows_) { // the last batch may be short
          work(first, std::min(count, rows_ - first));
        }
        taken = taken_[lane];
      }
    }
  }

  const size_t rows_, min_rows_;
  std::vector<std::atomic<size_t>> taken_; // rows of each lane
  const size_t period_;                    // after which the lanes repeat
};

} // namespace torchshim
