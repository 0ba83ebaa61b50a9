#include "buffers.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

namespace torchshim {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

// Huge pages make a large batch quicker both to fill and to read. The kernel may decline.
void *allocate(size_t bytes) {
  void *memory = c10::alloc_cpu(bytes);
  const auto start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) {
    madvise(reinterpret_cast<void *>(first), end - first, MADV_HUGEPAGE);
  }
  return memory;
}

} // namespace

// Precedes the data, which keeps torch's 64-byte alignment.
struct alignas(64) BufferPool::Header {
  std::weak_ptr<BufferPool> pool;

  void free() {
    this->~Header();
    c10::free_cpu(this);
  }
};

BufferPool::~BufferPool() {
  for (Header *spare : spares_) {
    spare->free();
  }
}

void BufferPool::give_back(void *context) {
  auto *header = static_cast<Header *>(context);
  if (const auto pool = header->pool.lock()) {
    std::unique_lock lock(pool->mutex_, std::try_to_lock);
    if (lock && pool->spares_.size() < pool->max_spares_) {
      pool->spares_.push_back(header);
      return;
    }
  }
  header->free();
}

at::TensorBase BufferPool::tensor(c10::IntArrayRef shape, c10::ScalarType dtype, size_t bytes) {
  Header *header = nullptr;
  if (std::unique_lock lock(mutex_, std::try_to_lock); lock && !spares_.empty()) {
    header = spares_.back();
    spares_.pop_back();
  }
  if (header == nullptr) {
    header = new (allocate(sizeof(Header) + bytes_)) Header{weak_from_this()};
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(header + 1, header, give_back, c10::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

} // namespace torchshim
