// Graphs and blocks.
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/irparser.h>

#include "ir.h"
#include "jit/runtime/ivalue.h"
#include "workarounds/current_state.h"

namespace torchshim {

void OwnedGraph::keep(const Units &more) {
  for (const auto &unit : more) {
    if (std::count(units.begin(), units.end(), unit) == 0) {
      units.push_back(unit);
    }
  }
}

GraphRef own_graph(std::shared_ptr<jit::Graph> graph, Units units) {
  GraphRef owned = freed_under_gil(new OwnedGraph);
  owned->graph = std::move(graph);
  owned->units = std::move(units);
  return owned;
}

std::unique_lock<std::recursive_mutex> access(OwnedGraph &owned) {
  std::unique_lock lock(owned.mutex);
  if (owned.recorder != std::thread::id() && owned.recorder != std::this_thread::get_id()) {
    fail(TS_TRACE_ERROR, "another thread is tracing into this graph: use it on that thread, or "
                         "after the trace has ended");
  }
  const auto &current = jit::tracer::getTracingState();
  if (owned.foreign && (!current || current->graph != owned.graph)) {
    fail(TS_TRACE_ERROR, "this trace was started outside torchshim, so it can be used only on its "
                         "own thread while it runs: keep graph.copy() for later");
  }
  return lock;
}

GraphRef copy_graph(OwnedGraph &owned) {
  const auto lock = access(owned);
  Gil gil;
  try {
    return own_graph(owned.graph->copy(), owned.units);
  } catch (const c10::Error &) {
    fail(TS_VALUE_ERROR, "the graph uses a value before the node that defines it: insert every "
                         "node ahead of its users");
  }
}

void for_each_node(jit::Block *block, c10::function_ref<void(jit::Node *)> visit) {
  for (jit::Node *node : block->nodes()) {
    visit(node);
    for (jit::Block *inner : node->blocks()) {
      for_each_node(inner, visit);
    }
  }
}

} // namespace torchshim

using namespace torchshim;

namespace {

void write_block_part(Reply &reply, const GraphRef &owner, jit::Block *block, ts_part part) {
  if (part == TS_NODES) {
    const std::vector<jit::Node *> nodes(block->nodes().begin(), block->nodes().end());
    write_elements<ts_node>(reply, owner, nodes);
  } else {
    write_elements<ts_value>(reply, owner, part == TS_INPUTS ? block->inputs() : block->outputs());
  }
}

ts_reply with_graph(ts_graph *handle, c10::function_ref<void(Reply &, jit::Graph &)> body) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(handle).owned);
    body(reply, *handle->owned->graph);
  });
}

} // namespace

ts_new ts_graph_new(void) {
  return guarded(
      [] { return std::make_unique<ts_graph>(own_graph(std::make_shared<jit::Graph>())); });
}

ts_new ts_graph_parse(const char *text, size_t size) {
  return guarded([&] {
    auto graph = std::make_shared<jit::Graph>();
    Untraced untraced;
    jit::parseIR(std::string(text, size), graph.get());
    for_each_node(graph->block(), [](jit::Node *node) { require_plain_kind(node->kind()); });
    return std::make_unique<ts_graph>(own_graph(std::move(graph)));
  });
}

ts_reply ts_graph_copy(ts_graph *graph) {
  return replying([&](Reply &reply) {
    reply.add(std::make_unique<ts_graph>(copy_graph(*deref(graph).owned)));
  });
}

ts_reply ts_graph_text(ts_graph *handle) {
  return with_graph(handle, [](Reply &reply, jit::Graph &graph) {
    std::for_each(graph.nodes().begin(), graph.nodes().end(), require_backed_constants);
    Untraced untraced;
    reply.add(graph.toString());
  });
}

ts_reply ts_graph_list(ts_graph *handle, ts_part part) {
  return with_graph(handle, [&](Reply &reply, jit::Graph &graph) {
    write_block_part(reply, handle->owned, graph.block(), part);
  });
}

ts_reply ts_graph_add_input(ts_graph *handle, const char *name, size_t size) {
  return with_graph(handle, [&](Reply &reply, jit::Graph &graph) {
    jit::Value *input = graph.addInput(checked_value_name({name, size}));
    reply.add(std::make_unique<ts_value>(handle->owned, input));
  });
}

ts_status ts_graph_register_output(ts_graph *handle, ts_value *value) {
  return guarded([&] {
    OwnedGraph &owned = *deref(handle).owned;
    const auto lock = access(owned);
    return owned.graph->registerOutput(deref(value).get_in(owned));
  });
}

ts_reply ts_graph_insert_constant(ts_graph *handle, ts_request constant) {
  return with_graph(handle, [&](Reply &reply, jit::Graph &graph) {
    Untraced untraced;
    const c10::IValue given = Converter().infer(constant);
    given.visit([](const c10::IValue &part) {
      if (part.isObject()) {
        fail(TS_TYPE_ERROR, "an object cannot be a constant");
      }
      if (part.isTensor() && part.toTensor().requires_grad()) {
        fail(TS_VALUE_ERROR, "a constant cannot require gradients: detach the tensor");
      }
      return false;
    });
    const auto value = jit::tryInsertConstant(graph, deep_copy(given));
    if (!value) {
      fail(TS_TYPE_ERROR, "this ", describe(constant), " cannot be a constant");
    }
    reply.add(std::make_unique<ts_value>(handle->owned, *value));
  });
}

ts_status ts_graph_lint(ts_graph *graph) {
  return guarded([&] { validate(*copy_graph(*deref(graph).owned)->graph); });
}

ts_reply ts_block_list(ts_block *block, ts_part part) {
  return replying([&](Reply &reply) {
    const auto lock = access(*deref(block).owner);
    write_block_part(reply, block->owner, block->get(), part);
  });
}
