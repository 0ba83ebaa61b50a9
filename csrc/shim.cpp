// The core: failures, the link to the interpreter and live counts.
#include <c10/util/Backtrace.h>
#include <c10/util/Exception.h>
#include <cxxabi.h>
#include <pthread.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "cells.h"

namespace torchshim {
namespace {

#define TS_NAME(name) #name,
constexpr std::array kKindNames{TS_KINDS(TS_NAME)};
#undef TS_NAME

std::array<std::atomic<int64_t>, kKindNames.size()> live_counts;
const ts_host *attached_host = nullptr;
HostObject *host_warn = nullptr; // never freed: it would outlive the interpreter
unsigned forks = 0;

// A finalizing interpreter ends other threads by unwinding them. That would abort the process at
// the first noexcept frame, so they sleep until it exits.
[[noreturn]] void park_thread() {
  while (true) {
    pause();
  }
}

template <typename Call> auto parking_at_exit(Call &&call) {
  try {
    return call();
  } catch (abi::__forced_unwind &) {
    park_thread();
  }
}

HostObject own_host_object(void *object) {
  return HostObject(object, [](void *dying) {
    if (Gil gil; gil) {
      parking_at_exit([&] { host().release(dying); });
    }
  });
}

template <typename Detail> ts_status failure(ts_error kind, std::string message, Detail detail) {
  return -Reply().tuple(static_cast<int>(kind), std::move(message), std::move(detail)).send();
}

// When Python code fails inside an operator, as a tensor subclass may, torch leaves its error set.
void rethrow_pending_host_error() {
  if (Gil gil; gil) {
    if (void *exception = host().take_exception()) {
      throw HostError(own_host_object(exception));
    }
  }
}

ts_status describe_exception() {
  try {
    if (std::current_exception()) { // null for the forced unwinding of a thread
      rethrow_pending_host_error();
    }
    throw;
  } catch (abi::__forced_unwind &) {
    park_thread();
  } catch (const Error &error) {
    return failure(error.kind, error.what(), std::string());
  } catch (const HostError &error) {
    return failure(TS_HOST_ERROR, error.what(), error.exception);
  } catch (const std::bad_alloc &) {
    return failure(TS_MEMORY_ERROR, "libtorch ran out of memory", std::string());
  } catch (const torch::jit::JITException &error) {
    return failure(TS_RAISED_BY_SCRIPT, brief(error), c10::get_backtrace());
  } catch (const c10::Error &error) {
    return failure(TS_TORCH_ERROR, brief(error), std::string(error.what()));
  } catch (const std::exception &error) {
    return failure(TS_TORCH_ERROR, brief(error), c10::get_backtrace());
  } catch (...) {
    return failure(TS_TORCH_ERROR, "libtorch threw an unknown exception", c10::get_backtrace());
  }
}

} // namespace

ts_status report_exception() noexcept {
  try {
    return describe_exception();
  } catch (const std::exception &) {
    return -1; // no memory even for the message
  }
}

std::string brief(const std::exception &error) {
  const auto *from_c10 = dynamic_cast<const c10::Error *>(&error);
  std::string message = from_c10 ? from_c10->what_without_backtrace() : error.what();
  message.erase(std::min(message.find("\nException raised from "), message.size()));
  const size_t assertion = message.find("INTERNAL ASSERT FAILED");
  const std::string_view plea = "please report a bug to PyTorch.";
  if (const size_t end = message.find(plea, assertion); end != std::string::npos) {
    message.replace(assertion, end + plea.size() - assertion,
                    "does not hold: a node or value is probably not what its graph declares.");
  }
  message.erase(message.find_last_not_of(" \n") + 1);
  return message.erase(0, message.find_first_not_of(" \n"));
}

const ts_host &host() { return *attached_host; }

Gil::Gil() : held_(host().is_running()) {
  if (held_) {
    token_ = parking_at_exit(host().lock);
  }
}

Gil::~Gil() {
  if (held_) {
    host().unlock(token_);
  }
}

void Gil::require_held() const {
  if (!held_) {
    fail(TS_CLOSED_ERROR, "the interpreter is shutting down");
  }
}

HostObject retain_host_object(void *object) {
  Gil gil;
  gil.require_held();
  host().retain(object);
  return own_host_object(object);
}

HostObject call_host(const HostObject &callable, Reply arguments) {
  Gil gil;
  gil.require_held();
  int failed = 0;
  HostObject result = own_host_object(
      parking_at_exit([&] { return host().call(callable.get(), arguments.send(), &failed); }));
  if (failed) {
    throw HostError(std::move(result));
  }
  return result;
}

void warn_host(const std::string &message) {
  call_host(*host_warn, std::move(Reply().tuple(message)));
}

unsigned fork_depth() { return forks; }

const char *kind_name(Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }

Handle::Handle(Kind kind, const void *address) : kind(kind), address(address) {
  ++live_counts[static_cast<size_t>(kind)];
}

Handle::~Handle() { --live_counts[static_cast<size_t>(kind)]; }

} // namespace torchshim

using namespace torchshim;

ts_status ts_attach(const ts_host *host, ts_request warn) {
  return guarded([&] {
    attached_host = host;
    host_warn = new HostObject(Cell(warn).host_object());
    pthread_atfork(nullptr, nullptr, [] { ++forks; });
  });
}

ts_status ts_release(void *handle) {
  return guarded([&] { delete static_cast<Handle *>(handle); });
}

ts_status ts_address(void *pointer) {
  return guarded([&] {
    const Handle &handle = deref(static_cast<Handle *>(pointer));
    handle.require_alive();
    return reinterpret_cast<int64_t>(handle.address);
  });
}

ts_reply ts_identity(void *handle) {
  return replying([&](Reply &reply) {
    const auto [object, part] = deref(static_cast<Handle *>(handle)).identity();
    reply.tuple(reinterpret_cast<int64_t>(object), reinterpret_cast<int64_t>(part));
  });
}

ts_reply ts_live_handles(void) {
  return replying([](Reply &reply) {
    reply.open(TS_DICT, 2 * kKindNames.size());
    for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
      reply.add(std::string(kKindNames[kind])).add(live_counts[kind].load());
    }
  });
}
