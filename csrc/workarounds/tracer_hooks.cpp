#include "tracer_hooks.h"

#include "jit/tracer/session.h"

namespace torchshim {
namespace {

HostObject *tracer_warning_hook = nullptr; // never freed: it would outlive the interpreter

jit::SourceRange whole_source(const std::string &text, std::optional<std::string> file,
                              size_t line) {
  return {std::make_shared<jit::Source>(text, std::move(file), line), 0, text.size()};
}

// What torch records: the whole Python stack.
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
    capture_constant(*constant, *activation);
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

// Must not throw: `bool(tensor)` warns from where nothing catches C++ exceptions.
void forward_warning(const std::string &message) {
  try {
    call_host(*tracer_warning_hook, std::move(Reply().tuple(message)));
  } catch (const HostError &error) {
    if (Activation *activation = current_activation()) {
      activation->hook_error = error.exception; // raised when the trace ends
    } else if (Gil gil; gil) {
      host().set_exception(error.exception.get()); // as torch's own hook leaves it
    }
  } catch (const Error &) {
    // The interpreter has gone, so there is nobody to warn.
  }
}

} // namespace

void install_tracer_hooks(HostObject on_warning) {
  static std::once_flag once;
  std::call_once(once, [&] { tracer_warning_hook = new HostObject(on_warning); });
  jit::tracer::setRecordSourceLocation(record_source);
  jit::tracer::setWarn(forward_warning);
}

} // namespace torchshim
