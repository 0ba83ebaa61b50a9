// The columns of a TensorDataset.
#pragma once

#include "dataset.h"
#include "gather.h"
#include "tensor.h"

namespace torchshim {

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

using Columns = std::shared_ptr<const std::vector<Column>>;

std::shared_ptr<const BatchReader> column_reader(Columns columns, size_t rows,
                                                 const Batching &batching);

} // namespace torchshim
