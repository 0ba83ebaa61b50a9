// Checks that a hand-made or edited graph has the shape that the interpreter takes on trust.
#include <torch/csrc/jit/ir/constants.h>

#include "ir.h"
#include "tensor.h"

namespace torchshim {
namespace {

namespace prim = c10::prim;

constexpr int kAnyCount = -1;

struct Arity {
  int inputs;
  int outputs;
};

// The nodes that the interpreter runs itself, whose schema is absent or says too little.
const std::unordered_map<c10::Symbol, Arity> &builtin_arities() {
  static const std::unordered_map<c10::Symbol, Arity> arities{
      {prim::Constant, {0, 1}},
      {prim::Uninitialized, {0, 1}},
      {prim::If, {1, kAnyCount}},
      {prim::Loop, {kAnyCount, kAnyCount}},
      {prim::TupleConstruct, {kAnyCount, 1}},
      {prim::TupleUnpack, {1, kAnyCount}},
      {prim::TupleIndex, {2, 1}},
      {prim::TupleSlice, {1, 1}},
      {prim::ListConstruct, {kAnyCount, 1}},
      {prim::ListUnpack, {1, kAnyCount}},
      {prim::DictConstruct, {kAnyCount, 1}},
      {prim::CreateObject, {0, 1}},
      {prim::GetAttr, {1, 1}},
      {prim::SetAttr, {2, 0}},
      {prim::CallMethod, {kAnyCount, 1}},
      {prim::CallFunction, {kAnyCount, 1}},
      {prim::isinstance, {1, 1}},
      {prim::unchecked_cast, {1, 1}},
      {prim::tolist, {3, 1}},
      {prim::Enter, {1, 1}},
      {prim::Exit, {1, 1}},
      {prim::fork, {kAnyCount, 1}},
      {prim::awaitable, {kAnyCount, 1}},
      {prim::PythonOp, {kAnyCount, kAnyCount}},
      {prim::ConstantChunk, {1, kAnyCount}},
      {prim::Print, {kAnyCount, 0}},
      {c10::aten::wait, {1, 1}},
      {c10::aten::warn, {2, 0}},
      {c10::aten::format, {kAnyCount, 1}},
  };
  return arities;
}

void require(bool holds, const jit::Node *node, const char *expectation) {
  if (!holds) {
    std::ostringstream text;
    node->print(text, 0, nullptr, /*print_source_locations=*/false, /*print_attributes=*/false,
                /*print_scopes=*/false, /*print_body=*/false);
    std::string line = text.str();
    line.erase(line.find_last_not_of('\n') + 1);
    fail(TS_TORCH_ERROR, "invalid node `", line, "`: it needs ", expectation);
  }
}

bool has_shape(const jit::Block *block, size_t inputs, size_t outputs) {
  return block->inputs().size() == inputs && block->outputs().size() == outputs;
}

template <typename T> bool is_a(const jit::Value *value) {
  return value->type()->kind() == T::Kind;
}

bool has_name(const jit::Node *node) {
  return node->hasAttribute(c10::attr::name) &&
         node->kindOf(c10::attr::name) == jit::AttributeKind::s;
}

// Attributes are read by position, so a value's declared class must be its real class.
void require_same_classes(const jit::Node *node, at::ArrayRef<const jit::Value *> sources,
                          at::ArrayRef<const jit::Value *> targets) {
  for (size_t i = 0; i < targets.size(); ++i) {
    require(!is_a<c10::ClassType>(targets[i]) ||
                sources[i]->type()->isSubtypeOf(targets[i]->type()),
            node, "the same class on every path");
  }
}

void check_control_flow(const jit::Node *node) {
  const auto blocks = node->blocks();
  const size_t carried = node->outputs().size();
  if (node->kind() == prim::If) {
    require(blocks.size() == 2 && has_shape(blocks[0], 0, carried) &&
                has_shape(blocks[1], 0, carried) && is_a<c10::BoolType>(node->input()),
            node, "a bool and two blocks that yield its outputs");
    require_same_classes(node, blocks[0]->outputs(), node->outputs());
    require_same_classes(node, blocks[1]->outputs(), node->outputs());
  } else if (node->kind() == prim::Loop) {
    require(blocks.size() == 1 && node->inputs().size() == carried + 2 &&
                has_shape(blocks[0], carried + 1, carried + 1) &&
                is_a<c10::IntType>(node->input(0)) && is_a<c10::BoolType>(node->input(1)),
            node, "a trip count, a condition and one block that carries its outputs");
    require_same_classes(node, blocks[0]->outputs().slice(1), node->outputs());
  } else {
    require(blocks.empty() || node->kind() == prim::PythonOp, node, "to have no blocks");
  }
}

void check_call(const jit::Node *node) {
  require(!node->inputs().empty(), node, "something to call");
  const c10::TypePtr callee = node->input(0)->type();
  const jit::Function *function = nullptr;
  size_t arguments = node->inputs().size();
  if (node->kind() == prim::CallFunction) {
    require(is_a<c10::FunctionType>(node->input(0)), node, "a function");
    function = callee->expectRef<c10::FunctionType>().function();
    --arguments;
  } else if (!is_a<c10::InterfaceType>(node->input(0))) {
    require(has_name(node) && is_a<c10::ClassType>(node->input(0)), node, "an object's method");
    function = &callee->expectRef<c10::ClassType>().getMethod(node->s(c10::attr::name));
  }
  require(function == nullptr || function->num_inputs() == arguments, node,
          "as many inputs as its callee takes");
}

void check_builtin(const jit::Node *node, Arity arity) {
  const size_t inputs = node->inputs().size();
  require(arity.inputs == kAnyCount || inputs == size_t(arity.inputs), node,
          "another number of inputs");
  require(arity.outputs == kAnyCount || node->outputs().size() == size_t(arity.outputs), node,
          "another number of outputs");
  switch (node->kind()) {
  case prim::Constant:
    require(is_a<c10::FunctionType>(node->output()) || node->hasAttribute(c10::attr::value) ||
                node->output()->mustBeNone(),
            node, "a value: make constants with Graph.insert_constant");
    return;
  case prim::TupleUnpack:
    return require(is_a<c10::TupleType>(node->input()) &&
                       node->input()->type()->containedTypeSize() == node->outputs().size(),
                   node, "a tuple with one item for each output");
  case prim::TupleConstruct:
    return require(is_a<c10::TupleType>(node->output()) &&
                       node->output()->type()->containedTypeSize() == inputs,
                   node, "a tuple type on its output, with one item for each input");
  case prim::TupleSlice:
    return require(is_a<c10::TupleType>(node->input()) && node->i(c10::attr::beg) >= 0 &&
                       node->i(c10::attr::beg) <= node->i(c10::attr::end) &&
                       size_t(node->i(c10::attr::end)) <=
                           node->input()->type()->containedTypeSize(),
                   node, "bounds inside a tuple");
  case prim::ListConstruct:
    return require(is_a<c10::ListType>(node->output()), node, "a list type on its output");
  case prim::DictConstruct:
    return require(is_a<c10::DictType>(node->output()) && inputs % 2 == 0, node,
                   "pairs of inputs and a dict type on its output");
  case prim::CreateObject:
    return require(is_a<c10::ClassType>(node->output()), node, "a class type on its output");
  case prim::GetAttr:
  case prim::SetAttr:
    return require(has_name(node) && is_a<c10::ClassType>(node->input(0)), node,
                   "an object and an attribute name");
  case prim::Enter:
  case prim::Exit:
    return require(is_a<c10::ClassType>(node->input()), node, "a context manager");
  case prim::ConstantChunk:
    return require(node->i(c10::attr::chunks) == int64_t(node->outputs().size()), node,
                   "one output for each chunk");
  case prim::fork:
  case prim::awaitable:
    return require(node->hasAttribute(c10::attr::Subgraph) &&
                       node->g(c10::attr::Subgraph)->inputs().size() == inputs,
                   node, "a subgraph that takes its inputs");
  case c10::aten::warn:
    return require(node->sourceRange().source() != nullptr, node, "a source line to report");
  case c10::aten::format:
    return require(inputs > 0 && is_a<c10::StringType>(node->input(0)), node, "a string");
  case prim::CallMethod:
  case prim::CallFunction:
    return check_call(node);
  default:
    return;
  }
}

void check_operator(const jit::Node *node) {
  if (node->maybeSchema() == nullptr) {
    const auto overloads = jit::getAllOperatorsFor(node->kind());
    if (overloads.empty()) {
      fail(TS_TORCH_ERROR, "unknown operator ", node->kind().toQualString(),
           ": check its name, or load the library that registers it");
    }
    std::string schemas = "inputs that fit one of these, defaults included:";
    for (const auto &op : overloads) {
      schemas += c10::str("\n  ", op->schema());
    }
    require(false, node, schemas.c_str());
  }
  const c10::FunctionSchema &schema = node->schema();
  require(!schema.is_varret() && !(schema.is_vararg() && node->kind().is_prim()), node,
          "an executor that torchshim plans do not have");
  if (schema.returns().size() != node->outputs().size()) {
    require(false, node, c10::str(schema.returns().size(), " output(s), as in ", schema).c_str());
  }
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    const jit::Node *source = node->input(i)->node();
    if (source->kind() == prim::Constant && source->hasAttribute(c10::attr::value) &&
        source->kindOf(c10::attr::value) == jit::AttributeKind::i) {
      require_known_dtype(node, i, source->i(c10::attr::value));
    }
  }
}

} // namespace

