// Gathers columns into batches, without Python.
#include <ATen/Parallel.h>
#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <omp.h>

#include <numeric>

#include "buffers.h"
#include "columns.h"
#include "job_board.h"
#include "pieces.h"
#include "workarounds/current_state.h"

namespace torchshim {
namespace {

// Small batches share a job, to spread the cost of waking threads and of crossing to Python.
constexpr size_t kJobBytes = 2 << 20;
constexpr size_t kWorkerJobBytes = 4 << 20;
constexpr size_t kMaxBatchesPerJob = 256;
constexpr size_t kMinBytesPerThread = 32 << 10;
constexpr double kMaxBatchBytes = 0x1p44;

// A job's copying.
struct Gathering {
  const Span &span;
  Pieces pieces;
  std::vector<const char *> bases{}; // of each column
  std::vector<char *> targets{};     // of each column in each batch
};

class ColumnReader final : public BatchReader {
public:
  ColumnReader(Columns columns, size_t rows, const Batching &batching)
      : columns_(std::move(columns)), rows_(rows), batching_(batching),
        width_(columns_->size() + batching.with_mask) {
    const size_t batch_rows = std::clamp<size_t>(rows, 1, batching.batch_size);
    double batch_bytes = 0; // an expanded column's size may not fit an integer
    for (const Column &column : *columns_) {
      row_bytes_ += column.layout.row_bytes;
      batch_bytes += std::accumulate(column.sizes.begin() + 1, column.sizes.end(),
                                     double(batch_rows * c10::elementSize(column.dtype)),
                                     std::multiplies<double>());
    }
    if (batch_bytes > kMaxBatchBytes) {
      fail(TS_VALUE_ERROR, "a batch may take at most 16 TiB: use a smaller batch_size");
    }
    const size_t job_bytes = batching.workers == 0 ? kJobBytes : kWorkerJobBytes;
    batches_per_job_ =
        std::clamp<size_t>(job_bytes / (batch_rows * row_bytes_), 1, kMaxBatchesPerJob);
    const size_t max_spares = batches_per_job_ * (batching.max_jobs + 1) + 2;
    for (const Column &column : *columns_) {
      pools_.push_back(
          std::make_shared<BufferPool>(batch_rows * column.layout.row_bytes, max_spares));
    }
    pools_.push_back(std::make_shared<BufferPool>(batch_rows, max_spares));
  }

  size_t max_rows() const override { return rows_; }
  size_t batches_per_job() const override { return batches_per_job_; }

  void load(const Span &span, Batches &out) const override {
    // A batch made ahead of its use must not inherit the mode of whoever asked first.
    c10::InferenceMode ordinary_tensors(false);
    Untraced untraced;
    Gathering job{span, Pieces(span.count, row_bytes_, batching_.batch_size, lanes_)};
    out.tensors.reserve(out.count * width_);
    for (size_t first = 0; first < span.count; first += batching_.batch_size) {
      allocate_batch(span, first, std::min(batching_.batch_size, span.count - first), out,
                     job.targets);
    }
    job.bases = c10::fmap(*columns_, [](const Column &column) {
      return column.needs_operator ? nullptr : column.base();
    });
    if (batching_.workers == 0) {
      return gather(job, usable_threads());
    }
    board_.post(span, job, [&](Gathering &posted) { gather(posted, 1); });
  }

  // A worker is a single thread, so the caller, who would only wait, brings torch's.
  void help_load(size_t pass, size_t first) const override {
    const size_t threads = usable_threads(), workers = batching_.workers;
    const bool crowded = threads > 1 && threads + workers > cores_;
    if (workers > 0 && (crowded || threads > workers)) {
      board_.help(pass, first, crowded,
                  [&](Gathering &job) { gather(job, crowded ? threads : threads - workers); });
    }
  }

private:
  // OpenMP's threads do not survive a fork.
  static size_t usable_threads() { return fork_depth() > 0 ? 1 : at::get_num_threads(); }

