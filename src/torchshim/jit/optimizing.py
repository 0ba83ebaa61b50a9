"""Freezing and tuning a module, and the setting of libtorch's fuser."""

from __future__ import annotations

from collections.abc import Iterable

from torchshim._common.argument_checks import instance, integer, wrong_type
from torchshim._native.library import lib, take, take_typed
from torchshim._native.request import Request
from torchshim.jit.module import Module

_BEHAVIOURS = ("STATIC", "DYNAMIC")


def frozen(module: Module, preserved: Iterable[str] | None, optimize_numerics: bool) -> Module:
    """A copy with its submodules inlined, and its attributes as constants."""
    if isinstance(preserved, str):
        raise wrong_type("what to preserve", "a list of names", preserved)
    names = Request([instance("each name to preserve", name, str) for name in preserved or ()])
    return take_typed(lib.ts_module_freeze(module._ptr, names, bool(optimize_numerics)))


def keep_tuned_copy(module: Module) -> None:
    """Gives a frozen module a copy with operators for this machine. The copy cannot be saved."""
    module._tuned = take_typed(lib.ts_module_tune(module._ptr))


def drop_tuned_copy(module: Module) -> None:
    module._tuned = None


def fastest_form(module: Module) -> Module:
    """The module's tuned copy if it has one, or else the module."""
    return module if module._tuned is None else module._tuned


def swap_fusion_strategy(strategy: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Sets the fusion strategy for the whole process, and returns the old one."""
    stages = []
    for behaviour, depth in strategy:
        if behaviour not in _BEHAVIOURS:
            raise ValueError(f"a fusion is 'STATIC' or 'DYNAMIC', not {behaviour!r}")
        stages.append((behaviour == "DYNAMIC", integer("a fusion's depth", depth, 0)))
    old = take(lib.ts_set_fusion_strategy(Request(stages)))
    return [(_BEHAVIOURS[dynamic], depth) for dynamic, depth in old]
