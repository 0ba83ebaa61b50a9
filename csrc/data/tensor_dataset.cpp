// Takes the user's torch tensors and NumPy arrays as columns, without copying them.
#include <ATen/core/functional.h>

#include "columns.h"
#include "workarounds/current_state.h"
#include "workarounds/fixed_storage.h"

using namespace torchshim;

namespace {

std::vector<int64_t> integers(Cell sequence) {
  return c10::fmap(sequence.items(), [](Cell item) { return item.integer(); });
}

Column torch_column(const at::Tensor &source) {
  if (source.layout() != at::kStrided && source.layout() != at::kSparse) {
    fail(TS_TYPE_ERROR, "torch cannot select rows of a ", source.layout(),
         " tensor: pass to_dense() or to_sparse_coo()");
  }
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
    forbid_resizing(source);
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

struct ColumnDataset final : ts_dataset {
  ColumnDataset(Columns columns, size_t rows)
      : ts_dataset(Kind::TensorDataset), columns(std::move(columns)), rows(rows) {}

  std::shared_ptr<const BatchReader> reader(const Batching &batching) const override {
    return column_reader(columns, rows, batching);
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
