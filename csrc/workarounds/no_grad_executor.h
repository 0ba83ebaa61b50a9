// A function's own executor, once it has seen gradients, goes on recording them under no_grad. It
// also keeps the graph of its first run for good. So calls bypass it, and run on executors of ours.
#pragma once

#include <torch/csrc/jit/api/function_impl.h>

#include "jit/ir/ir.h"

namespace torchshim {

// Serves one function.
class ExecutorsByGradMode {
public:
  void run(jit::Function &function, jit::Stack &stack) {
    jit::GraphFunction *scripted = jit::tryToGraphFunction(function);
    scripted ? executor(*scripted).run(stack) : function.run(stack);
  }

private:
  jit::GraphExecutor &executor(jit::GraphFunction &function) {
    const std::shared_ptr<jit::Graph> graph = function.optimized_graph();
    std::lock_guard lock(mutex_);
    auto &executors = executors_[at::GradMode::is_enabled()];
    return executors.try_emplace(graph, graph, function.name()).first->second;
  }

  std::mutex mutex_;
  // By grad mode, and then by graph, of which a function has one for each autocast setting.
  std::unordered_map<std::shared_ptr<jit::Graph>, jit::GraphExecutor> executors_[2];
};

} // namespace torchshim
