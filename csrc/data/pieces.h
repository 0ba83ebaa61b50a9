// Hands out a job's rows to threads as they become free, so that a slow thread delays no other.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

namespace torchshim {

// Each batch is cut into as many slices as there are lanes, and a thread does its own lane first.
// Torch's operators split a batch in the same way, so each thread later finds its slice in its
// cache.
class Pieces {
public:
  static constexpr size_t kMaxRows = 2048;

  Pieces(size_t rows, size_t row_bytes, size_t batch_size, size_t threads)
      : rows_(rows), min_rows_(std::max<size_t>(kMinBytes / row_bytes, 1)),
        taken_(lane_count(std::min(batch_size, rows), threads)),
        period_(taken_.size() == 1 ? rows : std::min(batch_size, rows)) {}

  // Calls `work(first, count)` until no piece is left. The caller is number `thread` of `threads`.
  template <typename Work> void take(size_t thread, size_t threads, Work &&work) {
    const size_t lanes = taken_.size();
    const size_t own_lane = thread * lanes / threads;
    const size_t threads_per_lane = std::max<size_t>(threads / lanes, 1);
    for (size_t i = 0; i < lanes; ++i) {
      take_lane((own_lane + i) % lanes, threads_per_lane, work);
    }
  }

private:
  static constexpr size_t kMinBytes = 128 << 10;

  // The same slice of every period. Its rows are counted as if the slices lay end to end.
  struct Lane {
    size_t start; // of the slice, within a period
    size_t width; // of the slice
    size_t rows;  // in all its slices, as if the last period were whole
  };

  size_t lane_count(size_t batch_rows, size_t threads) const {
    return std::clamp<size_t>(batch_rows / min_rows_, 1, threads);
  }

  Lane lane_at(size_t index) const {
    const size_t start = index * period_ / taken_.size();
    const size_t end = (index + 1) * period_ / taken_.size();
    const size_t periods = (rows_ + period_ - 1) / period_;
    return {start, end - start, periods * (end - start)};
  }

  // The pieces shrink as the lane empties, so that the threads finish together.
  size_t piece_size(const Lane &lane, size_t taken, size_t threads) const {
    const size_t shares = 2 * threads;
    const size_t smallest = std::clamp<size_t>(lane.rows / shares, 1, min_rows_);
    const size_t share = std::bit_floor(std::max((lane.rows - taken) / shares, smallest));
    const size_t left_in_slice = lane.width - taken % lane.width;
    return std::min({share, kMaxRows, left_in_slice});
  }

  size_t row_in_job(const Lane &lane, size_t row_in_lane) const {
    const size_t period = row_in_lane / lane.width;
    return period * period_ + lane.start + row_in_lane % lane.width;
  }

  template <typename Work> void take_lane(size_t index, size_t threads, Work &work) {
    const Lane lane = lane_at(index);
    for (size_t taken = taken_[index]; taken < lane.rows; taken = taken_[index]) {
      const size_t count = piece_size(lane, taken, threads);
      const size_t first = row_in_job(lane, taken);
      const bool claimed = taken_[index].compare_exchange_weak(taken, taken + count);
      if (claimed && first < rows_) { // the last batch may be short
        work(first, std::min(count, rows_ - first));
      }
    }
  }

  const size_t rows_, min_rows_;
  std::vector<std::atomic<size_t>> taken_; // rows of each lane
  const size_t period_;                    // rows after which the lanes repeat
};

} // namespace torchshim
