// Repeats the traced code's assignments to its model's attributes, at the end of each call.
#include "session.h"
#include "workarounds/current_state.h"

using namespace torchshim;

void torchshim::read_assigned_attributes(jit::Graph &graph, const Session &session) {
  std::unordered_map<const c10::TensorImpl *, jit::Node *> stores;
  // The graph's last stores are those of the assignments, in the same order.
  auto store = graph.nodes().rbegin();
  for (auto each = session.assignments.rbegin(); each != session.assignments.rend(); ++each) {
    while (store->kind() != c10::prim::SetAttr) {
      ++store;
    }
    stores[each->layer->getAttr(each->name).unsafeToTensorImpl()] = *store++;
  }
  for_each_node(graph.block(), [&](jit::Node *node) {
    const at::Tensor *tensor = tensor_constant(node);
    if (const auto found = tensor ? stores.find(tensor->unsafeGetTensorImpl()) : stores.end();
        found != stores.end()) {
      // Before the first store, since the constant may itself be what a store assigns.
      jit::WithInsertPoint start(found->second->input(0)->node()->next());
      node->output()->replaceAllUsesWith(
          graph.insertGetAttr(found->second->input(0), found->second->s(c10::attr::name)));
    }
  });
}

void torchshim::apply_assignments(Session &session) {
  std::ranges::copy(std::exchange(session.assignments, {}),
                    std::back_inserter(session.past_assignments));
  for (const Assignment &each : session.past_assignments) {
    each.layer->setAttr(each.name, each.needs_copy ? ordinary_copy(each.tensor) : each.tensor);
  }
}

void torchshim::share_assigned_tensors(const Mirror &mirror) {
  for (const Assignment &each : mirror.past_assignments) {
    each.layer->setAttr(each.name, each.tensor);
  }
}

// It takes an address, because a tensor that the trace never used may not pass the checks on
// arguments.
ts_status ts_session_is_constant(ts_session *handle, uintptr_t impl) {
  return guarded([&] {
    const Activation &activation = *deref(handle).session->activation;
    return activation.captured.contains(reinterpret_cast<const c10::TensorImpl *>(impl));
  });
}

// Called between the end of the recording and ts_session_finish.
ts_status ts_session_assign(ts_session *handle, size_t layer, const char *name, size_t size,
                            ts_request cell, int needs_copy) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    OwnedState &shared = *session.activation->state;
    const Assignment assignment{
        session.layers.at(layer), {name, size}, at::Tensor(Cell(cell).tensor()), needs_copy != 0};
    StateGuard guard(shared);
    CurrentState current(shared.state);
    TracingState &state = *shared.state;
    require_traceable(state, assignment.layer);
    require_traceable(state, assignment.tensor);
    if (!state.hasValue(assignment.tensor)) { // it becomes a constant, and no hook runs now
      session.activation->captured[assignment.tensor.unsafeGetTensorImpl()] = {assignment.tensor};
    }
    jit::Value *value = state.getValue(assignment.tensor);
    state.graph->insertNode(
        state.graph->createSetAttr(state.getValue(assignment.layer), assignment.name, value));
    session.assignments.push_back(assignment);
  });
}
