"""The recorders that `torchshim record` puts on every DDP model of a process."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from torchshim.ddp.recording import identity
from torchshim.ddp.recording.record_format import AFTER_CUT, FORMAT_VERSION
from torchshim.ddp.recording.recorder import Recorder

_recorders: list[_AutomaticRecorder] = []
_told: set[str] = set()


class _AutomaticRecorder(Recorder):
    _gives_way = True

    def end_if_unused(self) -> bool:
        if is_gone := self._model() is None:
            self.__exit__(None, None, None)
        return is_gone


def record(model: Any, folder: str, every: int | None, hang_after: float) -> None:
    if model.logger is None:
        pass_over("DDP with every all-reduce delayed", folder)
        return
    _recorders[:] = [recorder for recorder in _recorders if not recorder.end_if_unused()]
    recorder = _AutomaticRecorder(model, folder, every, hang_after)
    recorder.__enter__()
    _recorders.append(recorder)


def pass_over(wrapper: str, folder: str) -> None:
    """Says, now and to whoever reads the folder, why a distributed model is not recorded."""
    import torch.distributed as dist

    if wrapper in _told or not dist.is_initialized() or dist.get_rank() != 0:
        return
    _told.add(wrapper)
    reason = f"the job uses {wrapper}, which keeps no DDP logging data and so has no timings"
    print(f"torchshim: a model is not recorded: {reason}", file=sys.stderr)
    note = {"version": FORMAT_VERSION, "run": identity.run_id(), "unrecorded": reason}
    with Path(folder, "rank0.jsonl").open("a") as file:
        file.write("\n" * bool(file.tell()) + json.dumps({**note, AFTER_CUT: True}) + "\n")


def finish(error: BaseException | None) -> None:
    while _recorders:
        _recorders.pop().__exit__(None, error, None)


os.register_at_fork(after_in_child=_recorders.clear)
