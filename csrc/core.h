// What every entry point uses: errors, the host interpreter and handles.
#pragma once

#include <c10/util/StringUtil.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "torchshim.h"
#include "workarounds/old_libstdcxx.h"

namespace torchshim {

struct Error : std::runtime_error {
  Error(ts_error kind, const std::string &message) : std::runtime_error(message), kind(kind) {}
  ts_error kind;
};

template <typename... Parts> [[noreturn]] void fail(ts_error kind, const Parts &...parts) {
  throw Error(kind, c10::str(parts...));
}

// An exception's message without the C++ stack that c10 appends.
std::string brief(const std::exception &error);

const ts_host &host();

// Holds the GIL, unless the interpreter is gone. cffi releases it around every call, so locking a
// mutex and then taking the GIL cannot deadlock: no thread that holds the GIL waits for that mutex.
class Gil {
public:
  Gil();
  ~Gil();
  Gil(const Gil &) = delete;
  Gil &operator=(const Gil &) = delete;
  explicit operator bool() const { return held_; }
  void require_held() const;

private:
  bool held_;
  int token_ = 0;
};

// Shares an object that may hold Python nodes, which must be freed under the GIL.
template <typename T> std::shared_ptr<T> freed_under_gil(T *object) {
  return std::shared_ptr<T>(object, [](T *dying) {
    if (Gil gil; gil) {
      delete dying;
    }
  });
}

// A reference to a Python object that any thread may drop.
using HostObject = std::shared_ptr<void>;
HostObject retain_host_object(void *object);

// An exception from Python code, on its way back to Python.
struct HostError : std::exception {
  explicit HostError(HostObject exception) : exception(std::move(exception)) {}
  const char *what() const noexcept override { return "a Python callback raised an exception"; }
  HostObject exception;
};

class Reply;
HostObject call_host(const HostObject &callable, Reply arguments);
void warn_host(const std::string &message);

// How many forks lie between the process that loaded the shim and this one.
unsigned fork_depth();

// The Python class of each handle.
// clang-format off
#define TS_KINDS(_)                                                                              \
  _(Tensor) _(DDPLoggingData) _(Graph) _(Node) _(Value) _(Block) _(TracingState) _(Activation)   \
  _(TracingSession) _(Code) _(ExecutionPlan) _(Object) _(Module) _(ClassType) _(Method)          \
  _(ModulePolicy) _(ParameterPolicy) _(BufferPolicy) _(AttributePolicy) _(SlotCursor)            \
  _(DistributedRandomSampler) _(ElasticSampler) _(DataLoaderOptions) _(TensorDataset)            \
  _(UsageQueue) _(PythonDataset) _(Gatherer) _(ImagePass) _(DistributedRandomTensorDataLoader)
// clang-format on

enum class Kind {
#define TS_ENUMERATOR(name) name,
  TS_KINDS(TS_ENUMERATOR)
#undef TS_ENUMERATOR
};

const char *kind_name(Kind kind);

// The base of every opaque struct. It owns a reference to the object at `address`.
struct Handle {
  Handle(Kind kind, const void *address);
  virtual ~Handle();
  Handle(const Handle &) = delete;
  Handle &operator=(const Handle &) = delete;

  // Handles are equal if their identities are. An identity is not reused while its handle lives.
  using Identity = std::pair<const void *, const void *>;
  virtual Identity identity() const { return {address, nullptr}; }
  // Raises if the object has been freed while its handle lives, as a graph's node can be.
  virtual void require_alive() const {}

  const Kind kind;
  const void *address;
};

// Python passes null for a handle that was closed.
template <typename H> H &deref(H *handle) {
  if (handle == nullptr) {
    throw Error(TS_CLOSED_ERROR, "the handle is closed");
  }
  return *handle;
}

} // namespace torchshim
