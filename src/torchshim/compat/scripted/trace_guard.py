"""Refuses a trace of scripted code that would be right only for the example.

Torch's tracer copies compiled code whole. Code that runs as Python leaves only the operators of one
run, so what it learns about its tensors must not decide which operators those are.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchshim._common.stack_frames import first_frame_outside, package_prefix
from torchshim._common.trees import leaves
from torchshim.compat.scripted.user_code import branches, is_user_file, names_in, user_forward
from torchshim.errors import TraceError

# The files whose frames lie between the user's call of a tensor method and the guard.
_RELAYS = (*(package_prefix("torch") + name for name in ("overrides.py", "_tensor.py")), __file__)
# These methods turn a value or a size into a Python value, which the trace then holds as a
# constant.
_CONVERSIONS = frozenset({
    "__array__", "__bool__", "__complex__", "__contains__", "__float__", "__index__", "__int__",
    "__len__", "allclose", "equal", "is_nonzero", "is_same_size", "item", "numpy", "storage_offset",
    "stride", "tolist",
})  # fmt: skip
_FACTS = (int, str, torch.dtype, torch.device, torch.layout)


@functools.lru_cache(maxsize=1024)
def _takes_single_items(code: CodeType, offset: int) -> bool:
    """Whether the tuple made at this offset is at once indexed by a constant, or unpacked."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    first, second, *_ = [*(each for each in later if each.opname != "CALL"), None, None]
    if first is None or first.opname == "UNPACK_SEQUENCE":
        return first is not None
    is_number = first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(first.argval) is int
    return is_number and second is not None and second.opname in ("BINARY_SUBSCR", "BINARY_OP")


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})"


def _state(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in (*vars(layer).items(), *layer._buffers.items()):
        if name not in ("_buffers", "_modules", "_parameters"):
            yield from leaves(value, name)


class TraceGuard(TorchFunctionMode):
    """Watches one call from Python into scripted code, while a trace is recorded."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._conversion: str | None = None
        self._fact: str | None = None
        """The first use of something that a trace fixes, such as a rank or a dtype."""
        self._pieces: str | None = None
        """The first list whose length may be a size, as that of `x.unbind()` is."""
        self._branching: CodeType | None = None
        self._counting: CodeType | None = None
        is_method = args and isinstance(args[0], torch.nn.Module)
        layers = filter(user_forward, args[0].modules() if is_method else ())
        self._states = [(layer, dict(_state(layer))) for layer in layers]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        frame = first_frame_outside(sys._getframe(), _RELAYS)[0]
        if not is_user_file(frame.f_code.co_filename):
            return result
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _CONVERSIONS:
            what = f"turns a tensor's value or size into a Python value, with {name}"
            self._conversion = self._conversion or f"{_place(frame)} {what}"
        elif isinstance(result, torch.Size):
            if not _takes_single_items(frame.f_code, frame.f_lasti):
                self._fact = self._fact or f"{_place(frame)} reads a tensor's whole shape"
        elif type(result) in (tuple, list) and not _takes_single_items(frame.f_code, frame.f_lasti):
            self._pieces = self._pieces or f"{_place(frame)} gets a list of tensors from {name}"
        elif isinstance(result, _FACTS) and args and isinstance(args[0], torch.Tensor):
            self._fact = self._fact or f"{_place(frame)} reads a tensor's {name}"
        return result

    def note_code(self, code: CodeType) -> None:
        if branches(code):
            self._branching = self._branching or code
        if "len" in (names := names_in(code)):
            self._counting = self._counting or code
        if "training" in names:
            self._fact = self._fact or f"{code.co_name} reads the training mode"

    def _problems(self) -> Iterator[str]:
        if self._conversion:
            yield self._conversion
        for read, code, use in (
            (self._fact or self._pieces, self._branching, "a branch or loop"),
            (self._pieces, self._counting, "a call of len"),
        ):
            if read and code:
                where = f"{code.co_name} ({code.co_filename}, line {code.co_firstlineno})"
                yield f"{read}, on which {use} in {where} may depend"
        for layer, before in self._states:
            after = dict(_state(layer))
            for name in {**before, **after}:
                if before.get(name, before) is not after.get(name, after):
                    yield f"{type(layer).__name__} changes its attribute {name}"

    def check(self) -> None:
        """Raises TraceError for the first problem. Raising in an operator would break the trace."""
        for problem in self._problems():
            raise TraceError(
                "the traced code calls what torchshim's script() left to run as Python, and a "
                f"trace would keep only what the example did there: {problem}. Use torch's own "
                "compiler, which torchshim.compat.install() adds while torch has it, or trace "
                "the code without scripting it and check the result with torchshim.verify"
            )
