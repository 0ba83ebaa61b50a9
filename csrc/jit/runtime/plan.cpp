// torch::jit::Code and torch::jit::ExecutionPlan.
#include <torch/csrc/jit/passes/common_subexpression_elimination.h>
#include <torch/csrc/jit/passes/constant_pooling.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/peephole.h>
#include <torch/csrc/jit/passes/shape_analysis.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/instruction.h>

#include "call.h"
#include "ivalue.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"
#include "workarounds/large_stack.h"

using namespace torchshim;

// Immutable. Its graph is never handed out, because the compiled code points into it.
struct Compiled {
  Compiled(GraphRef graph, std::string function_name)
      : owned(std::move(graph)), name(std::move(function_name)), effects(*owned->graph),
        plan(owned->graph, name) {}
  const GraphRef owned;
  const std::string name;
  const Effects effects;
  const jit::ExecutionPlan plan;
};

namespace {

void optimize_graph(std::shared_ptr<jit::Graph> graph) {
  jit::Inline(*graph);
  // A plan takes any shape, so the shapes of a trace must not be folded in.
  jit::EraseShapeInformation(graph);
  jit::ConstantPropagation(graph);
  jit::PeepholeOptimize(graph, /*disable_shape_peepholes=*/true);
  jit::ConstantPooling(graph);
  jit::EliminateCommonSubexpression(graph);
  jit::EliminateDeadCode(graph);
}

std::string opcode_name(jit::OpCode op) {
#define TS_OPCODE_NAME(name, _) #name,
  static constexpr const char *names[] = {FORALL_OPCODES(TS_OPCODE_NAME)};
#undef TS_OPCODE_NAME
  return names[op];
}

std::string operator_name(const jit::Node *node) {
  const c10::FunctionSchema *schema = node->maybeSchema();
  std::string name = node->kind().toQualString();
  if (schema && !schema->overload_name().empty()) {
    return name + "." + schema->overload_name();
  }
  return node->hasAttribute(c10::attr::name) &&
                 node->kindOf(c10::attr::name) == jit::AttributeKind::s
             ? name + "[" + node->s(c10::attr::name) + "]"
             : name;
}

} // namespace

struct ts_code : Handle {
  explicit ts_code(std::shared_ptr<const Compiled> shared)
      : Handle(Kind::Code, &shared->plan.code), compiled(std::move(shared)) {}
  const std::shared_ptr<const Compiled> compiled;
};

struct ts_plan : Handle {
  ts_plan() : Handle(Kind::ExecutionPlan, &plan) {}

  std::mutex mutex;
  // Declared ahead of the plan, so that it drops the last reference, under the GIL.
  std::shared_ptr<const Compiled> compiled;
  jit::ExecutionPlan plan;
  std::optional<ObjectRef> self;
};

namespace {

bool takes_as_self(const Compiled *compiled, const ObjectRef &self) {
  if (compiled == nullptr) {
    return false;
  }
  const auto inputs = compiled->owned->graph->inputs();
  return !inputs.empty() && inputs[0]->type() == self.object->type();
}

void set_code(ts_plan &handle, std::shared_ptr<const Compiled> compiled) {
  std::optional<ObjectRef> unbound;
  std::lock_guard lock(handle.mutex);
  handle.plan = compiled ? compiled->plan : jit::ExecutionPlan();
  if (handle.self && !takes_as_self(compiled.get(), *handle.self)) {
    unbound.swap(handle.self);
  }
  handle.compiled.swap(compiled);
}

} // namespace

ts_new ts_code_new(ts_graph *graph, const char *name, size_t size, int optimize) {
  return guarded([&] {
    GraphRef owned = copy_graph(*deref(graph).owned);
    Untraced untraced;
    Gil gil;
    validate(*owned->graph);
    CheckedOperators checked;
    std::shared_ptr<const Compiled> compiled;
    with_stack_for(expanded_size(owned->graph->block()), [&] {
      if (optimize) {
        optimize_graph(owned->graph);
      }
      compiled = freed_under_gil(new Compiled(owned, {name, size}));
    });
    return std::make_unique<ts_code>(std::move(compiled));
  });
}

ts_status ts_code_num_inputs(ts_code *code) {
  return guarded([&] { return deref(code).compiled->plan.code.num_inputs(); });
}

ts_status ts_code_num_outputs(ts_code *code) {
  return guarded([&] { return deref(code).compiled->plan.code.num_outputs(); });
}

