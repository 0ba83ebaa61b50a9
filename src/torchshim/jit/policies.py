"""`torch::jit::detail::ModulePolicy` and its siblings, which pick a module's slots."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchshim._common.argument_checks import INT64_MAX, instance, integer
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, constants, lib, take, take_typed
from torchshim._native.request import Request
from torchshim.jit.module import Module, SlotPolicy
from torchshim.jit.objects import ClassType
from torchshim.tensor import Values


def _cursor_target(module: Module, index: int) -> tuple[_ffi.ts_object, int]:
    native = instance("module", module, Module)._ptr
    return native, integer("index", index, -1, INT64_MAX, IndexError)


class SlotCursor(Handle, struct="ts_cursor"):
    """A slot of a module; index -1 is the module itself. Raises IndexError out of range."""

    _ptr: _ffi.ts_cursor

    def __init__(self, module: Module, index: int = -1) -> None:
        self._own(lib.ts_cursor_new(*_cursor_target(module, index)))

    def _target(self) -> tuple[Module, int]:
        return take_typed(lib.ts_cursor_get(self._ptr))

    @property
    def module(self) -> Module:
        return self._target()[0]

    @module.setter
    def module(self, module: Module) -> None:
        check(lib.ts_cursor_set(self._ptr, *_cursor_target(module, self.index)))

    @property
    def index(self) -> int:
        return self._target()[1]

    @index.setter
    def index(self, index: int) -> None:
        check(lib.ts_cursor_set(self._ptr, *_cursor_target(self.module, index)))

    def _summary(self) -> str:
        return f"{self.index} of {self.module.type.name}"


class _AllSlots:
    """Reads the C++ constant on use, so that importing compiles nothing."""

    def __get__(self, policy: object, owner: type[Policy]) -> bool:
        return check(lib.ts_policy_all_slots(owner._slots)) == 1


class Policy(SlotPolicy):
    """What the four policies share. Every member is static, as in C++."""

    all_slots = _AllSlots()

    def __init__(self) -> None:
        self._own(lib.ts_policy_new(self._slots))

    @classmethod
    def valid(cls, class_type: ClassType, i: int, value: object) -> bool:
        """Whether slot `i`, holding `value`, is one that this policy lists."""
        native = instance("class_type", class_type, ClassType)._ptr
        slot = integer("the slot", i, 0, INT64_MAX, IndexError)
        return check(lib.ts_policy_valid(cls._slots, native, slot, Values(value))) == 1

    @classmethod
    def create(cls, cursors: Iterable[SlotCursor], value: object) -> Any:
        """`value` as this policy's slot lists give it. Raises TypeError if it cannot be one."""
        path = Request([instance("each cursor", cursor, SlotCursor) for cursor in cursors])
        request = Values(value)
        return take(lib.ts_policy_create(cls._slots, path, request), request.wrap)


class ModulePolicy(Policy, struct="ts_policy"):
    """Picks submodules."""

    _slots = constants.TS_MODULES


class ParameterPolicy(Policy, struct="ts_policy"):
    """Picks parameters."""

    _slots = constants.TS_PARAMETERS


class BufferPolicy(Policy, struct="ts_policy"):
    """Picks buffers."""

    _slots = constants.TS_BUFFERS


class AttributePolicy(Policy, struct="ts_policy"):
    """Picks every slot."""

    _slots = constants.TS_ATTRIBUTES
