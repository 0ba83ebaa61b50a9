#include "grad_blocks.h"

#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/frontend/sugared_value.h>

#include "writes.h"

namespace torchshim {
namespace {

// The class that TorchScript compiles torch.no_grad to, or the equivalent for torch.enable_grad.
c10::ClassTypePtr grad_context_class(Session &session, bool enabled) {
  const c10::QualifiedName name("__torch__.torch.autograd.grad_mode",
                                enabled ? "enable_grad" : "no_grad");
  if (const c10::ClassTypePtr known = session.unit->get_class(name)) {
    return known;
  }
  const auto type = c10::ClassType::create(name, session.unit);
  type->addAttribute("prev", c10::BoolType::get());
  session.unit->register_type(type);
  const std::string source =
      c10::str("def __init__(self) -> None:\n"
               "  self.prev = False\n"
               "def __enter__(self) -> None:\n"
               "  self.prev = torch.is_grad_enabled()\n"
               "  torch.set_grad_enabled(",
               enabled ? "True" : "False",
               ")\n"
               "def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:\n"
               "  torch.set_grad_enabled(self.prev)\n");
  const jit::SimpleSelf self(type);
  session.unit->define(name, source, jit::nativeResolver(), &self);
  return type;
}

// Whether it is a constant or a buffer, and nothing in the trace can give it a gradient.
bool is_fixed_tensor(const Session &session, const jit::Value *value) {
  const jit::Node *node = value->node();
  if (node->kind() != c10::prim::Constant) {
    const c10::IValue slot = slot_read_by(session, value);
    if (!slot.isTensor() || slot.toTensor().requires_grad()) {
      return false;
    }
    const auto replaces_it = [&](const Assignment &assignment) {
      return assignment.layer->getAttr(assignment.name).is(slot);
    };
    if (std::ranges::any_of(session.assignments, replaces_it)) {
      return false;
    }
    // A frozen parameter may be trained later.
    const auto &owner = node->input()->type()->expectRef<c10::ClassType>();
    if (owner.is_parameter(owner.getAttributeSlot(node->s(c10::attr::name)))) {
      return false;
    }
  }
  return !may_be_written(value);
}

// Whether a node that runs without gradients, since the mark `start`, would otherwise record one.
bool would_record_gradient(const Session &session, const jit::Node *node, const jit::Node *start) {
  if (node->kind() == c10::prim::CallMethod || !node->blocks().empty()) {
    return true;
  }
  if (is_call_mark(node) || node->kind() == c10::aten::size || node->kind() == c10::aten::detach) {
    return false;
  }
  return std::ranges::any_of(node->inputs(), [&](const jit::Value *input) {
    const jit::Node *maker = input->node();
    const bool is_outside = maker->kind() == c10::prim::GetAttr || maker->isBefore(start);
    return is_outside && may_have_gradient(input) && !is_fixed_tensor(session, input);
  });
}

// A block that reads only integers and buffers, as rotary embeddings do, changes nothing. Dropping
// it keeps the archive readable for converters that do not support `with`. Returns whether any is
// left.
bool drop_idle_blocks(const Session &session, jit::Graph &flat) {
  std::vector<jit::Node *> idle;
  size_t run = 0; // where the marks of the present run without gradients start in `idle`
  bool is_needed = false, any_needed = false;
  for (jit::Node *node : flat.nodes()) {
    if (is_grad_mark(node) && grad_block_of(node).enabled) {
      run = idle.size();
      is_needed = false;
    } else if (is_grad_mark(node) && !is_needed) {
      idle.push_back(node);
    } else if (idle.size() > run && would_record_gradient(session, node, idle[run])) {
      idle.resize(run);
      is_needed = any_needed = true;
    }
  }
  std::ranges::for_each(idle, &jit::Node::destroy);
  return any_needed;
}

// The body of one call. It has at most one `with` statement open at a time.
class GradScope {
public:
  GradScope(Session &session, GradBlock inherited) : session_(session), inherited_(inherited) {}

  // Opens or closes a statement so that `node` runs as it did in `block`.
  void follow(GradBlock block, jit::Node *node) {
    // Gradients are switched on only where the trace itself has switched them off.
    const bool is_inherited =
        block.number == inherited_.number || (block.enabled && inherited_.enabled);
    if (is_inherited || block.enabled != enables_) {
      close(node);
    }
    if (!is_inherited && context_ == nullptr) {
      enables_ = block.enabled;
      context_ = node->owningGraph()
                     ->createObject(grad_context_class(session_, enables_))
                     ->insertBefore(node)
                     ->output();
      apply(c10::prim::CallMethod, node)->s_(c10::attr::name, "__init__");
      apply(c10::prim::Enter, node);
    }
  }

  void close(jit::Node *before) {
    if (context_ != nullptr) {
      apply(c10::prim::Exit, before);
      context_ = nullptr;
    }
  }

private:
  jit::Node *apply(c10::Symbol kind, jit::Node *before) {
    jit::Node *node = before->owningGraph()->create(kind, {context_})->insertBefore(before);
    node->output()->setType(c10::NoneType::get());
    return node;
  }

  Session &session_;
  const GradBlock inherited_;
  jit::Value *context_ = nullptr;
  bool enables_ = false;
};

bool holds_differentiable(const c10::TypePtr &type) {
  if (const auto *tensor = type->castRaw<c10::TensorType>()) {
    const at::ScalarType dtype = tensor->scalarType().value_or(at::kFloat);
    return at::isFloatingType(dtype) || at::isComplexType(dtype);
  }
  return type->kind() != c10::TypeKind::ClassType &&
         std::ranges::any_of(type->containedTypes(), holds_differentiable);
}

} // namespace

bool may_have_gradient(const jit::Value *value) { return holds_differentiable(value->type()); }

void insert_grad_blocks(Session &session, jit::Graph &flat) {
  if (drop_idle_blocks(session, flat)) {
    separate_grad_modes(flat);
  }
  GradBlock block;
  std::vector<GradScope> scopes{{session, block}};
  for (auto node = flat.nodes().begin(); node != flat.nodes().end(); ++node) {
    if (is_grad_mark(*node)) {
      block = grad_block_of(*node);
      node.destroyCurrent();
    } else if (is_call_mark(*node) && ends_call(*node)) {
      scopes.back().close(*node);
      scopes.pop_back();
    } else if (node->kind() != c10::prim::Constant && node->kind() != c10::prim::GetAttr) {
      scopes.back().follow(block, *node);
      if (is_call_mark(*node)) {
        scopes.emplace_back(session, block);
      }
    }
  }
  scopes.back().close(flat.return_node());
}

} // namespace torchshim
