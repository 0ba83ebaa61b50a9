// Torch has one default generator for the whole process, so seeding it would disturb other threads.
// Instead, a dispatcher fallback hands a private generator to each CPU operator that was given
// none. It needs a dispatch key that a thread can switch on for itself, and that no operator has a
// kernel for. Only the key that torch keeps for its own tests is like that.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/library.h>

#include "cells.h"

using namespace torchshim;

namespace {

constexpr c10::DispatchKey kGeneratorKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Stored as debug info, so that the generator also reaches the tasks that TorchScript forks.
c10::DebugInfoKind generator_info_kind() { return c10::DebugInfoKind::TEST_INFO_2; }

struct PrivateGenerator : c10::DebugInfoBase {
  explicit PrivateGenerator(uint64_t seed) : generator(at::detail::createCPUGenerator(seed)) {}
  const at::Generator generator;
  std::atomic<bool> was_used = false;
};

// The generator argument that is None, or null. An operator that takes a device is skipped, because
// it calls one that does not, which gets the generator then.
c10::IValue *missing_generator(const c10::FunctionSchema &schema, torch::jit::Stack &stack) {
  const auto &arguments = schema.arguments();
  c10::IValue *missing = nullptr;
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue &given = torch::jit::peek(stack, i, arguments.size());
    const auto *optional = arguments[i].type()->castRaw<c10::OptionalType>();
    const c10::TypeKind kind =
        optional ? optional->getElementType()->kind() : c10::TypeKind::AnyType;
    if (kind == c10::TypeKind::DeviceObjType) {
      return nullptr;
    }
    if (kind == c10::TypeKind::GeneratorType && given.isNone()) {
      missing = &given;
    }
  }
  return missing;
}

void supply_generator(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                      torch::jit::Stack *stack) {
  auto *own =
      dynamic_cast<PrivateGenerator *>(c10::ThreadLocalDebugInfo::get(generator_info_kind()));
  if (own && keys.highestBackendKey() == c10::BackendComponent::CPUBit) {
    if (c10::IValue *missing = missing_generator(op.schema(), *stack)) {
      *missing = own->generator;
      own->was_used = true;
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGeneratorKey),
                     stack);
}

void register_generator_fallback() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Never freed: that would remove the fallback while other threads may still run at exit.
    auto *library =
        new torch::Library(torch::Library::IMPL, "_", kGeneratorKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&supply_generator>());
  });
}

} // namespace

// Calls a Python function. Returns (its result, whether it used the generator).
ts_reply ts_call_with_private_generator(ts_request function, uint64_t seed) {
  return replying([&](Reply &reply) {
    register_generator_fallback();
    const auto own = std::make_shared<PrivateGenerator>(seed);
    c10::DebugInfoGuard info(generator_info_kind(), own);
    c10::impl::IncludeDispatchKeyGuard key(kGeneratorKey);
    HostObject result = call_host(Cell(function).host_object(), std::move(Reply().tuple()));
    reply.tuple(std::move(result), own->was_used.load());
  });
}