ts_status ts_code_register_size(ts_code *code) {
  return guarded([&] { return deref(code).compiled->plan.code.register_size(); });
}

ts_reply ts_code_name(ts_code *code) {
  return replying([&](Reply &reply) { reply.add(deref(code).compiled->name); });
}

ts_reply ts_code_graph(ts_code *code) {
  return replying([&](Reply &reply) {
    reply.add(std::make_unique<ts_graph>(copy_graph(*deref(code).compiled->owned)));
  });
}

ts_reply ts_code_constants(ts_code *code) {
  return replying([&](Reply &reply) {
    const auto &constants = deref(code).compiled->plan.code.constant_table();
    reply.open(TS_LIST, constants.size());
    for (const c10::IValue &constant : constants) {
      write_value(reply, constant, nullptr);
    }
  });
}

ts_reply ts_code_instructions(ts_code *handle) {
  return replying([&](Reply &reply) {
    const jit::Code &code = deref(handle).compiled->plan.code;
    std::lock_guard lock(handle->compiled->owned->mutex); // nodes cache their schemas
    reply.open(TS_LIST, code.instructions().size());
    for (size_t i = 0; i < code.instructions().size(); ++i) {
      const jit::Instruction &instruction = code.instructions()[i];
      const jit::Node *node = code.instructions_source().at(i);
      reply.open(TS_TUPLE, 5).add(opcode_name(instruction.op));
      reply.add(instruction.X).add(instruction.N).add(operator_name(node));
      write_source(reply, node);
    }
  });
}

ts_new ts_plan_new(void) {
  return guarded([] { return std::make_unique<ts_plan>(); });
}

ts_status ts_plan_is_set(ts_plan *handle) {
  return guarded([&] {
    std::lock_guard lock(deref(handle).mutex);
    return static_cast<bool>(handle->plan);
  });
}

ts_reply ts_plan_code(ts_plan *handle) {
  return replying([&](Reply &reply) {
    std::lock_guard lock(deref(handle).mutex);
    handle->compiled ? reply.add(std::make_unique<ts_code>(handle->compiled)) : reply.none();
  });
}

ts_status ts_plan_set_code(ts_plan *plan, ts_code *code) {
  return guarded([&] { set_code(deref(plan), deref(code).compiled); });
}

ts_status ts_plan_clear(ts_plan *plan) {
  return guarded([&] { set_code(deref(plan), nullptr); });
}

ts_status ts_plan_bind(ts_plan *handle, ts_object *self) {
  return guarded([&] {
    std::lock_guard lock(deref(handle).mutex);
    if (!takes_as_self(handle->compiled.get(), deref(self))) {
      fail(TS_TYPE_ERROR, "the plan's first input is not of this module's type");
    }
    handle->self = static_cast<const ObjectRef &>(*self);
  });
}

ts_reply ts_plan_run(ts_plan *handle, ts_request request) {
  return replying([&](Reply &reply) {
    Call call;
    Converter converter;
    std::shared_ptr<const Compiled> compiled;
    {
      std::lock_guard lock(deref(handle).mutex);
      compiled = handle->compiled;
      if (handle->self) {
        call.stack.emplace_back(handle->self->object);
        call.cells.emplace_back();
        converter.locks.push_back(handle->self->lock);
      }
    }
    if (!compiled) {
      fail(TS_VALUE_ERROR, "the plan is empty: set its graph or code first");
    }
    const auto inputs = compiled->owned->graph->inputs().slice(call.stack.size());
    if (Cell(request).size() != inputs.size()) {
      fail(TS_TYPE_ERROR, compiled->name, "() takes ", inputs.size(), " input(s), got ",
           Cell(request).size());
    }
    call.stack.reserve(inputs.size() + 8);
    const jit::Value *const *input = inputs.begin();
    for (Cell cell : Cell(request)) {
      call.stack.push_back(
          converter.convert(cell, (*input)->type(), "input", (*input)->debugName()));
      call.cells.emplace_back(cell);
      ++input;
    }
    call.locks = std::move(converter.locks);
    const auto run = [&](jit::Stack &stack) {
      // The functions that it calls are compiled on their first runs.
      with_stack_for(compiled->effects.nodes,
                     [&] { jit::InterpreterState(compiled->plan.code).run(stack); });
      if (stack.size() != compiled->plan.code.num_outputs()) {
        fail(TS_TORCH_ERROR, "the graph's types do not describe the values that it computed");
      }
    };
    perform(reply, std::move(call), compiled->effects, run, [&] { return compiled->owned; });
  });
}
