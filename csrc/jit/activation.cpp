// Switching the tracer on and off for a thread, and the hooks that run while it is on.
#include <ATen/TracerMode.h>
#include <c10/core/InferenceMode.h>

#include "../tensor.h"
#include "../untraced.h"
#include "state.h"

namespace torchshim {
namespace {

constexpr const char *kSwitchedOff =
    " raised, or another tracer started, and the trace is incomplete: let errors leave the block, "
    "or run what may fail under session.paused()";

constexpr int64_t kMaxCapturedElements = 1 << 16;

HostObject *tracer_warning_hook = nullptr; // never freed: it would outlive the interpreter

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

jit::SourceRange whole_source(const std::string &text, std::optional<std::string> file,
                              size_t line) {
  return {std::make_shared<jit::Source>(text, std::move(file), line), 0, text.size()};
}

// What torch records: the whole Python stack. The hook is global, and cannot be read back.
void record_stack(jit::Node *node) {
  std::string text;
  std::optional<std::tuple<std::string, size_t, size_t>> innermost;
  for (const jit::StackEntry &entry : jit::tracer::pythonCallstack()) {
    if (const auto place = entry.range.file_line_col()) {
      text += c10::str(std::get<0>(*place), "(", std::get<1>(*place), "): ", entry.filename, "\n");
      innermost = innermost ? innermost : place;
    }
  }
  if (innermost) {
    node->setSourceRange(whole_source(text, std::get<0>(*innermost), std::get<1>(*innermost)));
  }
}

// Records the user's own line, which is both more useful and far cheaper than the whole stack.
void record_source(jit::Node *node) {
  Activation *activation = current_activation();
  if (activation == nullptr) {
    return record_stack(node);
  }
  if (node->kind() == c10::prim::Constant) {
    const at::Tensor *constant = tensor_constant(node);
    if (constant == nullptr || constant->unsafeGetTensorImpl()->is_wrapped_number()) {
      return;
    }
    require_backed(*constant);
    if (aliases_computed_tensor(*activation->state->state, *constant)) {
      jit::tracer::warn("Using tensor.data, or a view that was made while paused,",
                        jit::tracer::WARN_PYTHON_DATAFLOW);
    }
    if (constant->numel() <= kMaxCapturedElements && !constant->is_inference()) {
      Untraced untraced;
      activation->captured[constant->unsafeGetTensorImpl()] = {constant->clone(),
                                                               constant->_version()};
    }
  }
  Gil gil;
  ts_location found;
  if (gil && host().locate(activation->library_prefixes.get(), &found)) {
    const std::string text =
        std::string(found.file) + "(" + std::to_string(found.line) + "): " + found.function + "\n";
    auto [entry, is_new] = activation->sources.try_emplace(text);
    if (is_new) {
      entry->second = whole_source(text, found.file, found.line);
    }
    node->setSourceRange(entry->second);
  }
}

void forward_warning(const std::string &message) {
  try {
    call_host(*tracer_warning_hook, std::move(Reply().tuple(message)));
  } catch (const HostError &) {
    // Only outside our traces does the hook let a warning raise.
    TORCH_CHECK(false, "TracerWarning: ", message);
  }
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

ts_new ts_activation_begin(ts_state *state, ts_request request) {
  return guarded([&] {
    const std::vector<Cell> hooks = Cell(request).items();
    static std::once_flag once;
    HostObject on_warning = hooks[1].host_object();
    std::call_once(once, [&] { tracer_warning_hook = new HostObject(on_warning); });

    auto activation = std::make_shared<Activation>();
    activation->state = deref(state).shared;
    activation->library_prefixes = hooks[0].host_object();
    activation->inference_mode = c10::InferenceMode::is_enabled();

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
    // Importing torch replaces both hooks, and may come at any time.
    jit::tracer::setRecordSourceLocation(record_source);
    jit::tracer::setWarn(forward_warning);
    jit::tracer::setTracingState(activation->state->state);
    activation->state->owned->recorder = activation->thread;
    slot.activation = activation;
    return std::make_unique<ts_activation>(std::move(activation));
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
  });
}
