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

Part torch_part(const at::Tensor &source, bool fix_size) {
  if (source.layout() != at::kStrided && source.layout() != at::kSparse) {
    fail(TS_TYPE_ERROR, "torch cannot select rows of a ", source.layout(),
         " tensor: pass to_dense() or to_sparse_coo()");
  }
  Untraced untraced;
  Part part;
  // The alias has its own sizes, so the user may still reshape their tensor.
  part.tensor = source.detach();
  part.original = source.getIntrusivePtr();
  part.sizes = source.sizes().vec();
  part.dtype = source.scalar_type();
  part.needs_operator =
      !source.is_cpu() || !has_plain_memory(source) || source.is_conj() || source.is_neg();
  if (has_plain_memory(source)) {
    require_backed(source);
    if (fix_size) {
      forbid_resizing(source);
    }
  }
  const auto strides = part.needs_operator ? std::vector<int64_t>(source.dim())
                                           : c10::fmap(source.strides(), [&](int64_t stride) {
                                               return stride * int64_t(source.itemsize());
                                             });
  part.layout = RowLayout(part.sizes, strides, source.itemsize(), 0);
  return part;
}

// The cell is (owner, address, dtype, sizes, strides in bytes, width of byte-swapped numbers).
Part numpy_part(Cell cell) {
  const std::vector<Cell> fields = cell.items();
  Part part;
  part.owner = fields[0].host_object();
  part.address = fields[1].pointer<const char>();
  part.dtype = fields[2].dtype();
  part.sizes = integers(fields[3]);
  part.layout =
      RowLayout(part.sizes, integers(fields[4]), c10::elementSize(part.dtype), fields[5].integer());
  return part;
}

// Returns the route at an address, and how many rows a column needs for it.
std::pair<Route, uint64_t> read_route(Cell cell, size_t rows) {
  if (cell.tag() == TS_NONE) {
    return {nullptr, rows};
  }
  const int64_t *first = cell.pointer<const int64_t>();
  auto route = std::make_shared<const std::vector<int64_t>>(first, first + rows);
  uint64_t needed = 0;
  for (const int64_t row : *route) {
    needed = std::max(needed, row < 0 ? UINT64_MAX : uint64_t(row) + 1);
  }
  return {std::move(route), needed};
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

// Each column is (its parts, the number of its route, None or the dtype of its batches). Each route
// is None or an address.
ts_new ts_dataset_from_columns(ts_request request, ts_request route_cells, size_t rows,
                               int fix_sizes) {
  return guarded([&] {
    const auto routes =
        c10::fmap(Cell(route_cells).items(), [&](Cell cell) { return read_route(cell, rows); });
    const auto read_part = [&](Cell cell) {
      return cell.tag() == TS_TENSOR ? torch_part(at::Tensor(cell.tensor()), fix_sizes)
                                     : numpy_part(cell);
    };
    auto columns = std::make_shared<std::vector<Column>>();
    for (Cell cell : Cell(request)) {
      const std::vector<Cell> fields = cell.items();
      const auto &[route, needed_rows] = routes.at(fields[1].integer());
      const auto dtype =
          fields[2].tag() == TS_NONE ? std::nullopt : std::optional(fields[2].dtype());
      const Column &column =
          columns->emplace_back(c10::fmap(fields[0].items(), read_part), route, dtype);
      if (uint64_t(column.rows()) < needed_rows) {
        fail(TS_INDEX_ERROR, "an index is out of range for a column of ", column.rows(), " rows");
      }
    }
    return std::make_unique<ColumnDataset>(std::move(columns), rows);
  });
}
