// torch::jit::tracer::TracingState.
#include "state.h"

#include "jit/runtime/ivalue.h"
#include "workarounds/argument_stash.h"
#include "workarounds/current_state.h"
#include "workarounds/tracer_frames.h"

namespace torchshim {

void forget_values(OwnedGraph &owned, const std::unordered_set<const jit::Value *> &values) {
  if (const Activation *active = current_activation();
      active && active->state->owned.get() == &owned) {
    drain_argument_stash(*active->state);
  }
  for (const auto &weak : owned.states) {
    if (const auto state = weak.lock()) {
      forget_values(*state, values);
    }
  }
}

void require_traceable(const TracingState &state, const c10::IValue &variable) {
  variable.visit([&](const c10::IValue &part) {
    if (part.isTensor() && part.toTensor().requires_grad() && !state.hasValue(part)) {
      fail(TS_TRACE_ERROR, "a tensor of shape ", part.toTensor().sizes(),
           " requires gradients but is not part of the trace: make it an input or a parameter of "
           "the traced model, or detach it");
    }
    if (part.isObject() && !state.hasValue(part)) {
      fail(TS_TRACE_ERROR, "the object ", part.type()->annotation_str(),
           " is not part of the trace");
    }
    return part.isObject();
  });
}

} // namespace torchshim

using namespace torchshim;

namespace {

constexpr size_t kMaxFrames = 100000;

std::unique_ptr<ts_state> adopt_state(std::shared_ptr<TracingState> state, bool foreign) {
  auto shared = freed_under_gil(new OwnedState);
  shared->owned = own_graph(state->graph);
  shared->owned->foreign = foreign;
  shared->owned->states.push_back(state);
  shared->base_frames = frame_count(*state);
  shared->state = std::move(state);
  return std::make_unique<ts_state>(std::move(shared));
}

bool is_inserted(const jit::Node *node) { return node->next() != nullptr; }

bool &flag_of(ts_state *handle, ts_flag flag) {
  TracingState &state = *deref(handle).shared->state;
  return flag == TS_WARN ? state.warn : flag == TS_STRICT ? state.strict : state.force_outplace;
}

// TracingState's member functions use the thread's current state instead of `this`, so the two must
// be the same.
template <typename Body> auto as_current(ts_state *handle, Body &&body) {
  OwnedState &shared = *deref(handle).shared;
  StateGuard guard(shared);
  CurrentState current(shared.state);
  shared.exposed = true;
  return body(*shared.state, shared.owned);
}

void require_bindable(const c10::IValue &variable, const jit::Value *value,
                      const c10::TypePtr &type) {
  if (variable.isTensor() && type->kind() == c10::TypeKind::TensorType) {
    // Passing it as a number makes the tracer insert a node right behind its producer.
    if (variable.toTensor().numel() == 1 && !is_inserted(value->node())) {
      fail(TS_VALUE_ERROR, "insert the node before binding a one-element tensor to its output");
    }
  } else if (variable.isTuple() && type->kind() == c10::TypeKind::TupleType) {
    for (size_t i = 0; i < type->containedTypeSize(); ++i) {
      require_bindable(variable.toTupleRef().elements()[i], value, type->containedType(i));
    }
  } else if (variable.isList() && type->kind() == c10::TypeKind::ListType) {
    for (const c10::IValue &item : variable.toListRef()) {
      require_bindable(item, value, type->containedType(0));
    }
  } else if (variable.isGenericDict() && type->kind() == c10::TypeKind::DictType) {
    for (const auto &entry : variable.toGenericDict()) {
      require_bindable(entry.value(), value, type->containedType(1));
    }
  } else {
    fail(TS_TYPE_ERROR, "the tracer follows tensors and containers of them, not ",
         type->annotation_str());
  }
}

template <typename Lookup> ts_reply look_up(ts_state *handle, ts_request request, Lookup &&lookup) {
  return replying([&](Reply &reply) {
    const c10::IValue variable = Converter().infer(request);
    as_current(handle, [&](TracingState &state, const GraphRef &owned) {
      // The Python side warns, where a warning may safely be raised as an exception.
      jit::tracer::NoWarn quiet;
      require_traceable(state, variable);
      jit::Value *value = nullptr;
      try {
        value = lookup(state, variable);
      } catch (const std::exception &error) {
        if (dynamic_cast<const Error *>(&error)) {
          throw;
        }
        fail(TS_TRACE_ERROR, brief(error));
      }
      reply.add(std::make_unique<ts_value>(owned, value));
    });
  });
}

} // namespace

void torchshim::require_observed(OwnedState &shared, const c10::IValue &result) {
  TracingState &state = *shared.state;
  result.visit([&](const c10::IValue &part) {
    if (!part.isTensor() || !part.toTensor().defined() ||
        shared.memory.reveal_to_get_output(state, part)) {
      return false;
    }
    fail(TS_TRACE_ERROR, "the trace never saw the output of shape ", part.toTensor().sizes(),
         state.hasValue(part) ? " in this frame: leave the frame first"
                              : ": compute it from the inputs with torch operators, on this "
                                "thread and not paused, or splice it in");
  });
}

ts_new ts_state_new(void) {
  return guarded([] { return adopt_state(std::make_shared<TracingState>(), /*foreign=*/false); });
}

