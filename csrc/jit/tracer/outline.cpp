// Splits a flat trace at its call marks, into one method for each call of a submodule.
#include <torch/csrc/jit/ir/constants.h>

#include <list>

#include "methods.h"

namespace torchshim {
namespace {

using Values = std::vector<jit::Value *>;
using Place = const void *; // of a tensor or an object

// Builds a form from its tensors, which it takes from the front of `tensors`.
jit::Value *pack(jit::Graph &graph, const Form &form, c10::ArrayRef<jit::Value *> &tensors) {
  if (form.tag == TS_TENSOR) {
    return std::exchange(tensors, tensors.slice(1)).front();
  }
  Values items, keys;
  for (const Form &item : form.items) {
    items.push_back(pack(graph, item, tensors));
  }
  for (const std::string &key : form.keys) {
    keys.push_back(graph.insertConstant(key));
  }
  const c10::TypePtr tensor = c10::TensorType::get();
  switch (form.tag) {
  case TS_TUPLE:
    return graph.insertNode(graph.createTuple(items))->output();
  case TS_LIST:
    return graph.insertNode(graph.createList(tensor, items))->output();
  case TS_DICT:
    return graph.insertNode(graph.createDict(c10::StringType::get(), tensor, keys, items))
        ->output();
  default:
    return graph.insertConstant(form.plain);
  }
}

void unpack(const Form &form, jit::Value *value, Values &tensors) {
  jit::Graph &graph = *value->owningGraph();
  if (form.tag == TS_TENSOR) {
    tensors.push_back(value);
  } else if (form.tag == TS_DICT) {
    for (const std::string &key : form.keys) {
      tensors.push_back(graph.insert(c10::aten::__getitem__, {value, key}));
    }
  } else if (!form.items.empty()) {
    jit::Node *parts =
        graph.insertNode(form.tag == TS_TUPLE ? graph.createTupleUnpack(value)
                                              : graph.createListUnpack(value, form.items.size()));
    for (size_t i = 0; i < form.items.size(); ++i) {
      unpack(form.items[i], parts->output(i), tensors);
    }
  }
}

// The tracer converts a size for `view(n, -1)` where the size is computed, not where it is used.
bool is_early_conversion(const jit::Node *node) {
  if (node->kind() != c10::aten::Int || node->sourceRange().file_line_col()) {
    return false;
  }
  const auto *type = node->input()->type()->castRaw<c10::TensorType>();
  return type && type->dim() == 0;
}

// A method under construction.
struct Body {
  explicit Body(ObjectPtr owner) : layer(std::move(owner)) {
    slots[layer.get()] = graph->addInput("self")->setType(layer->type());
  }

  ObjectPtr layer;
  std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
  std::unordered_map<const jit::Value *, jit::Value *> copies; // of the flat trace's values
  std::unordered_map<Place, jit::Value *> slots;
  std::vector<std::string> names{"self"};
  Values arguments; // in the caller's graph
  // Values of the flat trace that this call computed, and those that it needs besides arguments.
  Values computed, imported;
  const jit::Node *start = nullptr;
};

class Outliner {
public:
  Outliner(Session &session, jit::Graph &flat) : session_(session), flat_(flat) {
    find_owners(session.root);
    size_t position = 0;
    for (jit::Node *node : flat.nodes()) {
      note_uses(node, ++position);
    }
    note_uses(flat.return_node(), ++position);
  }

  std::shared_ptr<jit::Graph> run() {
    Body &root = bodies_.emplace_back(session_.root);
    slot_values_[flat_.inputs()[0]] = session_.root;
    for (jit::Value *input : flat_.inputs().slice(1)) {
      root.copies[input] = root.graph->addInput()->copyMetadata(input);
    }
    for (jit::Node *node : flat_.nodes()) {
      ++position_;
      if (is_call_mark(node)) {
        ends_call(node) ? end_call(node) : begin_call(node);
      } else if (!is_repeatable(node)) {
        read_before_assignment(node);
        define(node->outputs(), append_copy(node, bodies_.back())->outputs(), bodies_.back());
      }
    }
    root.graph->registerOutput(copy_of(flat_.outputs()[0], root));
    return root.graph;
  }

private:
  void find_owners(const ObjectPtr &module) {
    for (size_t i = 0; i < module->slots().size(); ++i) {
      const c10::IValue &slot = module->getSlot(i);
      if (slot.isTensor() || slot.isObject()) {
        auto &known = owners_[slot.internalToPointer()];
        known.emplace_back(module.get(), i);
        if (known.size() == 1 && slot.isModule()) {
          find_owners(slot.toObject());
        }
      }
    }
  }

