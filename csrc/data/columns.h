// The columns of a dataset in memory.
#pragma once

#include "conversion.h"
#include "dataset.h"
#include "gather.h"
#include "tensor.h"

namespace torchshim {

// One of the user's arrays.
struct Part {
  // A torch tensor has a tensor, and a NumPy array an owner and an address.
  at::Tensor tensor;
  HostObject owner;
  const char *address = nullptr;
  // The user's own tensor, of which `tensor` is an alias.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original{
      at::TensorBase().getIntrusivePtr()};

  std::vector<int64_t> sizes;
  c10::ScalarType dtype;
  RowLayout layout;
  // On a GPU, sparse or lazily conjugated: torch's own index_select does the work.
  bool needs_operator = false;

  // False once the user has given their tensor other memory or another shape.
  bool is_current() const;

  // Read for each job, since share_memory_() moves a tensor's data.
  const char *base() const {
    if (!tensor.defined()) {
      return address;
    }
    require_backed(tensor);
    return static_cast<const char *>(tensor.const_data_ptr());
  }
};

// Where each row of a dataset lies in a column. Null means that row i is at position i.
using Route = std::shared_ptr<const std::vector<int64_t>>;

// Concatenated parts, as in ConcatDataset, read through a route, as in Subset. The member functions
// take rows to which the route has already been applied.
class Column {
public:
  // With a `dtype`, the numbers are converted to it.
  Column(std::vector<Part> parts, Route route, std::optional<c10::ScalarType> dtype);

  // These two describe the output, after any conversion.
  c10::ScalarType dtype() const { return dtype_; }
  size_t row_bytes() const { return row_items_ * c10::elementSize(dtype_); }

  const Part &front() const { return parts_.front(); }
  const Route &route() const { return route_; }
  int64_t rows() const { return starts_.back(); }
  bool needs_operator() const { return front().needs_operator; }
  bool is_current() const { return std::ranges::all_of(parts_, &Part::is_current); }

  // The address of each part, for `gather`.
  std::vector<const char *> bases() const;
  // As gather_rows, for at most Pieces::kMaxRows rows.
  void gather(const std::vector<const char *> &bases, const int64_t *rows, size_t count, char *out,
              size_t batch_bytes) const;
  // For a column that needs an operator.
  at::Tensor select(c10::IntArrayRef rows) const;

private:
  size_t part_of(int64_t row) const;
  void copy(const std::vector<const char *> &bases, const int64_t *rows, size_t count, char *out,
            size_t batch_bytes) const;

  std::vector<Part> parts_;
  Route route_;
  c10::ScalarType dtype_;
  size_t row_items_;
  Conversion convert_ = nullptr;
  std::vector<int64_t> starts_{0}; // of each part, and then the end of the last
  // The layout for gathering by byte offsets from the first part. Set if all parts have one layout.
  std::optional<RowLayout> by_address_;
};

using Columns = std::shared_ptr<const std::vector<Column>>;

std::shared_ptr<const BatchReader> column_reader(Columns columns, size_t rows,
                                                 const Batching &batching);

} // namespace torchshim
