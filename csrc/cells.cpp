#include "cells.h"

#include <ATen/dlpack.h>

#include <forward_list>

namespace torchshim {

at::TensorBase tensor_from_impl(uintptr_t impl) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::TensorBase(Pointer::reclaim_copy(reinterpret_cast<c10::TensorImpl *>(impl)));
}

std::string dtype_name(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

at::TensorBase Cell::tensor() const { return tensor_from_impl(words_[1]); }

c10::ScalarType Cell::dtype() const {
  const std::string name = text();
#define TS_MATCH_DTYPE(_, type)                                                                    \
  if (dtype_name(c10::ScalarType::type) == name) {                                                 \
    return c10::ScalarType::type;                                                                  \
  }
  AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(TS_MATCH_DTYPE)
#undef TS_MATCH_DTYPE
  fail(TS_TYPE_ERROR, "torch has no dtype '", name, "'");
}

std::vector<Cell> Cell::items() const {
  std::vector<Cell> found;
  for (Cell item : *this) {
    found.push_back(item);
  }
  return found;
}

std::vector<std::pair<Cell, Cell>> Cell::pairs() const {
  std::vector<std::pair<Cell, Cell>> found;
  for (Cell key = begin(); key != end(); key = key.end().end()) {
    found.emplace_back(key, key.end());
  }
  return found;
}

struct Reply::Message : ts_message {
  ~Message() {
    for (const ts_cell &cell : storage) {
      if (cell.tag == TS_HANDLE) {
        delete reinterpret_cast<Handle *>(cell.a);
      } else if (cell.tag == TS_DLPACK && cell.a != 0) {
        cell.b ? drop<DLManagedTensorVersioned>(cell.a) : drop<DLManagedTensor>(cell.a);
      }
    }
  }

  template <typename Managed> static void drop(int64_t address) {
    auto *managed = reinterpret_cast<Managed *>(address);
    managed->deleter(managed);
  }

  std::vector<ts_cell> storage;
  std::vector<at::TensorBase> tensors;
  std::forward_list<std::string> texts;
  std::vector<HostObject> objects;
};

Reply::Reply() : message_(std::make_unique<Message>()) {}
Reply::Reply(Reply &&) noexcept = default;
Reply::~Reply() = default;

Reply &Reply::cell(ts_tag tag, int64_t a, int64_t b) {
  message_->storage.push_back({tag, a, b});
  return *this;
}

Reply &Reply::add(c10::complex<double> number) {
  return cell(TS_COMPLEX, std::bit_cast<int64_t>(number.real()),
              std::bit_cast<int64_t>(number.imag()));
}

Reply &Reply::add(std::string text) {
  const std::string &kept = message_->texts.emplace_front(std::move(text));
  return cell(TS_STR, reinterpret_cast<int64_t>(kept.data()), kept.size());
}

Reply &Reply::add(at::TensorBase tensor) {
  if (!tensor.defined()) {
    return none();
  }
  const auto &kept = message_->tensors.emplace_back(std::move(tensor));
  return cell(TS_TENSOR, reinterpret_cast<int64_t>(kept.unsafeGetTensorImpl()));
}

Reply &Reply::add(HostObject object) {
  const auto &kept = message_->objects.emplace_back(std::move(object));
  return cell(TS_HOST_OBJECT, reinterpret_cast<int64_t>(kept.get()));
}

Reply &Reply::add_handle(std::unique_ptr<Handle> handle) {
  cell(TS_HANDLE, reinterpret_cast<int64_t>(handle.get()),
       reinterpret_cast<int64_t>(kind_name(handle->kind)));
  handle.release();
  return *this;
}

ts_reply Reply::send() {
  // The vector of tensors no longer grows, so their addresses can be stored now.
  const at::TensorBase *tensor = message_->tensors.data();
  for (ts_cell &cell : message_->storage) {
    if (cell.tag == TS_TENSOR) {
      cell.b = reinterpret_cast<int64_t>(tensor++);
    }
  }
  message_->cells = message_->storage.data();
  message_->release = [](ts_message *message) { delete static_cast<Message *>(message); };
  return reinterpret_cast<ts_reply>(static_cast<ts_message *>(message_.release()));
}

ts_reply replying(c10::function_ref<void(Reply &)> body) noexcept {
  return guarded([&] {
    Reply reply;
    body(reply);
    return reply.send();
  });
}

} // namespace torchshim
