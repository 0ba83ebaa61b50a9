// A function's own executor, once it has seen gradients, goes on recording them under no_grad. So
// calls without gradients bypass it, and run on an executor of ours.
#pragma once

#include <torch/csrc/jit/api/function_impl.h>

#include "jit/ir/ir.h"

namespace torchshim {

// Serves one function.
class ExecutorsByGradMode {
public:
  void run(jit::Function &function, jit::Stack &stack) {
    jit::GraphFunction *scripted = jit::tryToGraphFunction(function);
    if (scripted == nullptr || at::GradMode::is_enabled()) {
      return function.run(stack);
    }
    no_grad_executor(*scripted).run(stack);
  }

private:
  jit::GraphExecutor &no_grad_executor(jit::GraphFunction &function) {
    const std::shared_ptr<jit::Graph> graph = function.optimized_graph();
    std::lock_guard lock(mutex_);
    return executors_.try_emplace(graph, graph, function.name()).first->second;
  }

  std::mutex mutex_;
  // By graph, of which a function has one for each autocast setting.
  std::unordered_map<std::shared_ptr<jit::Graph>, jit::GraphExecutor> executors_;
};

} // namespace torchshim