ts_reply ts_state_current(void) {
  return replying([](Reply &reply) {
    const auto &current = jit::tracer::getTracingState();
    const Activation *activation = current_activation();
    if (!current) {
      reply.none();
    } else if (activation && activation->state->state == current) {
      activation->state->exposed = true;
      reply.add(std::make_unique<ts_state>(activation->state));
    } else {
      reply.add(adopt_state(current, /*foreign=*/true));
    }
  });
}

ts_status ts_state_warn(ts_state *state) {
  return guarded([&] { return flag_of(state, TS_WARN); });
}

ts_status ts_state_strict(ts_state *state) {
  return guarded([&] { return flag_of(state, TS_STRICT); });
}

ts_status ts_state_force_outplace(ts_state *state) {
  return guarded([&] { return flag_of(state, TS_FORCE_OUTPLACE); });
}

ts_status ts_state_set_flag(ts_state *state, ts_flag flag, int on) {
  return guarded([&] { flag_of(state, flag) = on != 0; });
}

ts_reply ts_state_graph(ts_state *handle) {
  return replying([&](Reply &reply) {
    std::lock_guard lock(deref(handle).shared->mutex);
    handle->shared->exposed = true;
    reply.add(std::make_unique<ts_graph>(handle->shared->owned));
  });
}

ts_status ts_state_set_graph(ts_state *handle, ts_graph *graph) {
  return guarded([&] {
    OwnedState &shared = *deref(handle).shared;
    const GraphRef next = deref(graph).owned;
    std::lock_guard state_lock(shared.mutex);
    const GraphRef previous = shared.owned;
    std::scoped_lock both(previous->mutex, next->mutex);
    access(*previous).unlock();
    access(*next).unlock();
    if (shared.in_session || previous->foreign || next->foreign) {
      fail(TS_TRACE_ERROR, "the graph of a session or of another library's trace stays with it");
    }
    if (Activation *activation = current_activation();
        activation && activation->state.get() == &shared) {
      drain_argument_stash(shared);
      activation->replaced_graphs.push_back(previous);
      previous->recorder = {};
      next->recorder = activation->thread;
    }
    forget_all_values(*shared.state);
    std::erase_if(previous->states, [&](const auto &weak) { return weak.lock() == shared.state; });
    next->states.push_back(shared.state);
    shared.owned = next;
    shared.state->graph = next->graph;
  });
}

ts_status ts_state_enter_frame(ts_state *handle) {
  return guarded([&] {
    as_current(handle, [](TracingState &state, const GraphRef &) {
      if (frame_count(state) > kMaxFrames) {
        fail(TS_TRACE_ERROR, "a state holds at most ", kMaxFrames, " frames");
      }
      state.enterFrame();
    });
  });
}

ts_status ts_state_leave_frame(ts_state *handle) {
  return guarded([&] {
    as_current(handle, [&](TracingState &state, const GraphRef &) {
      const OwnedState &shared = *handle->shared;
      if (frame_count(state) <= shared.base_frames + shared.memory.extra_frames()) {
        fail(TS_TRACE_ERROR, "leave_frame() has no enter_frame() to match");
      }
      state.leaveFrame();
    });
  });
}

ts_status ts_state_set_value(ts_state *handle, ts_request request, ts_value *target) {
  return guarded([&] {
    as_current(handle, [&](TracingState &state, const GraphRef &owned) {
      jit::Value *value = deref(target).get_in(*owned);
      const c10::IValue variable =
          Converter().convert(request, value->type(), "value", value->debugName());
      require_bindable(variable, value, value->type());
      state.setValue(variable, value);
    });
  });
}

ts_status ts_state_del_value(ts_state *handle, ts_request variable) {
  return guarded([&] {
    as_current(handle, [&](TracingState &state, const GraphRef &) {
      state.delValue(Converter().infer(variable));
    });
  });
}

ts_status ts_state_has_value(ts_state *handle, ts_request variable) {
  return guarded([&] {
    return as_current(handle, [&](TracingState &state, const GraphRef &) {
      return state.hasValue(Converter().infer(variable));
    });
  });
}

ts_reply ts_state_get_value(ts_state *handle, ts_request request) {
  return look_up(handle, request, [](TracingState &state, const c10::IValue &variable) {
    return state.getValue(variable);
  });
}

ts_reply ts_state_get_output(ts_state *handle, ts_request request, size_t position) {
  return look_up(handle, request, [&](TracingState &state, const c10::IValue &variable) {
    require_observed(*handle->shared, variable);
    return state.getOutput(variable, position);
  });
}

ts_reply ts_state_create_node(ts_state *handle, const char *kind, size_t size, size_t outputs) {
  return replying([&](Reply &reply) {
    const c10::Symbol symbol = parse_symbol({kind, size});
    require_plain_kind(symbol);
    as_current(handle, [&](TracingState &state, const GraphRef &owned) {
      reply.add(std::make_unique<ts_node>(owned, state.createNode(symbol, outputs)));
    });
  });
}

ts_status ts_state_insert_node(ts_state *handle, ts_node *loose) {
  return guarded([&] {
    as_current(handle, [&](TracingState &state, const GraphRef &owned) {
      jit::Node *node = deref(loose).get_in(*owned);
      if (is_inserted(node)) {
        fail(TS_VALUE_ERROR, "the node is already in the graph");
      }
      state.insertNode(node);
    });
  });
}
