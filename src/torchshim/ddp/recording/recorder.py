"""Saving a running job's logging maps: `Recorder`."""

from __future__ import annotations

import os
import time
import weakref
from pathlib import Path
from typing import Any

from torchshim import _torch
from torchshim._checks import integer
from torchshim.ddp.recording.record_file import RecordFile

MAX_EVERY = 2**31 - 1
_DDP_SAMPLE_RATE = 100  # DDP has a setter for its rate, but no getter

_model_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_taken_ids: set[tuple[str, str]] = set()


def _run_id() -> str:
    """The first rank to ask puts its own proposal in the job's store. Nobody waits for anybody."""
    import torch.distributed as dist

    proposal = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"
    key = f"torchshim/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return store.compare_set(key, "", proposal).decode()


def _model_id(model: Any, run: str) -> str:
    """The class name, made unique in the order in which every rank records its models."""
    import torch.distributed as dist

    if model not in _model_ids:
        members = dist.get_process_group_ranks(model.process_group)
        is_subgroup = len(members) < dist.get_world_size()
        name = type(_torch.uncompiled(model.module)).__name__ + (
            f" (group of rank {members[0]})" if is_subgroup else ""
        )
        numbered = (f"{name}#{n}" if n > 1 else name for n in range(1, len(_taken_ids) + 2))
        _model_ids[model] = next(free for free in numbered if (run, free) not in _taken_ids)
        _taken_ids.add((run, _model_ids[model]))
    return _model_ids[model]


class _SamplingLogger:
    """Stands in for DDP's logger, which is refreshed at the start of each synchronized forward.

    Unlike a forward hook, it is left out when the model is copied or pickled.
    """

    def __init__(self, logger: Any, recorder: Recorder) -> None:
        self.logger = logger
        self._recorder = recorder

    def set_runtime_stats_and_log(self) -> None:
        self.logger.set_runtime_stats_and_log()
        self._recorder._sample(self.logger)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)


class Recorder:
    """Appends a DistributedDataParallel's maps to `folder/rank<N>.jsonl`, every `every` steps.

    It adds no collective. If the disk fills up it warns once, and training goes on.
    """

    def __init__(self, ddp_model: Any, folder: str | os.PathLike[str], every: int = 1) -> None:
        self._model = weakref.ref(_torch.unwrap_ddp(ddp_model))
        self._folder = Path(folder).absolute()
        self._every = integer("every", every, 1, MAX_EVERY)
        self._file: RecordFile | None = None
        self._identity: dict[str, str] = {}
        self._maps: tuple[dict[str, str], dict[str, int]] = ({}, {})
        self._written_iteration = -1

    def __enter__(self) -> Recorder:
        import torch.distributed as dist

        model = self._model()
        if model is None or self._file is not None or isinstance(model.logger, _SamplingLogger):
            raise ValueError("this model is already being recorded, or no longer exists")
        if not dist.is_initialized():
            raise ValueError("the process group is destroyed, so there is nothing to record")
        run = _run_id()
        self._identity = {"run": run, "model": _model_id(model, run)}
        self._maps = _torch.logger_maps(model.logger)
        file = RecordFile(self._folder / f"rank{dist.get_rank()}.jsonl")
        self._write(file, started_ns=time.time_ns(), **_torch.ddp_layout(model))
        self._file = file
        _torch.set_ddp_sample_rate(model, self._every)
        model.logger = _SamplingLogger(model.logger, self)
        return self

    def _write(self, file: RecordFile, **more: object) -> None:
        strs, ints = self._maps
        self._written_iteration = ints["iteration"]
        file.append({**self._identity, **more, "strs_map": strs, "ints_map": ints})

    def _sample(self, logger: Any) -> None:
        self._maps = _torch.logger_maps(logger)
        iteration = self._maps[1]["iteration"]
        # DDP also samples its first ten steps, whatever the rate.
        if self._file and iteration != self._written_iteration and iteration % self._every == 0:
            self._write(self._file)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (file := self._file) is None:
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        before = self._maps
        if (model := self._model()) is not None:
            if error is None:
                model.logger.set_runtime_stats_and_log()  # the maps lag a step behind
            model.logger = model.logger.logger
            _torch.set_ddp_sample_rate(model, _DDP_SAMPLE_RATE)
            self._maps = _torch.logger_maps(model.logger)
        if error is not None:
            self._write(file, exception=f"{type(error).__name__}: {error}".removesuffix(": "))
        elif self._maps[0].get("error") != before[0].get("error"):
            self._write(file)
        self._file = None
        file.close()

    def __repr__(self) -> str:
        status = "recording" if self._file else "not recording"
        return f"<Recorder {status} to {str(self._folder)!r}, every {self._every} step(s)>"
