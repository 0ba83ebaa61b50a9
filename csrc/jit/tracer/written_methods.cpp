// Adds a method in TorchScript text to a traced module, with the compiler that reads archives.
#include <c10/util/ScopeExit.h>

#include "jit/runtime/ivalue.h"
#include "session.h"
#include "workarounds/current_state.h"
#include "workarounds/integer_division.h"

using namespace torchshim;

// `attributes` holds the plain values that the method needs of its module, by name.
ts_status ts_session_compile(ts_session *handle, size_t layer, const char *source, size_t size,
                             ts_request attributes) {
  return guarded([&] {
    Session &session = *deref(handle).session;
    StateAccess access(join_locks(session.locks), Access::Write);
    Untraced untraced;
    CheckedDivision checked;
    jit::Module module(session.layers.at(layer));
    for (const auto &[name, cell] : Cell(attributes).pairs()) {
      if (!module.hasattr(name.text())) {
        const c10::IValue value = Converter().infer(cell);
        module.register_attribute(name.text(), c10::unshapedType(value.type()), value);
      }
    }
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