void require_narrow(const jit::Node *node) {
  if (std::max(node->inputs().size(), node->outputs().size()) > UINT16_MAX) {
    fail(TS_VALUE_ERROR, "a node may have at most 65,535 inputs or outputs, but a ",
         node->kind().toQualString(), " has more: index or stack a tensor instead of using a list");
  }
}

// libtorch indexes its table of dtypes unchecked.
void require_known_dtype(const jit::Node *user, size_t input, const c10::IValue &constant) {
  const c10::FunctionSchema *schema = user->kind().is_aten() ? user->maybeSchema() : nullptr;
  if (schema && constant.isInt() && input < schema->arguments().size() &&
      schema->arguments()[input].name().ends_with("dtype") &&
      (constant.toInt() < 0 || constant.toInt() >= int64_t(c10::ScalarType::Undefined))) {
    fail(TS_VALUE_ERROR, constant.toInt(), " is not a dtype, which ", user->kind().toQualString(),
         " needs here");
  }
}

void require_backed_constants(jit::Node *node) {
  if (const at::Tensor *constant = tensor_constant(node)) {
    require_backed(*constant);
  }
  for (jit::Block *block : node->blocks()) {
    std::for_each(block->nodes().begin(), block->nodes().end(), require_backed_constants);
  }
}

void require_plain_kind(c10::Symbol kind) {
  for (const c10::Symbol special :
       {prim::PythonOp, prim::profile, prim::profile_ivalue, prim::Param, prim::Return}) {
    if (kind == special) {
      fail(TS_VALUE_ERROR, "only libtorch itself can make a ", kind.toQualString(), " node");
    }
  }
}

void validate(jit::Graph &graph) {
  for_each_node(graph.block(), [](jit::Node *node) {
    const auto builtin = builtin_arities().find(node->kind());
    builtin == builtin_arities().end() ? check_operator(node)
                                       : check_builtin(node, builtin->second);
    check_control_flow(node);
    require_backed_constants(node);
  });
  graph.lint();
}

} // namespace torchshim
