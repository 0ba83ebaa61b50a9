// Adds methods in TorchScript text to a traced module, before that module is handed out.
#include <c10/util/ScopeExit.h>

#include "jit/runtime/ivalue.h"
#include "session.h"
#include "workarounds/checked_operators.h"
#include "workarounds/current_state.h"

using namespace torchshim;

ts_status ts_session_attribute(ts_session *handle, size_t layer, const char *text, size_t size,
                               ts_request cell) {
  return guarded([&] {
    jit::Module module(deref(handle).session->layers.at(layer));
    if (const std::string name(text, size); !module.hasattr(name)) {
      const c10::IValue value = Converter().infer(cell);
      module.register_attribute(name, c10::unshapedType(value.type()), value);
    }
  });
}

ts_status ts_session_compile(ts_session *handle, size_t layer, const char *source, size_t size) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    Untraced untraced;
    CheckedOperators checked;
    jit::Module module(session.layers.at(layer));
    const c10::ClassTypePtr type = module.type();
    const size_t before = type->methods().size();
    // libtorch adds the method before it compiles it.
    auto undo = c10::make_scope_exit([&] {
      while (type->methods().size() > before) {
        const c10::QualifiedName name = type->methods().back()->qualname();
        type->unsafeRemoveMethod(name.name());
        session.unit->unsafeRemoveMethod(name);
      }
    });
    module.define(std::string(source, size));
    undo.release();
  });
}
