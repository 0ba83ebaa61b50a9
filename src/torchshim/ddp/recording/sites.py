"""Numbering the places in a script where time is spent or collectives are called."""

from __future__ import annotations

import functools
import itertools
import os
import re
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from torchshim.ddp.recording.bytecode import discards_result, loops_around
from torchshim.ddp.recording.stacks import Origin, origin_of

UNKNOWN_SITE = 0
_MAX_SITES = 5000
_USER, _LIBRARY = Origin.USER, Origin.LIBRARY  # an enum's members are slow to look up
_OURS = os.path.dirname(__file__)
# Losses, layers, clipping, scaling and compiled code, when they run outside any timed call.
_TRAINING_CODE = re.compile(
    r"/torch/(nn/(functional|utils/|modules/(?!module\.|container\.))|optim/|amp/|_dynamo/)"
    r"|/torchinductor_"
)

LoopCode = dict[int, tuple[CodeType, int]]
"""The functions that were on the stack in a backward pass, by id, each with its offset."""


@functools.lru_cache(maxsize=4096)
def _classified(file: str) -> tuple[Origin, bool]:
    return origin_of(file), _TRAINING_CODE.search(file) is not None


def loop_code_of(frame: FrameType | None) -> LoopCode:
    found = {}
    while frame is not None:
        if origin_of(frame.f_code.co_filename) is not Origin.MACHINERY:
            found[id(frame.f_code)] = frame.f_code, frame.f_lasti
        frame = frame.f_back
    return found


def _has_left_loop(frame: FrameType | None, loop_code: LoopCode) -> bool:
    """Whether the thread is past all the loops of the function that holds the training loop."""
    while frame is not None:
        code, offset = loop_code.get(id(frame.f_code), (None, 0))
        if code is not None and (loops := loops_around(code, offset)):
            return frame.f_lasti not in loops[-1].offsets
        frame = frame.f_back
    return any(loops_around(code, offset) for code, offset in loop_code.values())


def _is_module_method(code: CodeType) -> bool:
    """Whether a subclass of `nn.Module` defines the function."""
    classes: list[type] = [torch.nn.Module]
    for cls in classes:
        method = vars(cls).get(code.co_name)
        if isinstance(method, FunctionType) and method.__code__ is code:
            return True
        classes += type.__subclasses__(cls)
    return False


def _role_of_call(loop: FrameType, offset: int, callee: CodeType) -> str:
    """The role of a call in the training loop; see `Site`."""
    if discards_result(loop.f_code, offset):
        return "effect"
    # `model.forward(x)` and `model.loss(x)` bypass the timer of module calls, but are not input.
    is_direct = (
        origin_of(loop.f_code.co_filename) is _USER
        and origin_of(callee.co_filename) is not Origin.MACHINERY
    )
    return "training" if is_direct and _is_module_method(callee) else "value"


def _place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


class Sites:
    """`definitions` grows by one line of the file for each new site."""

    def __init__(self, definitions: list[dict[str, Any]]) -> None:
        self._definitions = definitions
        self._numbers: dict[object, int] = {}
        self._foreign = {UNKNOWN_SITE}
        self._counter = itertools.count(1)

    def is_foreign(self, site: int) -> bool:
        """Whether none of its frames is the user's."""
        return site in self._foreign

    def of(
        self,
        frame: FrameType | None,
        phase: str,
        loop_code: LoopCode,
        only_caller: bool = False,
        could_be_native: bool = False,
    ) -> int:
        """The number of the site where `frame` is.

        A site keeps the user's two innermost frames, and the outermost one in the training loop.
        """
        own: list[FrameType] = []
        library = loop = callee = None
        is_training_code = is_in_call = is_inside = False
        while frame is not None and not (own and loop):
            code = frame.f_code
            origin, trains = _classified(code.co_filename)
            if origin is _USER:
                own.append(frame)
            elif origin is _LIBRARY and library is None and not own:
                library = code.co_filename, code.co_firstlineno, code.co_name
            if loop is None:
                if id(code) in loop_code:
                    loop, is_inside = frame, bool(own)
                else:
                    callee = code
                    is_training_code |= trains
                    is_in_call = is_in_call or not code.co_filename.startswith(_OURS)
            frame = frame.f_back
        kept = own[-1:] if only_caller else own[:2] + own[2:][-1:] * (loop is not None)
        where = (*([library] if library and not only_caller else ()), *map(_place, kept))
        offset = loop.f_lasti if loop and is_in_call and phase == "other" else None
        key = phase, where, is_training_code and phase == "other", offset, could_be_native
        if (number := self._numbers.get(key)) is not None:
            return number
        if len(self._numbers) >= _MAX_SITES:
            return UNKNOWN_SITE
        definition: dict[str, object] = {"phase": phase, "where": where}
        if loop is not None and not is_inside:
            definition["framework"] = True
        if phase in ("other", "wait") and loop_code and _has_left_loop(loop, loop_code):
            definition["after_loop"] = True
        if could_be_native:
            definition["could_be_native"] = True
        if key[2]:
            definition["role"] = "training"
        elif loop is not None and offset is not None and callee is not None:
            definition["role"] = _role_of_call(loop, offset, callee)
        # Two threads may each number the same site, which does no harm.
        self._definitions.append({"site": (number := next(self._counter)), **definition})
        self._numbers[key] = number
        if not own:
            self._foreign.add(number)
        return number