  void gather(Gathering &job, size_t max_threads) const {
    const size_t threads =
        std::clamp<size_t>(job.span.count * row_bytes_ / kMinBytesPerThread, 1, max_threads);
    at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
      job.pieces.take(thread, threads,
                      [&](size_t first, size_t count) { gather_piece(job, first, count); });
    });
  }

  at::TensorBase allocate(size_t column, c10::IntArrayRef shape, c10::ScalarType dtype,
                          size_t bytes) const {
    // Torch's own cache of pinned memory waits for copies to the GPU before it reuses a buffer.
    return batching_.pin_memory ? at::empty(shape, at::TensorOptions(dtype).pinned_memory(true))
                                : pools_[column]->tensor(shape, dtype, bytes);
  }

  void allocate_batch(const Span &span, size_t first, size_t rows, Batches &out,
                      std::vector<char *> &targets) const {
    for (size_t i = 0; i < columns_->size(); ++i) {
      const Column &column = (*columns_)[i];
      if (column.needs_operator) {
        const at::Tensor indices = at::empty({int64_t(rows)}, at::kLong);
        span.order->fill(span.first + first, rows, indices.data_ptr<int64_t>());
        out.tensors.push_back(column.tensor.index_select(0, indices.to(column.tensor.device())));
        targets.push_back(nullptr);
        continue;
      }
      c10::SmallVector<int64_t, 6> shape(column.sizes.begin(), column.sizes.end());
      shape[0] = rows;
      out.tensors.push_back(allocate(i, shape, column.dtype, rows * column.layout.row_bytes));
      targets.push_back(static_cast<char *>(out.tensors.back().data_ptr()));
    }
    if (batching_.with_mask) {
      at::Tensor mask(allocate(columns_->size(), {int64_t(rows)}, at::kBool, rows));
      bool *is_real = static_cast<bool *>(mask.data_ptr());
      for (size_t i = 0; i < rows; ++i) {
        is_real[i] = span.first + first + i < span.order->unpadded_length;
      }
      const at::Tensor &leader = columns_->front().tensor;
      out.tensors.push_back(leader.defined() && !leader.is_cpu() ? mask.to(leader.device()) : mask);
    }
  }

  void gather_piece(const Gathering &job, size_t first, size_t count) const {
    const Span &span = job.span;
    int64_t rows[Pieces::kMaxRows + kIndexSlack];
    span.order->fill(span.first + first, count, rows);
    std::fill_n(rows + count, kIndexSlack, rows[count - 1]);
    const size_t columns = columns_->size(), batch_size = batching_.batch_size;
    for (size_t i = 0; i < columns; ++i) {
      const RowLayout &layout = (*columns_)[i].layout;
      size_t batch = first / batch_size, offset = first % batch_size;
      for (size_t done = 0; done < count && job.bases[i] != nullptr; ++batch, offset = 0) {
        const size_t run = std::min(count - done, batch_size - offset);
        gather_rows(layout, job.bases[i], rows + done, run,
                    job.targets[batch * columns + i] + offset * layout.row_bytes,
                    std::min(batch_size, span.count) * layout.row_bytes);
        done += run;
      }
    }
  }

  const Columns columns_;
  const size_t rows_;
  const Batching batching_;
  const size_t width_;
  size_t row_bytes_ = sizeof(int64_t); // counts the index, so it is never zero
  size_t batches_per_job_;
  std::vector<std::shared_ptr<BufferPool>> pools_; // one for each column, then the mask's
  const size_t lanes_ = usable_threads();          // as the loop sees them, not a worker
  const size_t cores_ = omp_get_num_procs();
  mutable JobBoard<Gathering> board_;
};

} // namespace

std::shared_ptr<const BatchReader> column_reader(Columns columns, size_t rows,
                                                 const Batching &batching) {
  return std::make_shared<ColumnReader>(std::move(columns), rows, batching);
}

} // namespace torchshim