  void note_uses(jit::Node *node, size_t position) {
    for (const jit::Value *input : node->inputs()) {
      last_use_[input] = position;
      if (is_early_conversion(input->node())) {
        last_use_[input->node()->input()] = position;
      }
    }
    for (jit::Block *block : node->blocks()) {
      note_uses(block->return_node(), position);
      for (jit::Node *inner : block->nodes()) {
        note_uses(inner, position);
      }
    }
  }

  // Whether each method can have its own copy of the node, made where it is first needed.
  bool is_repeatable(jit::Node *node) {
    if (is_early_conversion(node) || node->kind() == c10::prim::Constant) {
      return true;
    }
    const auto owner =
        node->kind() == c10::prim::GetAttr ? slot_values_.find(node->input()) : slot_values_.end();
    if (owner == slot_values_.end()) {
      return false;
    }
    const ObjectPtr object = owner->second.toObject();
    const c10::IValue slot = object->getAttr(node->s(c10::attr::name));
    // Compiled code may assign to the other attributes of its own module.
    const bool is_traced = object->type()->compilation_unit() == session_.unit;
    const bool is_fixed = slot.isModule() || (is_traced && place_of(slot) != nullptr);
    if (is_fixed) {
      slot_values_[node->output()] = slot;
    }
    return is_fixed;
  }

  // Slots are normally read where they are first needed. Read this one now, before it is
  // reassigned.
  void read_before_assignment(const jit::Node *node) {
    if (node->kind() == c10::prim::SetAttr && slot_values_.contains(node->input(0))) {
      const ObjectPtr owner = slot_values_[node->input(0)].toObject();
      read_slot(place_of(owner->getAttr(node->s(c10::attr::name))), bodies_.back());
    }
  }

  static Place place_of(const c10::IValue &slot) {
    return slot.isTensor() || slot.isObject() ? slot.internalToPointer() : nullptr;
  }

  // Reads a slot from the method's `self`. Returns null if the slot is not below that.
  jit::Value *read_slot(Place place, Body &body) {
    if (const auto found = body.slots.find(place); found != body.slots.end()) {
      return found->second;
    }
    jit::Value *read = nullptr;
    for (const auto &[owner, index] : owners_[place]) {
      if (jit::Value *holder = read_slot(owner, body)) {
        read = body.graph->insertGetAttr(holder, owner->type()->getAttributeName(index));
        if (!is_usable_name(read->debugNameBase())) {
          read->setDebugName("");
        }
        break;
      }
    }
    return body.slots[place] = read;
  }

  jit::Value *add_parameter(Body &body, std::string name, const c10::TypePtr &type) {
    if (!is_usable_name(name) || std::count(body.names.begin(), body.names.end(), name) > 0) {
      name = c10::str("argument_", body.names.size());
    }
    return body.graph->addInput(body.names.emplace_back(std::move(name)))->setType(type);
  }

  jit::Value *copy_of(jit::Value *value, Body &body) {
    if (const auto found = body.copies.find(value); found != body.copies.end()) {
      return found->second;
    }
    jit::Value *copy = nullptr;
    if (const auto slot = slot_values_.find(value); slot != slot_values_.end()) {
      copy = read_slot(place_of(slot->second), body);
    } else if (is_repeatable(value->node())) {
      copy = append_copy(value->node(), body)->output();
    }
    if (copy == nullptr) {
      TORCH_CHECK(body.start != nullptr, "the trace uses a value before it is computed");
      copy = add_parameter(body, value->debugNameBase(), value->type());
      body.imported.push_back(value);
    }
    return body.copies[value] = copy;
  }

  Values copies_of(c10::ArrayRef<jit::Value *> values, Body &body) {
    return c10::fmap(values, [&](jit::Value *value) { return copy_of(value, body); });
  }

