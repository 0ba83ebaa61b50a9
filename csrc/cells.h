// Compound values on their way in (Cell) and out (Reply), and the guard around each entry point.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/FunctionRef.h>

#include <bit>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core.h"

namespace torchshim {

// One value of a request. Iterating a container gives its items.
class Cell {
public:
  Cell(ts_request words) : words_(words) {}

  ts_tag tag() const { return static_cast<ts_tag>(words_[0]); }
  bool is_sequence() const { return tag() == TS_TUPLE || tag() == TS_LIST; }
  bool is_container() const { return is_sequence() || tag() == TS_DICT || tag() == TS_INSTANCE; }
  int64_t integer() const {
    // During a trace a tensor's sizes are tensors, whose address must not pass for a number.
    if (tag() != TS_INT && tag() != TS_BOOL) {
      fail(TS_TYPE_ERROR, "expected an int");
    }
    return words_[1];
  }
  double real() const { return std::bit_cast<double>(words_[1]); }
  double imaginary() const { return std::bit_cast<double>(words_[2]); }
  std::string_view bytes() const { return {pointer<const char>(), static_cast<size_t>(words_[2])}; }
  std::string text() const { return std::string(bytes()); }
  at::TensorBase tensor() const;
  c10::ScalarType dtype() const;
  HostObject host_object() const { return retain_host_object(pointer<void>()); }
  Handle &handle() const { return deref(pointer<Handle>()); }
  template <typename T> T *pointer() const { return reinterpret_cast<T *>(words_[1]); }

  size_t size() const { return words_[1]; }
  Cell begin() const { return words_ + kWords; }
  Cell end() const { return words_ + kWords * (1 + (is_container() ? words_[2] : 0)); }
  Cell operator*() const { return *this; }
  Cell &operator++() { return *this = end(); }
  bool operator==(const Cell &) const = default;
  std::vector<Cell> items() const;
  std::vector<std::pair<Cell, Cell>> pairs() const;

private:
  static constexpr int64_t kWords = sizeof(ts_cell) / sizeof(int64_t);
  ts_request words_;
};

at::TensorBase tensor_from_impl(uintptr_t impl);
std::string dtype_name(c10::ScalarType dtype);

// Builds one value for Python and owns all that it refers to.
class Reply {
public:
  Reply();
  Reply(Reply &&) noexcept;
  ~Reply();

  Reply &none() { return cell(TS_NONE); }
  Reply &open(ts_tag container, size_t items) { return cell(container, items); }
  Reply &cell(ts_tag tag, int64_t a = 0, int64_t b = 0);

  template <typename T>
    requires std::is_integral_v<T>
  Reply &add(T number) {
    return cell(std::is_same_v<T, bool> ? TS_BOOL : TS_INT, number);
  }
  Reply &add(double number) { return cell(TS_FLOAT, std::bit_cast<int64_t>(number)); }
  Reply &add(c10::complex<double> number);
  Reply &add(std::string text);
  Reply &add(at::TensorBase tensor);
  Reply &add(HostObject object);
  template <typename H> Reply &add(std::unique_ptr<H> handle) {
    return add_handle(std::move(handle));
  }

  template <typename... Items> Reply &tuple(Items &&...items) {
    open(TS_TUPLE, sizeof...(items));
    (add(std::forward<Items>(items)), ...);
    return *this;
  }
  template <typename Range> Reply &all(ts_tag container, const Range &items) {
    open(container, items.size());
    for (const auto &item : items) {
      add(item);
    }
    return *this;
  }

  ts_reply send();

private:
  Reply &add_handle(std::unique_ptr<Handle> handle);
  struct Message;
  std::unique_ptr<Message> message_;
};

// Turns the exception being handled into a failure status.
ts_status report_exception() noexcept;

// Runs the body of an entry point, which returns nothing, an integer or a new handle.
template <typename Body> int64_t guarded(Body &&body) noexcept {
  using Result = std::invoke_result_t<Body>;
  try {
    if constexpr (std::is_void_v<Result>) {
      body();
      return 0;
    } else if constexpr (std::is_integral_v<Result>) {
      return body();
    } else {
      return reinterpret_cast<int64_t>(static_cast<Handle *>(body().release()));
    }
  } catch (...) {
    return report_exception();
  }
}

// Runs the body of an entry point that writes a reply.
ts_reply replying(c10::function_ref<void(Reply &)> body) noexcept;

} // namespace torchshim
