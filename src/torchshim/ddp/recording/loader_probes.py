"""Marks the waits for a torch DataLoader whose dataset torchshim could read natively."""

from __future__ import annotations

import contextlib
import weakref
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling as is_compiling
from torch.utils.data import dataloader

from torchshim.ddp.recording.patches import Patches
from torchshim.ddp.recording.timeline import Timeline

_MAX_LOADERS = 32  # a program may make one for every step, and each takes milliseconds to judge


class _Verdicts:
    def __init__(self) -> None:
        self.passes = weakref.WeakSet[Any]()  # the iterators of the loaders that would be native
        self._known, self._left = weakref.WeakKeyDictionary[Any, bool](), _MAX_LOADERS

    def note(self, loader: Any, iterator: Any) -> None:
        from torchshim.data.dropin.reading_mode import would_be_native

        with contextlib.suppress(Exception):  # advice is no reason to stop a job
            if loader not in self._known and self._left:
                self._left, self._known[loader] = self._left - 1, False
                self._known[loader] = would_be_native(loader)
            if self._known.get(loader):
                self.passes.add(iterator)


def _begin_probe(call: Any, timelines: dict[int, Timeline], verdicts: _Verdicts) -> Any:
    def probe(loader: Any) -> Any:
        iterator = call(loader)
        if not is_compiling() and get_ident() in timelines:
            verdicts.note(loader, iterator)
        return iterator

    return probe


def _batch_probe(call: Any, timelines: dict[int, Timeline], verdicts: _Verdicts) -> Any:
    def probe(iterator: Any) -> Any:
        if is_compiling() or (timeline := timelines.get(get_ident())) is None:
            return call(iterator)
        timeline.could_be_native = bool(verdicts.passes) and iterator in verdicts.passes
        try:
            return call(iterator)
        finally:
            timeline.could_be_native = False

    return probe


def install(patches: Patches, timelines: dict[int, Timeline]) -> None:
    verdicts = _Verdicts()
    patches.wrap(dataloader.DataLoader, "__iter__", _begin_probe, timelines, verdicts)
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", _batch_probe, timelines, verdicts)
