"""Running two programs on the same random numbers, without disturbing other threads."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch

from torchshim._common.sole_thread import SoleThread
from torchshim._common.stack_frames import first_frame_outside, library_prefixes
from torchshim._common.uninterrupted_exit import call_then_clean_up
from torchshim._workarounds.private_generator import call_with_private_generator

T = TypeVar("T")

SEEDS_ITSELF = "the original seeds torch's generator, which a trace does not repeat"


def global_torch_generators() -> tuple[torch.Generator, ...]:
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return torch.default_generator, *gpus


def _global_states() -> list[tuple[Callable[[Any], object], Any]]:
    """The setter and the present state of each global generator."""
    return [
        (random.setstate, random.getstate()),
        (np.random.set_state, np.random.get_state(legacy=False)),
        *((each.set_state, each.get_state()) for each in global_torch_generators()),
    ]


class RandomReplay:
    """Runs functions so that each one draws the same random numbers.

    Torch's CPU operators draw from a private generator. Python's, NumPy's and the GPUs' generators
    cannot be made private. They are rewound after each call, but only if no other thread may have
    drawn from them meanwhile.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._has_drawn = False

    def call(self, function: Callable[[], T]) -> T:
        sole_thread, states = SoleThread(), _global_states()

        def rewind() -> None:
            for set_state, state in states if sole_thread.holds() else ():
                set_state(state)

        result, drew = call_then_clean_up(
            rewind, lambda: call_with_private_generator(function, self._seed)
        )
        self._has_drawn |= drew
        return result

    def seeding_line(self, function: Callable[[], object]) -> tuple[str, int] | None:
        """The file and line at which `function` seeds torch's global generator, if it does.

        A comparison cannot show that, since operators draw from the private generator. The search
        runs only if an earlier call drew random numbers, and no profiler is running.
        """
        places = []

        def watch(frame: FrameType, event: str, callee: Any) -> None:
            if (
                event == "c_call"
                and callee.__name__ == "manual_seed"
                and callee.__self__ is torch.default_generator
            ):
                user = first_frame_outside(frame, library_prefixes())[0]
                places.append((user.f_code.co_filename, user.f_lineno))

        def watched() -> None:
            sys.setprofile(watch)
            function()

        if self._has_drawn and sys.getprofile() is None:
            call_then_clean_up(lambda: sys.setprofile(None), self.call, watched)
        return places[0] if places else None
