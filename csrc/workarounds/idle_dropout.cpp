#include "idle_dropout.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "current_state.h"
#include "tensor.h"

namespace torchshim {
namespace {

constexpr c10::DispatchKey kDropoutKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// The arguments are the input, the rate and whether to train.
void dropout_on_view(const c10::OperatorHandle &op, c10::DispatchKeySet keys, jit::Stack *stack) {
  c10::IValue &input = jit::peek(*stack, 0, 3);
  const auto state = jit::tracer::getTracingState();
  if (state && !stack->back().toBool() && state->hasValue(input) &&
      has_plain_memory(input.toTensor())) {
    jit::Value *value = state->getValue(input);
    Untraced untraced;
    input = input.toTensor().alias();
    state->setValue(input, value);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDropoutKey),
                     stack);
}

void register_dropout_kernels() {
  // Never freed: that would remove the kernels while other threads may still run at exit.
  auto *others = new torch::Library(torch::Library::IMPL, "_", kDropoutKey, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFallthrough());
  auto *aten = new torch::Library(torch::Library::IMPL, "aten", kDropoutKey, __FILE__, __LINE__);
  for (const char *name :
       {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}) {
    aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&dropout_on_view>());
  }
}

} // namespace

void set_dropout_distinct(bool on) {
  if (on) {
    static std::once_flag once;
    std::call_once(once, register_dropout_kernels);
  }
  c10::impl::tls_set_dispatch_key_included(kDropoutKey, on);
}

} // namespace torchshim
