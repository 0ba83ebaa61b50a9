"""Noticing an optimizer step on gradients that the ranks have not shared."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from torchshim.ddp.recording.collective_log import CollectiveLog
from torchshim.ddp.recording.stacks import stack_of_thread, telling_frames

_STEPS_ALONE = 10


def gradient_bytes(parameters: Iterable[Any]) -> int:
    return sum(p.numel() * p.element_size() for p in parameters if p.requires_grad)


class SyncCheck:
    """Notes a model's first such step, and withdraws the note if the script averages by hand.

    Local SGD and hand-written reductions both step after `no_sync` on purpose.
    """

    def __init__(self, size: int, log: CollectiveLog, write: Callable[[Any], None]) -> None:
        self._size, self._log, self._write = size, log, write
        self._reduced_before = log.reduced_bytes
        self._model_calls_before = log.model_calls
        log.watched, log.is_watched_reduced = None, False
        self._told: str | None = None
        self._is_averaged = False

    def _look_for_averaging(self) -> None:
        before, self._reduced_before = self._reduced_before, self._log.reduced_bytes
        if not self._is_averaged and self._reduced_before - before >= self._size / 2 > 0:
            self._is_averaged = True
            if self._told in ("no_sync", "bypassed", "never"):
                self._told = None
                self._write({"unsynced": None})

    def at_ddp_step(self, step: int, cause: str | None) -> None:
        """`cause` is None if DDP has reduced the gradients."""
        self._look_for_averaging()
        if cause is not None and not self._is_averaged:
            self._tell(step, cause)

    def at_plain_step(
        self, step: int, at_first_pass: int, at_last_pass: int, gradient: Callable[[], Any]
    ) -> None:
        """`at_first_pass` and `at_last_pass` are `reduced_bytes` as those backward passes began."""
        log = self._log
        early, late = at_last_pass - at_first_pass, log.reduced_bytes - at_last_pass
        was_reduced_after, log.is_watched_reduced, log.watched = log.is_watched_reduced, False, None
        self._look_for_averaging()
        # A reduced loss is a few bytes. Tensor parallelism reduces as much in every pass.
        if early >= self._size / 2 > 0 and late <= min(early / 8, early / 1000 + 64):
            self._tell(step, "early")
        elif early + late < self._size / 2:
            if was_reduced_after:
                self._tell(step, "late")
            elif step == _STEPS_ALONE and not self._is_averaged and self._shares_nothing():
                self._tell(step, "never")
            log.watched = gradient

    def _shares_nothing(self) -> bool:
        """False for a pipeline or a split model, whose ranks exchange tensors in their passes."""
        return self._log.model_calls == self._model_calls_before

    def _tell(self, step: int, cause: str) -> None:
        if self._told is None:
            self._told = cause
            where = telling_frames(stack_of_thread(get_ident()))
            self._write({"unsynced": cause, "at_step": step, "where": where})
