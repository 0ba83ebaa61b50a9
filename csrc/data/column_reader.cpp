// Gathers columns into batches, without Python.
#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <numeric>

#include "buffers.h"
#include "columns.h"
#include "job_board.h"
#include "pieces.h"
#include "workarounds/current_state.h"
#include "workarounds/torch_threads.h"

namespace torchshim {
namespace {

// Small batches share a job, to spread the cost of waking threads and of crossing to Python.
constexpr size_t kJobBytes = 2 << 20;
constexpr size_t kWorkerJobBytes = 4 << 20;
constexpr size_t kMaxBatchesPerJob = 256;
constexpr size_t kMinBytesPerThread = 32 << 10;
constexpr double kMaxBatchBytes = 0x1p44;

// A prefetched batch must not inherit inference mode or tracing from the thread that asked first.
struct PlainModes {
  c10::InferenceMode ordinary_tensors{false};
  Untraced untraced;
};

void follow(const Route &route, const int64_t *rows, size_t count, int64_t *places) {
  std::transform(rows, rows + count, places, [&](int64_t row) { return (*route)[row]; });
}

// The state of one job while its rows are being copied.
struct Gathering {
  const Span &span;
  Pieces pieces;
  std::vector<std::vector<const char *>> bases{}; // of each part of each column
  std::vector<char *> targets{};                  // of each column in each batch
};

class ColumnReader final : public BatchReader {
public:
  ColumnReader(Columns columns, size_t rows, const Batching &batching)
      : columns_(std::move(columns)), rows_(rows), batching_(batching),
        width_(columns_->size() + batching.with_mask) {
    const size_t batch_rows = batching.one_at_a_time
                                  ? batching.batch_size
                                  : std::clamp<size_t>(rows, 1, batching.batch_size);
    double batch_bytes = 0; // an expanded column's size may not fit an integer
    for (const Column &column : *columns_) {
      const Part &part = column.front();
      row_bytes_ += column.row_bytes();
      batch_bytes += std::accumulate(part.sizes.begin() + 1, part.sizes.end(),
                                     double(batch_rows * c10::elementSize(column.dtype())),
                                     std::multiplies<double>());
    }
    if (batch_bytes > kMaxBatchBytes) {
      fail(TS_VALUE_ERROR, "a batch may take at most 16 TiB: use a smaller batch_size");
    }
    const size_t job_bytes = batching.workers == 0 ? kJobBytes : kWorkerJobBytes;
    batches_per_job_ = std::clamp<size_t>(job_bytes / (batch_rows * row_bytes_), 1,
                                          batching.one_at_a_time ? 1 : kMaxBatchesPerJob);
    const size_t max_spares = batches_per_job_ * (batching.max_jobs + 1) + 2;
    for (const Column &column : *columns_) {
      pools_.push_back(std::make_shared<BufferPool>(batch_rows * column.row_bytes(), max_spares));
    }
    pools_.push_back(std::make_shared<BufferPool>(batch_rows, max_spares));
  }

  size_t max_rows() const override { return rows_; }
  bool is_current() const override { return std::ranges::all_of(*columns_, &Column::is_current); }
  size_t batches_per_job() const override { return batches_per_job_; }

  void load(Batches &out) const override {
    const PlainModes plain;
    const Span &span = out.span;
    Gathering job{span, Pieces(span.count, row_bytes_, batching_.batch_size, lanes_)};
    out.tensors.reserve(out.count * width_);
    for (size_t first = 0; first < span.count; first += batching_.batch_size) {
      allocate_batch(span, first, std::min(batching_.batch_size, span.count - first), out,
                     job.targets);
    }
    job.bases = c10::fmap(*columns_, [](const Column &column) {
      return column.needs_operator() ? std::vector<const char *>() : column.bases();
    });
    if (batching_.workers == 0) {
      return gather(job, usable_threads());
    }
    board_.post(span, job, [&](Gathering &posted) { gather(posted, 1); });
  }

  // Each thread has its own current GPU stream, so these operators run on the thread that consumes
  // the batches. They return at once, so running them on a worker would gain nothing.
  void complete(Batches &out) const override {
    const PlainModes plain;
    for (size_t i = 0; i < columns_->size(); ++i) {
      for (size_t batch = 0; (*columns_)[i].needs_operator() && batch < out.count; ++batch) {
        out.tensors[batch * width_ + i] = select((*columns_)[i], out.span, batch);
      }
    }
    const at::Tensor leader = batching_.with_mask ? columns_->front().front().tensor : at::Tensor();
    if (leader.defined() && !leader.is_cpu()) {
      for (size_t i = width_ - 1; i < out.tensors.size(); i += width_) {
        const at::Tensor mask(out.tensors[i]);
        out.tensors[i] = leader.is_cuda()
                             ? mask.pin_memory().to(leader.device(), /*non_blocking=*/true)
                             : mask.to(leader.device());
      }
    }
  }

