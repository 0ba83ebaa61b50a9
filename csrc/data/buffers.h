// Batch tensors whose memory is used again once nothing refers to it.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

namespace torchshim {

// Fresh memory costs a page fault for every 4 KiB, which takes longer than filling it.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
public:
  BufferPool(size_t buffer_bytes, size_t max_spares)
      : bytes_(buffer_bytes), max_spares_(max_spares) {}
  ~BufferPool();

  // An ordinary CPU tensor of at most `buffer_bytes`, with a storage of its own.
  at::TensorBase tensor(c10::IntArrayRef shape, c10::ScalarType dtype, size_t bytes);

private:
  struct Header;
  static void give_back(void *header);

  const size_t bytes_, max_spares_;
  std::mutex mutex_; // only used with try_lock, so it cannot block a forked child
  std::vector<Header *> spares_;
};

} // namespace torchshim
