// Columns in memory, gathered into batches without Python.
#include <ATen/Parallel.h>
#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "../tensor.h"
#include "../untraced.h"
#include "buffers.h"
#include "dataset.h"
#include "gather.h"

using namespace torchshim;

namespace {

// Small batches share a job, to spread the cost of waking threads and of crossing to Python.
constexpr size_t kJobBytes = 2 << 20;
constexpr size_t kWorkerJobBytes = 4 << 20;
constexpr size_t kMaxBatchesPerJob = 256;
constexpr size_t kMinBytesPerThread = 32 << 10;
constexpr size_t kPiecesPerThread = 2;
constexpr size_t kIndexBlock = 2048;

struct Column {
  // A torch column has a tensor, and a NumPy column an owner and an address.
  at::Tensor tensor;
  HostObject owner;
  const char *address = nullptr;

  std::vector<int64_t> sizes;
  c10::ScalarType dtype;
  RowLayout layout;
  // On a GPU, sparse or lazily conjugated: torch's own index_select does the work.
  bool needs_operator = false;

  // Read for each job, since share_memory_() moves a tensor's data.
  const char *base() const {
    if (!tensor.defined()) {
      return address;
    }
    require_backed(tensor);
    return static_cast<const char *>(tensor.const_data_ptr());
  }
};

std::vector<int64_t> integers(Cell sequence) {
  return c10::fmap(sequence.items(), [](Cell item) { return item.integer(); });
}

Column torch_column(const at::Tensor &source) {
  Untraced untraced;
  Column column;
  // Its sizes are its own, so the user may go on to reshape theirs.
  column.tensor = source.detach();
  column.sizes = source.sizes().vec();
  column.dtype = source.scalar_type();
  column.needs_operator =
      !source.is_cpu() || !has_plain_memory(source) || source.is_conj() || source.is_neg();
  if (has_plain_memory(source)) {
    require_backed(source);
    source.storage().unsafeGetStorageImpl()->set_resizable(false);
  }
  const auto strides = column.needs_operator ? std::vector<int64_t>(source.dim())
                                             : c10::fmap(source.strides(), [&](int64_t stride) {
                                                 return stride * int64_t(source.itemsize());
                                               });
  column.layout = RowLayout(column.sizes, strides, source.itemsize(), 0);
  return column;
}

// The cell is (owner, address, dtype, sizes, strides in bytes, width of byte-swapped numbers).
Column numpy_column(Cell cell) {
  const std::vector<Cell> parts = cell.items();
  Column column;
  column.owner = parts[0].host_object();
  column.address = parts[1].pointer<const char>();
  column.dtype = parts[2].dtype();
  column.sizes = integers(parts[3]);
  column.layout = RowLayout(column.sizes, integers(parts[4]), c10::elementSize(column.dtype),
                            parts[5].integer());
  return column;
}

using Columns = std::shared_ptr<const std::vector<Column>>;

class ColumnReader final : public BatchReader {
public:
  ColumnReader(Columns columns, size_t rows, const Batching &batching)
      : columns_(std::move(columns)), batching_(batching),
        width_(columns_->size() + batching.with_mask) {
    for (const Column &column : *columns_) {
      row_bytes_ += column.layout.row_bytes;
    }
    const size_t batch_rows = std::clamp<size_t>(rows, 1, batching.batch_size);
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

  size_t batches_per_job() const override { return batches_per_job_; }

  void load(const Span &span, Batches &out) const override {
    // A batch made ahead of its use must not inherit the mode of whoever asked first.
    c10::InferenceMode ordinary_tensors(false);
    Untraced untraced;
    std::vector<char *> targets;
    out.tensors.reserve(out.count * width_);
    for (size_t first = 0; first < span.count; first += batching_.batch_size) {
      allocate_batch(span, first, std::min(batching_.batch_size, span.count - first), out, targets);
    }
    const auto bases = c10::fmap(*columns_, [](const Column &column) {
      return column.needs_operator ? nullptr : column.base();
    });
    // OpenMP's threads do not survive a fork.
    const size_t threads = fork_depth() > 0
                               ? 1
                               : std::clamp<size_t>(span.count * row_bytes_ / kMinBytesPerThread, 1,
                                                    at::get_num_threads());
    // Threads take pieces as they become free, so one that wakes late holds nobody up.
    const size_t piece =
        std::min(std::bit_floor(span.count / (threads * kPiecesPerThread) + 1), kIndexBlock);
    std::atomic<size_t> next = 0;
    at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
      for (size_t first; (first = next.fetch_add(piece)) < span.count;) {
        gather_block(span, first, std::min(piece, span.count - first), bases, targets);
      }
    });
  }

private:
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

  void gather_block(const Span &span, size_t first, size_t count,
                    const std::vector<const char *> &bases,
                    const std::vector<char *> &targets) const {
    int64_t rows[kIndexBlock + kIndexSlack];
    span.order->fill(span.first + first, count, rows);
    std::fill_n(rows + count, kIndexSlack, rows[count - 1]);
    const size_t columns = columns_->size(), batch_size = batching_.batch_size;
    for (size_t i = 0; i < columns; ++i) {
      const RowLayout &layout = (*columns_)[i].layout;
      size_t batch = first / batch_size, offset = first % batch_size;
      for (size_t done = 0; done < count && bases[i] != nullptr; ++batch, offset = 0) {
        const size_t run = std::min(count - done, batch_size - offset);
        gather_rows(layout, bases[i], rows + done, run,
                    targets[batch * columns + i] + offset * layout.row_bytes);
        done += run;
      }
    }
  }

  const Columns columns_;
  const Batching batching_;
  const size_t width_;
  size_t row_bytes_ = sizeof(int64_t); // counts the index, so it is never zero
  size_t batches_per_job_;
  std::vector<std::shared_ptr<BufferPool>> pools_; // one for each column, then the mask's
};

struct ColumnDataset final : ts_dataset {
  ColumnDataset(Columns columns, size_t rows)
      : ts_dataset(Kind::TensorDataset), columns(std::move(columns)), rows(rows) {}

  std::shared_ptr<const BatchReader> reader(const Batching &batching) const override {
    return std::make_shared<ColumnReader>(columns, rows, batching);
  }

  const Columns columns;
  const size_t rows;
};

} // namespace

ts_new ts_dataset_from_columns(ts_request request, size_t rows) {
  return guarded([&] {
    auto columns = std::make_shared<std::vector<Column>>();
    for (Cell cell : Cell(request)) {
      columns->push_back(cell.tag() == TS_TENSOR ? torch_column(at::Tensor(cell.tensor()))
                                                 : numpy_column(cell));
    }
    return std::make_unique<ColumnDataset>(std::move(columns), rows);
  });
}
