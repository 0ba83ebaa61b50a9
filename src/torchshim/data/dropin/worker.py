"""What runs in torch's worker processes: each batch comes back with what reading it has changed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchshim.data.dropin.order import Mark
from torchshim.data.dropin.streams import Stream
from torchshim.data.dropin.torch_iterators import captured_error, replace_fetchers
from torchshim.data.gathering import Gathering
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.torch_internals import pinned
from torchshim.data.variables import only, variables_of_dataset

Task = tuple[int, Any] | None
"""A batch's number and indices. None is an empty task, which skips one worker's turn."""

_STREAM = "stream "


@dataclasses.dataclass
class Report:
    worker: int
    number: int | None = None
    changes: Mark = dataclasses.field(default_factory=dict)  # to the worker's mark
    has_batch: bool = False
    batch: Any = None
    error: Any = None

    def pin_memory(self) -> Report:
        return dataclasses.replace(self, batch=pinned(self.batch))


def stream_mark_in(mark: Mark) -> Mark:
    return {name.removeprefix(_STREAM): value for name, value in only(mark, _STREAM).items()}


class _Worker:
    """The fetcher that torch's worker loop uses in every pass, in place of its own."""

    def __init__(self, start: WorkerStart, number: int, dataset: Any) -> None:
        self._start, self._number, self._dataset = start, number, dataset
        self._saved = start.marks[number]
        self._reported: Mark | None = None
        self._stream: Stream | None = None

    def open(self, open_fetcher: Callable[[], Any], collate_fn: Any) -> _Worker:
        is_stream = isinstance(self._dataset, IterableDataset)
        saved, self._saved = self._saved, {}
        if self._reported is None:
            self._variables = variables_of_dataset(self._dataset, collate_fn, is_stream)
            # Only changes are sent to the loop's process, so most datasets' marks stay empty.
            self._reported = self._variables.generator_states() | saved
        self._is_first, self._has_ended = True, False
        self._reported["is_over"] = True  # the loop's process assumes this until the first report
        if not is_stream:
            self._variables.restore(saved)
            self._fetcher = open_fetcher()
            self._gathering = (
                Gathering(self._dataset, collate_fn) if self._start.is_native else None
            )
            return self
        stream = Stream(self._dataset, self._variables, open_fetcher, self._start.stream_indices)
        mark = stream_mark_in(saved)
        if mark and not saved["is_over"]:
            stream.resume(mark, self._start.may_resume_itself)
            self._variables.restore(only(saved, *GLOBAL_NAMES) if mark["anchor"] else saved)
        else:
            if mark:
                stream.finish(mark, may_have_ended=False)
                self._variables.restore(saved)
            stream.open(self._stream.mark if self._stream else mark or None)
        self._stream = stream
        return self

    def fetch(self, task: Task) -> Report:
        if task is None:
            return Report(self._number)
        if self._has_ended:
            raise StopIteration
        report, variables = Report(self._number, task[0], has_batch=True), self._variables
        try:
            if self._stream is not None:
                report.batch = self._stream.fetch()
            else:
                variables.make_missing_generators(functools.partial(self._fetcher.fetch, task[1]))
                batch = self._gathering and self._gathering.gather_indices(task[1])
                report.batch = self._fetcher.fetch(task[1]) if batch is None else batch
        except Exception as error:
            if isinstance(error, StopIteration) and self._stream is not None:
                report.has_batch, self._has_ended = False, True
            else:
                report.error = captured_error(self._number)
        if self._is_first:
            self._is_first = False
            variables.find_generators()
        mark = variables.snapshot() | {"is_over": False}
        if self._stream is not None:
            mark |= {_STREAM + name: value for name, value in self._stream.mark.items()}
        known, self._reported = self._reported or {}, mark
        report.changes = {k: v for k, v in mark.items() if k not in known or known[k] != v}
        return report


@dataclasses.dataclass
class WorkerStart:
    """The `worker_init_fn` that torch is given. It calls the user's first."""

    user_init: Callable[[int], object] | None
    marks: list[Mark]
    stream_indices: Any
    may_resume_itself: bool
    is_native: bool

    def __call__(self, number: int) -> None:
        if self.user_init is not None:
            self.user_init(number)
        info: Any = get_worker_info()
        replace_fetchers(info.dataset, _Worker(self, number, info.dataset).open)
