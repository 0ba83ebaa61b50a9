"""Lets torch's own Python JIT accept a torch view as a `ScriptModule`.

Its functions accept only an instance of `ScriptModule`, and then read two private attributes. A
view cannot be a subclass, because `torch.export` and `DataParallel` would then pass it to that JIT
too. So only the code in `torch.jit` is told that it is one. Nothing here runs unless that code
does, so it is harmless on a torch without a Python JIT.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_set_class = vars(object)["__class__"].__set__


def _apparent_class(view: object) -> type:
    asker = sys._getframe(1).f_globals.get("__name__")
    is_jit = isinstance(asker, str) and asker.startswith("torch.jit.")
    return sys.modules["torch.jit"].ScriptModule if is_jit else type(view)


apparent_class = property(_apparent_class, _set_class)
"""Assign this to a class's `__class__`, which `isinstance` checks after the real class."""

PRIVATE_ATTRIBUTES = ("_c", "_concrete_type")


def script_module(fill: Callable[[Any, str], None]) -> Any:
    """Wraps a libtorch module, which `fill(holder, slot)` must store, in a `ScriptModule`.

    Torch has no function that wraps an object by its address, but it wraps what it reads in a slot.
    """
    import torch

    builder: Any = torch._C.ConcreteModuleTypeBuilder(torch.nn.Module)
    builder.add_attribute("held", torch._C.AnyType.get(), False, False)
    holder: Any = torch._C._create_module_with_type(builder.build().jit_type)
    fill(holder, "held")
    return sys.modules["torch.jit._recursive"].wrap_cpp_module(holder.getattr("held"))
