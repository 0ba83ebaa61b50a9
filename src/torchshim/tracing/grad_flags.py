"""Finds out which `with set_grad_enabled(flag)` blocks of a trace under `no_grad` have gradients.

A flag such as `is_grad_enabled() and self.training` is False there whatever the model means. So the
code is called again with gradients on, which shows each flag's other value.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torchshim._common.stack_frames import first_frame_outside, library_prefixes
from torchshim._common.torch_internals import is_torch
from torchshim._common.uninterrupted_exit import call_then_clean_up
from torchshim._workarounds import autograd_calls
from torchshim.errors import TraceError

_Site = tuple[CodeType, int]


def _site() -> _Site:
    frame: FrameType = first_frame_outside(sys._getframe(), library_prefixes())[0]
    return frame.f_code, frame.f_lineno or 0


class _Observer(autograd_calls.Watcher):
    """Notes the flag of each block that the code enters, by its line and in order."""

    def __init__(self) -> None:
        self.flags: dict[_Site, list[bool]] = collections.defaultdict(list)

    def call(
        self, member: str, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if member == "__enter__" and is_torch(owner, "set_grad_enabled"):
            self.flags[_site()].append(owner.mode)
        return original(owner, *args, **kwargs)


def _flags_with_gradients(call: Callable[[], object], model: list[Any]) -> dict[_Site, list[bool]]:
    import torch

    from torchshim.tracing.random_replay import RandomReplay
    from torchshim.tracing.verify.quiet import call_quietly
    from torchshim.tracing.verify.saved_state import Parts, SavedState

    observer, thread, saved = _Observer(), threading.get_ident(), SavedState(Parts(model, []))

    def observe() -> None:
        autograd_calls.start_watching(thread, observer)
        # No backward pass follows, so the activations need not be kept.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(id, _never_needed):
            RandomReplay(0).call(call)

    def clean_up() -> None:
        autograd_calls.stop_watching(thread, observer)
        saved.restore()

    # If the call fails, the blocks that it did not reach cannot run with gradients.
    with contextlib.suppress(Exception):
        call_then_clean_up(clean_up, call_quietly, observe)
    return observer.flags


def _never_needed(_: object) -> Any:
    raise TraceError("the code ran a backward pass")


class GradFlags:
    """The `with set_grad_enabled(...)` blocks that the traced code entered under `no_grad`."""

    def __init__(self) -> None:
        self._blocks: dict[_Site, list[tuple[int, bool]]] = collections.defaultdict(list)

    def note(self, number: int, flag: bool) -> None:
        self._blocks[_site()].append((number, flag))

    def really_enabled(
        self, call_again: Callable[[], object] | None, model: list[Any]
    ) -> list[int]:
        """The numbers of the blocks whose flag is False only because gradients are off."""
        doubtful = [site for site, blocks in self._blocks.items() if not all(f for _, f in blocks)]
        if call_again is None:
            for code, line in doubtful:
                if "is_grad_enabled" in code.co_names:
                    raise TraceError(
                        f"{code.co_filename}:{line}: a session under no_grad cannot tell whether "
                        "this block switches gradients off or follows its caller: switch gradients "
                        "on, or use torchshim.trace"
                    )
            return []
        observed = _flags_with_gradients(call_again, model) if doubtful else {}
        enabled = []
        for site in doubtful:
            blocks, flags = self._blocks[site], observed.get(site, [])
            if len(flags) != len(blocks):  # The code takes another path when it has gradients.
                flags = [bool(flags) and all(flags)] * len(blocks)
            enabled += [number for (number, _), flag in zip(blocks, flags, strict=True) if flag]
        return enabled