  // A worker is a single thread, so the caller, which would otherwise only wait, helps with torch's
  // intra-op threads.
  void help_load(size_t pass, size_t first) const override {
    const size_t threads = usable_threads(), workers = batching_.workers;
    const bool crowded = threads > 1 && threads + workers > cores_;
    if (workers > 0 && (crowded || threads > workers)) {
      board_.help(pass, first, crowded,
                  [&](Gathering &job) { gather(job, crowded ? threads : threads - workers); });
    }
  }

private:
  void gather(Gathering &job, size_t max_threads) const {
    const size_t threads =
        std::clamp<size_t>(job.span.count * row_bytes_ / kMinBytesPerThread, 1, max_threads);
    on_torch_threads(threads, [&](size_t thread) {
      job.pieces.take(thread, threads,
                      [&](size_t first, size_t count) { gather_piece(job, first, count); });
    });
  }

  at::Tensor select(const Column &column, const Span &span, size_t batch) const {
    const size_t first = batch * batching_.batch_size;
    std::vector<int64_t> rows(std::min(batching_.batch_size, span.count - first));
    span.order->fill(span.first + first, rows.size(), rows.data());
    if (column.route()) {
      follow(column.route(), rows.data(), rows.size(), rows.data());
    }
    return column.select(rows);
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
      const Part &part = column.front();
      if (part.needs_operator) {
        out.tensors.emplace_back();
        targets.push_back(nullptr);
        continue;
      }
      c10::SmallVector<int64_t, 6> shape(part.sizes.begin(), part.sizes.end());
      shape[0] = rows;
      out.tensors.push_back(allocate(i, shape, column.dtype(), rows * column.row_bytes()));
      targets.push_back(static_cast<char *>(out.tensors.back().data_ptr()));
    }
    if (batching_.with_mask) {
      out.tensors.push_back(allocate(columns_->size(), {int64_t(rows)}, at::kBool, rows));
      bool *is_real = static_cast<bool *>(out.tensors.back().data_ptr());
      for (size_t i = 0; i < rows; ++i) {
        is_real[i] = span.first + first + i < span.order->unpadded_length;
      }
    }
  }

  void gather_piece(const Gathering &job, size_t first, size_t count) const {
    int64_t rows[Pieces::kMaxRows + kIndexSlack], routed[Pieces::kMaxRows + kIndexSlack];
    job.span.order->fill(job.span.first + first, count, rows);
    std::fill_n(rows + count, kIndexSlack, rows[count - 1]);
    const std::vector<int64_t> *followed = nullptr; // neighbouring columns mostly share a route
    for (size_t i = 0; i < columns_->size(); ++i) {
      const Column &column = (*columns_)[i];
      if (column.needs_operator()) {
        continue;
      }
      if (column.route() && std::exchange(followed, column.route().get()) != column.route().get()) {
        follow(column.route(), rows, count + kIndexSlack, routed);
      }
      gather_column(job, i, first, column.route() ? routed : rows, count);
    }
  }

  void gather_column(const Gathering &job, size_t index, size_t first, const int64_t *rows,
                     size_t count) const {
    const Column &column = (*columns_)[index];
    const size_t batch_size = batching_.batch_size, row_bytes = column.row_bytes();
    size_t batch = first / batch_size, offset = first % batch_size;
    for (size_t done = 0; done < count; ++batch, offset = 0) {
      const size_t run = std::min(count - done, batch_size - offset);
      column.gather(job.bases[index], rows + done, run,
                    job.targets[batch * columns_->size() + index] + offset * row_bytes,
                    std::min(batch_size, job.span.count) * row_bytes);
      done += run;
    }
  }

  const Columns columns_;
  const size_t rows_;
  const Batching batching_;
  const size_t width_;
  size_t row_bytes_ = sizeof(int64_t); // counts the index, so it is never zero
  size_t batches_per_job_;
  std::vector<std::shared_ptr<BufferPool>> pools_; // one for each column, then the mask's
  const size_t lanes_ = usable_threads();          // the training thread's count, not a worker's
  const size_t cores_ = usable_cores();
  mutable JobBoard<Gathering> board_;
};

} // namespace

std::shared_ptr<const BatchReader> column_reader(Columns columns, size_t rows,
                                                 const Batching &batching) {
  return std::make_shared<ColumnReader>(std::move(columns), rows, batching);
}

} // namespace torchshim
