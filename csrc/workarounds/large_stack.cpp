#include "large_stack.h"

#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <ucontext.h>

#include "jit/ir/ir.h"

// AddressSanitizer must know which stack is in use, or it misreads what an exception has unwound.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#define TS_TELL_SANITIZER(call) __sanitizer_##call
#else
#define TS_TELL_SANITIZER(call)
#endif

namespace torchshim {
namespace {

constexpr size_t kMaxNodesOnOwnStack = 2000;
constexpr size_t kStackBytesPerNode = 4096;
constexpr size_t kUsualStackBytes = 8 << 20;
// As wide as the kernel's own gap, so that a large frame cannot step over it.
constexpr size_t kGuardBytes = 1 << 20;

struct StackTask {
  c10::function_ref<void()> body;
  std::exception_ptr error;
};
thread_local StackTask *starting_task = nullptr;

void run_starting_task() {
  StackTask &task = *starting_task;
  [[maybe_unused]] const void *caller_stack;
  [[maybe_unused]] size_t caller_bytes;
  TS_TELL_SANITIZER(finish_switch_fiber(nullptr, &caller_stack, &caller_bytes));
  try {
    task.body();
  } catch (...) {
    task.error = std::current_exception();
  }
  TS_TELL_SANITIZER(start_switch_fiber(nullptr, caller_stack, caller_bytes));
}

} // namespace

size_t expanded_size(jit::Block *block) {
  size_t nodes = 0;
  for_each_node(block, [&](jit::Node *node) {
    const bool calls =
        node->kind() == c10::prim::CallMethod || node->kind() == c10::prim::CallFunction;
    const jit::GraphFunction *callee = calls ? jit::tryToGraphFunction(node) : nullptr;
    nodes += callee ? expanded_size(callee->graph()->block()) : 1;
  });
  return nodes;
}

// Another thread would lack this one's grad mode, dispatch modes and locks, so the stack is
// switched.
void with_stack_for(size_t nodes, c10::function_ref<void()> body) {
  if (nodes <= kMaxNodesOnOwnStack) {
    return body();
  }
  const size_t bytes = kUsualStackBytes + nodes * kStackBytesPerNode;
  void *guard = mmap(nullptr, kGuardBytes + bytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (guard == MAP_FAILED) {
    throw std::bad_alloc();
  }
  const auto unmap = c10::make_scope_exit([&] { munmap(guard, kGuardBytes + bytes); });
  // The stack grows down, so an overflow faults in the guard instead of overwriting other memory.
  void *stack = static_cast<char *>(guard) + kGuardBytes;
  if (mprotect(stack, bytes, PROT_READ | PROT_WRITE) != 0) {
    throw std::bad_alloc();
  }
  StackTask task{body, nullptr};
  ucontext_t caller, callee;
  getcontext(&callee);
  callee.uc_stack.ss_sp = stack;
  callee.uc_stack.ss_size = bytes;
  callee.uc_link = &caller;
  makecontext(&callee, run_starting_task, 0);
  starting_task = &task;
  [[maybe_unused]] void *sanitizer_frames;
  TS_TELL_SANITIZER(start_switch_fiber(&sanitizer_frames, stack, bytes));
  swapcontext(&caller, &callee);
  TS_TELL_SANITIZER(finish_switch_fiber(sanitizer_frames, nullptr, nullptr));
  starting_task = nullptr;
  if (task.error) {
    std::rethrow_exception(task.error);
  }
}

} // namespace torchshim
