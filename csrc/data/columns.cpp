#include "columns.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "pieces.h"

namespace torchshim {
namespace {

// Rows are gathered and then converted, in chunks small enough to stay in the cache.
constexpr size_t kStagedBytes = 24 << 10;

bool are_laid_out_alike(const Part &first, const Part &second) {
  const RowLayout &a = first.layout, &b = second.layout;
  return std::tie(a.run_bytes, a.grid_sizes, a.grid_strides, a.swap_bytes) ==
         std::tie(b.run_bytes, b.grid_sizes, b.grid_strides, b.swap_bytes);
}

bool have_like_rows(const Part &a, const Part &b) {
  return a.dtype == b.dtype && a.needs_operator == b.needs_operator &&
         std::equal(a.sizes.begin() + 1, a.sizes.end(), b.sizes.begin() + 1, b.sizes.end());
}

at::Tensor index_on(at::Device device, c10::IntArrayRef rows) {
  // A copy to a GPU from memory that is not pinned would wait for all work on the stream.
  const at::Tensor index = at::empty({int64_t(rows.size())},
                                     at::TensorOptions(at::kLong).pinned_memory(device.is_cuda()));
  std::ranges::copy(rows, index.data_ptr<int64_t>());
  return index.to(device, /*non_blocking=*/device.is_cuda());
}

at::Tensor rows_of(const at::Tensor &tensor, c10::IntArrayRef rows) {
  return tensor.index_select(0, index_on(tensor.device(), rows));
}

} // namespace

bool Part::is_current() const {
  if (original.expired()) {
    return !tensor.defined(); // a NumPy array has no original
  }
  // Locking the pointer would take the GIL. The caller holds the tensor.
  const c10::TensorImpl &now = *original._unsafe_get_target(),
                        &then = *tensor.unsafeGetTensorImpl();
  return now.unsafe_storage().is_alias_of(then.unsafe_storage()) && now.dtype() == then.dtype() &&
         now.storage_offset() == then.storage_offset() && now.sizes() == then.sizes() &&
         now.strides() == then.strides() && !now.requires_grad();
}

Column::Column(std::vector<Part> parts, Route route, std::optional<c10::ScalarType> dtype)
    : parts_(std::move(parts)), route_(std::move(route)),
      dtype_(dtype.value_or(parts_.at(0).dtype)),
      row_items_(front().layout.row_bytes / c10::elementSize(front().dtype)),
      by_address_(front().layout) {
  if (dtype_ != front().dtype) {
    convert_ = conversion(front().dtype, dtype_);
  }
  by_address_->row_stride = 1;
  for (const Part &part : parts_) {
    if (!have_like_rows(part, front())) {
      fail(TS_VALUE_ERROR, "the parts of a column differ in their dtype, shape or device");
    }
    if (!are_laid_out_alike(part, front())) {
      by_address_.reset();
    }
    starts_.push_back(starts_.back() + part.sizes[0]);
  }
}

// A binary search without branches, since shuffled rows would defeat their prediction.
size_t Column::part_of(int64_t row) const {
  size_t first = 0;
  for (size_t count = parts_.size(); count > 1; count -= count / 2) {
    first += size_t(starts_[first + count / 2] <= row) * (count / 2);
  }
  return first;
}

std::vector<const char *> Column::bases() const {
  return c10::fmap(parts_, [](const Part &part) { return part.base(); });
}

void Column::gather(const std::vector<const char *> &bases, const int64_t *rows, size_t count,
                    char *out, size_t batch_bytes) const {
  if (convert_ == nullptr) {
    return copy(bases, rows, count, out, batch_bytes);
  }
  const RowLayout &layout = front().layout;
  const size_t together = kStagedBytes / std::max<size_t>(layout.row_bytes, 1) + 1;
  const std::unique_ptr<char[]> staged(new char[std::min(together, count) * layout.row_bytes]);
  for (size_t done = 0; done < count; done += together) {
    const size_t length = std::min(together, count - done);
    copy(bases, rows + done, length, staged.get(), 0);
    convert_(staged.get(), out + done * row_bytes(), length * row_items_);
  }
}

void Column::copy(const std::vector<const char *> &bases, const int64_t *rows, size_t count,
                  char *out, size_t batch_bytes) const {
  if (parts_.size() == 1) {
    return gather_rows(front().layout, bases[0], rows, count, out, batch_bytes);
  }
  int64_t places[Pieces::kMaxRows + kIndexSlack];
  if (by_address_) {
    for (size_t i = 0; i < count + kIndexSlack; ++i) {
      const size_t part = part_of(rows[i]);
      const int64_t distance = intptr_t(bases[part]) - intptr_t(bases[0]);
      places[i] = distance + (rows[i] - starts_[part]) * parts_[part].layout.row_stride;
    }
    return gather_rows(*by_address_, bases[0], places, count, out, batch_bytes);
  }
  for (size_t i = 0; i < count; ++i, out += front().layout.row_bytes) {
    const size_t part = part_of(rows[i]);
    std::fill_n(places, 1 + kIndexSlack, rows[i] - starts_[part]);
    gather_rows(parts_[part].layout, bases[part], places, 1, out, batch_bytes);
  }
}

at::Tensor Column::select(c10::IntArrayRef rows) const {
  if (parts_.size() == 1) {
    return rows_of(front().tensor, rows);
  }
  // Select each part's rows separately, concatenate them, and then restore the batch's order.
  std::vector<std::vector<int64_t>> wanted(parts_.size());
  std::vector<int64_t> order;
  for (const int64_t row : rows) {
    const size_t part = part_of(row);
    order.push_back(wanted[part].size());
    wanted[part].push_back(row - starts_[part]);
  }
  std::vector<at::Tensor> selected;
  std::vector<int64_t> offsets{0};
  for (size_t part = 0; part < parts_.size(); ++part) {
    if (!wanted[part].empty()) {
      selected.push_back(rows_of(parts_[part].tensor, wanted[part]));
    }
    offsets.push_back(offsets.back() + wanted[part].size());
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    order[i] += offsets[part_of(rows[i])];
  }
  return rows_of(at::cat(selected), order);
}

} // namespace torchshim
