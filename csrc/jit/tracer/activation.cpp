// Switching the tracer on and off for a thread.
#include <ATen/TracerMode.h>
#include <c10/core/InferenceMode.h>

#include "state.h"
#include "workarounds/argument_stash.h"
#include "workarounds/idle_dropout.h"
#include "workarounds/tracer_hooks.h"

namespace torchshim {
namespace {

constexpr const char *kSwitchedOff =
    " raised, or another tracer started, and the trace is incomplete: let errors leave the block, "
    "or run what may fail under session.paused()";

// An operator that throws leaves its node behind, without outputs.
jit::Node *failed_operator(jit::Graph &graph) {
  jit::Node *last = graph.return_node()->prev();
  const bool failed =
      last != graph.param_node() && last->outputs().empty() && last->blocks().empty();
  return failed ? last : nullptr;
}

std::string switched_off(jit::Graph &graph) {
  const jit::Node *node = failed_operator(graph);
  std::string culprit = node ? node->kind().toQualString() : "an operator";
  if (const auto place = node ? node->sourceRange().file_line_col() : std::nullopt) {
    culprit += c10::str(" at ", std::get<0>(*place), ":", std::get<1>(*place));
  }
  return culprit + kSwitchedOff;
}

bool lost_state(const Activation &activation) {
  return !activation.paused && jit::tracer::getTracingState() != activation.state->state;
}

bool changed_mode(const Activation &activation) {
  return c10::InferenceMode::is_enabled() != activation.inference_mode ||
         (!activation.paused && !at::tracer::impl::is_dispatch_enabled());
}

// Leaves the thread as if it had never traced. Returns why the trace is unusable, if it is.
std::string deactivate(Activation &activation) {
  OwnedState &shared = *activation.state;
  StateGuard guard(shared);
  std::string problem;
  if (lost_state(activation)) {
    jit::Graph &graph = *shared.state->graph;
    problem = switched_off(graph);
    graph.setInsertPoint(graph.block());
    if (jit::Node *node = failed_operator(graph)) {
      Gil gil;
      node->destroy();
    }
  } else if (activation.call_failed) {
    problem = std::string("a module or plan") + kSwitchedOff;
  } else if (changed_mode(activation)) {
    problem = "the trace began and ended on different sides of torch.inference_mode(): put one "
              "block wholly inside the other";
  }
  const bool displaced = jit::tracer::isTracing() && lost_state(activation);
  if (!displaced) {
    jit::tracer::setTracingState(nullptr);
  }
  set_dropout_distinct(false);
  shared.owned->recorder = {};
  drain_argument_stash(shared);
  return problem;
}

struct ThreadSlot {
  // Ends a trace that its thread left open.
  ~ThreadSlot() {
    if (activation && host().is_running()) {
      guarded([&] { deactivate(*activation); });
    }
  }
  std::shared_ptr<Activation> activation;
};

ThreadSlot &thread_slot() {
  jit::tracer::getTracingState(); // made first, so that it is destroyed after the slot
  thread_local ThreadSlot slot;
  return slot;
}

void require_own_thread(const Activation &activation) {
  if (activation.thread != std::this_thread::get_id()) {
    fail(TS_TRACE_ERROR, "a trace belongs to the thread that started it: use and finish it there");
  }
}

} // namespace

Activation *current_activation() { return thread_slot().activation.get(); }

void Activation::require_recording() const {
  require_own_thread(*this);
  if (current_activation() != this) {
    fail(TS_TRACE_ERROR, "the trace has ended: start a new one");
  }
  if (paused) {
    fail(TS_TRACE_ERROR, "the trace is paused: leave the paused() block first");
  }
  if (lost_state(*this)) {
    fail(TS_TRACE_ERROR, switched_off(*state->state->graph));
  }
}

} // namespace torchshim

using namespace torchshim;

ts_new ts_activation_new(ts_state *state, ts_request request) {
  return guarded([&] {
    const std::vector<Cell> hooks = Cell(request).items();
    auto activation = std::make_shared<Activation>();
    activation->state = deref(state).shared;
    activation->library_prefixes = hooks[0].host_object();
    activation->on_warning = hooks[1].host_object();
    activation->inference_mode = c10::InferenceMode::is_enabled();
    return std::make_unique<ts_activation>(std::move(activation));
  });
}

// Separate from ts_activation_new, so that Python holds the handle before there is anything to
// undo.
ts_status ts_activation_begin(ts_activation *handle) {
  return guarded([&] {
    const std::shared_ptr<Activation> &activation = deref(handle).activation;
    require_own_thread(*activation);
    ThreadSlot &slot = thread_slot();
    if (slot.activation && slot.activation->orphaned) {
      deactivate(*slot.activation);
      slot.activation.reset();
    }
    if (slot.activation || jit::tracer::isTracing()) {
      fail(TS_TRACE_ERROR, "this thread is already tracing, and traces cannot be nested: finish "
                           "the outer one first, or trace the inner part beforehand and call it");
    }
    if (c10::impl::tls_is_dispatch_key_excluded(at::DispatchKey::Tracer)) {
      fail(TS_TRACE_ERROR, "torch has switched the tracer off here: start the trace further out");
    }
    StateGuard guard(*activation->state);
    install_tracer_hooks(activation->on_warning);
    jit::tracer::setTracingState(activation->state->state);
    activation->state->owned->recorder = activation->thread;
    slot.activation = activation;
  });
}

ts_status ts_activation_set_paused(ts_activation *handle, int paused) {
  return guarded([&] {
    Activation &activation = *deref(handle).activation;
    require_own_thread(activation);
    const bool changes = activation.paused != (paused != 0);
    if (changes && paused) {
      activation.require_recording();
    }
    if (changes && current_activation() == &activation) {
      jit::tracer::setTracingState(paused ? nullptr : activation.state->state);
      activation.paused = paused != 0;
    }
    return changes;
  });
}

ts_reply ts_activation_end(ts_activation *handle) {
  return replying([&](Reply &reply) {
    Activation &activation = *deref(handle).activation;
    activation.orphaned = true;
    require_own_thread(activation);
    if (current_activation() != &activation) {
      reply.add(std::string("the trace was given up on another thread: finish it on its own"));
      return;
    }
    reply.add(deactivate(activation));
    thread_slot().activation.reset();
    if (activation.hook_error) {
      throw HostError(std::move(activation.hook_error));
    }
  });
}

// Ends the recording if it is still going on. Returns false, and does nothing, on another thread.
ts_status ts_activation_abandon(ts_activation *handle) {
  return guarded([&] {
    Activation &activation = *deref(handle).activation;
    if (current_activation() == &activation) {
      deactivate(activation);
      thread_slot().activation.reset();
    }
    return activation.thread == std::this_thread::get_id();
  });
}
