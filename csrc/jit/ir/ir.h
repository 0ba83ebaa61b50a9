// Handles of graphs and their parts, and the rules for touching a graph.
#pragma once

#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/ir/ir.h>

#include <thread>

#include "jit/runtime/object.h"

namespace torchshim {

namespace jit = torch::jit;
using jit::tracer::TracingState;

// A graph with what it needs to stay valid.
struct OwnedGraph {
  std::shared_ptr<jit::Graph> graph;
  Units units;
  std::recursive_mutex mutex;
  // The thread that is tracing into the graph. It does so without holding the mutex.
  std::thread::id recorder;
  // The states that point to its values.
  std::vector<std::weak_ptr<TracingState>> states;
  // Another library is tracing into it, and may do anything with it afterwards.
  bool foreign = false;

  void keep(const Units &more);
};
using GraphRef = std::shared_ptr<OwnedGraph>;

GraphRef own_graph(std::shared_ptr<jit::Graph> graph, Units units = {});

// Locks a graph, or refuses one that another thread is recording into.
std::unique_lock<std::recursive_mutex> access(OwnedGraph &owned);

// A copy without loose nodes. Raises ValueError if a value is used before it is defined.
GraphRef copy_graph(OwnedGraph &owned);

// Raises unless the interpreter can safely run the graph, which must be a fresh copy: a node
// remembers its operator even when the types of its inputs change.
void validate(jit::Graph &graph);

// Refuses a node with more inputs or outputs than the interpreter's 16 bits can count.
void require_narrow(const jit::Node *node);

// Refuses a tensor constant, here or in a block inside, whose storage the user has shrunk.
void require_backed_constants(jit::Node *node);

// Refuses the kinds that libtorch would mistake for a subclass of Node.
void require_plain_kind(c10::Symbol kind);

c10::Symbol parse_symbol(const std::string &qualified);
std::string checked_value_name(const std::string &name);

// The tensor that a constant node holds, or null for any other node.
const at::Tensor *tensor_constant(const jit::Node *node);

// Gives a constant that is a number, a string or a device another value of its type.
void set_constant(jit::Node *node, Cell value);

// Visits the nodes of a block and of the blocks inside them.
void for_each_node(jit::Block *block, c10::function_ref<void(jit::Node *)> visit);

// Raises ValueError if that input of `user` is a dtype, and `constant` is a number that names none.
void require_known_dtype(const jit::Node *user, size_t input, const c10::IValue &constant);

// Writes (file, line, text) of the user's source, or None.
void write_source(Reply &reply, const jit::Node *node);

// A Node, Value or Block. The cell turns null when libtorch frees the element.
template <typename T, Kind K> struct Element : Handle {
  Element(GraphRef owner, T *element)
      : Handle(K, element), owner(std::move(owner)), cell(element->wrap()) {}

  // A new element may get a freed one's address, but not its cell.
  Identity identity() const override { return {cell.get(), nullptr}; }

  void require_alive() const override {
    if (cell->elem == nullptr) {
      fail(TS_CLOSED_ERROR, "this ", kind_name(K), " was removed from its graph");
    }
  }

  // The caller must hold the lock from access(*owner).
  T *get() const {
    require_alive();
    return cell->elem;
  }

  T *get_in(const OwnedGraph &graph) const {
    if (owner->graph != graph.graph) {
      fail(TS_VALUE_ERROR, "this ", kind_name(K), " belongs to another graph");
    }
    return get();
  }

  const GraphRef owner;
  const std::shared_ptr<jit::Wrap<T>> cell;
};

template <typename H, typename Range>
void write_elements(Reply &reply, const GraphRef &owner, const Range &elements) {
  reply.open(TS_LIST, elements.size());
  for (auto *element : elements) {
    reply.add(std::make_unique<H>(owner, element));
  }
}

} // namespace torchshim

struct ts_graph : torchshim::Handle {
  explicit ts_graph(torchshim::GraphRef owned)
      : Handle(torchshim::Kind::Graph, owned->graph.get()), owned(std::move(owned)) {}
  const torchshim::GraphRef owned;
};

struct ts_node : torchshim::Element<torch::jit::Node, torchshim::Kind::Node> {
  using Element::Element;
};

struct ts_value : torchshim::Element<torch::jit::Value, torchshim::Kind::Value> {
  using Element::Element;
};

struct ts_block : torchshim::Element<torch::jit::Block, torchshim::Kind::Block> {
  using Element::Element;
};