  jit::Node *append_copy(jit::Node *node, Body &body) {
    return body.graph->appendNode(
        body.graph->createClone(node, [&](jit::Value *input) { return copy_of(input, body); }));
  }

  static void define(c10::ArrayRef<jit::Value *> values, c10::ArrayRef<jit::Value *> copies,
                     Body &body) {
    for (size_t i = 0; i < values.size(); ++i) {
      // If the value is known already, a layer returned its own argument, and later uses read the
      // layer's result.
      if (body.copies.insert_or_assign(values[i], copies[i]).second) {
        body.computed.push_back(values[i]);
      }
    }
  }

  void begin_call(jit::Node *mark) {
    const LayerCall &call = session_.layer_calls.call_of(mark);
    Body &caller = bodies_.back();
    // A method can reach only the layers below its own. Any other call stays in its caller.
    if (call.layer == caller.layer || read_slot(call.layer.get(), caller) == nullptr) {
      return;
    }
    const Values given = copies_of(mark->inputs(), caller);
    c10::ArrayRef<jit::Value *> remaining = given;
    Body &body = bodies_.emplace_back(call.layer);
    body.start = mark;
    Values received;
    for (size_t i = 0; i < call.names.size(); ++i) {
      const Form &form = call.arguments.forms[i];
      jit::Value *argument = body.arguments.emplace_back(pack(*caller.graph, form, remaining));
      unpack(form, add_parameter(body, call.names[i], argument->type()), received);
    }
    for (size_t i = 0; i < received.size(); ++i) {
      body.copies.emplace(mark->input(i), received[i]);
    }
  }

  void end_call(jit::Node *mark) {
    const LayerCall &call = session_.layer_calls.call_of(mark);
    Body &body = bodies_.back();
    if (body.start == nullptr || &session_.layer_calls.call_of(body.start) != &call) {
      return;
    }
    Form form = call.result.forms[0];
    Values returned = mark->inputs().vec();
    return_what_escapes(body, form, returned);
    const Values copies = copies_of(returned, body);
    c10::ArrayRef<jit::Value *> remaining = copies;
    body.graph->registerOutput(pack(*body.graph, form, remaining));

    Body &caller = *std::prev(bodies_.end(), 2);
    jit::Node *node = caller.graph->create(c10::prim::CallMethod);
    node->addInput(read_slot(body.layer.get(), caller));
    for (const Values &inputs : {body.arguments, copies_of(body.imported, caller)}) {
      std::for_each(inputs.begin(), inputs.end(), [&](jit::Value *one) { node->addInput(one); });
    }
    require_narrow(node);
    const jit::Function &method =
        layer_method(session_, body.layer, body.graph, body.names, call.positional);
    node->s_(c10::attr::name, method.name());
    node->output()->setType(method.getSchema().returns()[0].type());
    Values results;
    unpack(form, caller.graph->appendNode(node)->output(), results);
    define(returned, results, caller);
    bodies_.pop_back();
  }

  // A value may outlive its call without being a result, as in an attribute or a cache.
  void return_what_escapes(const Body &body, Form &form, Values &returned) {
    std::unordered_set<const jit::Value *> results(returned.begin(), returned.end());
    Form wider{TS_TUPLE, {}, {}, {}};
    if (form.tag != TS_NONE) {
      wider.items.push_back(form);
    }
    const size_t declared = returned.size();
    for (jit::Value *value : body.computed) {
      if (last_use_[value] > position_ && results.insert(value).second) {
        returned.push_back(value);
        wider.items.push_back({TS_TENSOR, {}, {}, {}});
      }
    }
    if (returned.size() > declared) {
      form = wider.items.size() == 1 ? wider.items[0] : wider;
    }
  }

  Session &session_;
  jit::Graph &flat_;
  std::unordered_map<Place, std::vector<std::pair<const c10::ivalue::Object *, size_t>>> owners_;
  std::unordered_map<const jit::Value *, c10::IValue> slot_values_;
  std::unordered_map<const jit::Value *, size_t> last_use_;
  size_t position_ = 0;
  std::list<Body> bodies_;
};

} // namespace

std::shared_ptr<jit::Graph> outline_calls(Session &session, jit::Graph &flat) {
  return Outliner(session, flat).run();
}

} // namespace torchshim
