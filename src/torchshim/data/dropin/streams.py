"""Reading an `IterableDataset` so that it can be resumed, in a worker or in the loop's process.

A mark holds an anchor (the latest state that the stream gave) or else the start of the pass, and
the number of batches read since. Resuming reads those again, and checks the last few against
checksums.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from torchshim._common.stack_frames import user_stacklevel
from torchshim.data.dropin import hub_streams
from torchshim.data.dropin.batch_checksum import batch_checksum
from torchshim.data.dropin.draw_log import DrawLog
from torchshim.data.dropin.order import Mark
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.variables import (
    Frozen,
    Variables,
    frozen_state,
    has_state,
    only,
    only_generators,
)

_CHECKED_BATCHES = 4
_STATE_BYTES_PER_BATCH = 2**16  # a larger state is taken less often


class Stream:
    """One pass. `open_fetcher` gives torch's fetcher, which calls `iter(dataset)`."""

    def __init__(
        self, dataset: Any, variables: Variables, open_fetcher: Callable[[], Any], indices: Any
    ) -> None:
        self._dataset, self._variables, self._open_fetcher = dataset, variables, open_fetcher
        self._indices = indices
        self._may_use_state = not hub_streams.has_shuffle_buffer(dataset)
        self._maps_in_batches = hub_streams.maps_in_batches(dataset)
        self._held: list[Any] = []  # a batch that `resume` read ahead, to be handed out next
        self._has_loaded_state = False

    def _begin(self) -> None:
        self._log = DrawLog(self._variables, _CHECKED_BATCHES)
        self._log.watched = list(only(self._variables.generators, *GLOBAL_NAMES))
        self._fetcher = self._log.run(-1, self._open_fetcher)
        self._log.entries.clear()

    def open(self, previous: Mark | None) -> None:
        """Starts a pass. A stateful stream continues from `previous`, the last pass's mark."""
        start = self._variables.snapshot()
        before: Mark | Frozen | None = None
        if previous is not None and previous["anchor"] is not None:
            before = previous
        elif self._may_use_state and has_state(self._dataset):
            before = hub_streams.starting_state(self._dataset)
        self._begin()
        self.mark: Mark = {
            "start": start,
            "before": before,  # how to reach the pass's start; needed until there is an anchor
            "anchor": None,  # states of the stream, its iterator and the generators
            "earlier": None,  # the anchor before, and the batches between the two
            "since": 0,
            "first": None,  # the checksum of the pass's first batch, if there is no anchor
            "checks": [],
            "log": [],
            "uses": sorted(self._log.used),
            "ended": False,
        }

    def _anchor(self) -> Any:
        mark, owners = self.mark, (self._dataset, self._fetcher.dataset_iter)
        if not self._may_use_state or not any(map(has_state, owners)):
            return None
        if self._maps_in_batches and self._log.used and mark["anchor"] is None:
            return None
        if self._fetcher.ended:
            return None  # a state from after the end may not restart the stream
        if (anchor := mark["anchor"]) is not None:
            size = sum(len(state or b"") for state in anchor[:2])
            if mark["since"] < size // _STATE_BYTES_PER_BATCH:
                return None
        states = [frozen_state(each) if has_state(each) else None for each in owners]
        return [*states, self._variables.generator_states()] if any(states) else None

    def fetch(self) -> Any:
        if self._held:
            return self._held.pop()
        mark = self.mark
        since, check = mark["since"] + 1, None
        try:
            batch = self._log.run(
                mark["since"], functools.partial(self._fetcher.fetch, self._indices)
            )
            if (anchor := self._anchor()) is None:
                check = batch_checksum(batch)
            else:
                earlier = mark["anchor"] and [mark["anchor"], since]
                mark, since = (
                    mark | {"anchor": anchor, "earlier": earlier, "checks": [], "before": None},
                    0,
                )
                self._log.entries.clear()
            return batch
        except StopIteration:
            mark, since = mark | {"ended": True}, mark["since"]
            raise
        finally:
            checks = mark["checks"]
            if since > mark["since"]:
                checks = [*checks, check][-_CHECKED_BATCHES:]
            self.mark = mark | {
                "since": since,
                "first": mark["first"] if mark["since"] else check,
                "checks": checks,
                "log": list(self._log.entries),
                "uses": sorted(self._log.used),
                "ended": mark["ended"] or self._fetcher.ended,
            }
            if self._has_loaded_state:
                self._has_loaded_state = False
                hub_streams.forget_loaded_state(self._dataset)

    def _go_to(self, mark: Mark, anchor: Any, batches: int) -> list[int | None]:
        """Restores the anchor and rereads `batches` batches. Returns the last ones' checksums."""
        hub_streams.forget_loaded_state(self._dataset)
        if isinstance(before := mark["before"], Frozen):
            self._dataset.load_state_dict(before.thawed())
        elif before is not None:
            self.finish(before, may_have_ended=False)
        self._variables.restore(mark["start"])
        if anchor is not None:
            self._variables.restore(only(anchor[2], "generator"))
            if anchor[0] is not None:
                self._dataset.load_state_dict(anchor[0].thawed())
        self._begin()
        if anchor is not None:
            if anchor[1] is not None:
                self._fetcher.dataset_iter.load_state_dict(anchor[1].thawed())
            self._variables.restore(only(anchor[2], *GLOBAL_NAMES))
        self._has_loaded_state = True
        return self._read_again(mark, range(batches), [])

    def _read_again(self, mark: Mark, numbers: range, checks: list[int | None]) -> list[int | None]:
        log = dict(mark["log"])
        for number in numbers:
            self._variables.restore(only_generators(log.get(number, {})))
            try:
                batch = self._fetcher.fetch(self._indices)
                if number >= numbers.stop - _CHECKED_BATCHES:
                    checks.append(batch_checksum(batch))
            except StopIteration:
                break
            except Exception:  # the loop went on after this error
                checks.append(None)
        return checks[-_CHECKED_BATCHES:]

    def _has_more(self) -> bool:
        with contextlib.suppress(StopIteration):
            self._fetcher.fetch(self._indices)
            return True
        return False

    def _resumes_itself(self, mark: Mark) -> bool:
        """Restarts the pass. Returns True, and goes on, if its first batch is not the saved one."""
        self._variables.restore(mark["start"])
        self.open(None)
        self._variables.restore(only_generators(dict(mark["log"]).get(0, {})))
        with contextlib.suppress(StopIteration):
            self._held = [self.fetch()]
        if self.mark["first"] == mark["first"]:
            self._held = []
            return False
        warnings.warn(
            "the IterableDataset starts with another batch than in the saved run, so it is taken "
            "to resume by itself, and none of its batches is skipped",
            stacklevel=user_stacklevel(),
        )
        return True

    def resume(self, mark: Mark, may_resume_itself: bool) -> None:
        """Raises ValueError if the stream does not give the saved batches again."""
        is_replayed = mark["anchor"] is None and mark["since"] and not mark["ended"]
        if is_replayed and may_resume_itself and mark["before"] is None:
            if self._resumes_itself(mark):
                return
            checks = self._read_again(mark, range(1, mark["since"]), [mark["first"]])
        elif not mark["ended"]:
            checks = self._go_to(mark, mark["anchor"], mark["since"])
        if is_replayed and not any(mark["checks"]):
            message = "the IterableDataset's batches hold no values by which to check its resume"
            warnings.warn(message, stacklevel=user_stacklevel())
        if mark["ended"]:
            self.finish(mark, may_have_ended=False)
            if mark["anchor"] is None and mark["before"] is None:
                self._begin()
            self._fetcher.ended = True
        elif checks != mark["checks"]:
            raise ValueError(
                "the IterableDataset does not give the saved pass's batches again, so resuming "
                "would miss or repeat rows. Seed it, let it shuffle with a generator of its own, "
                "or give it state_dict() and load_state_dict()"
            )
        self._log.entries.extend(map(tuple, mark["log"]))
        self._log.used.update(mark["uses"])
        self.mark = mark

    def finish(self, mark: Mark, may_have_ended: bool) -> None:
        """Puts a stateful stream where the saved pass left it, ready for the next pass."""
        anchor, batches = mark["anchor"], mark["since"]
        if anchor is None and mark["before"] is None:
            return
        if not (mark["ended"] or batches) and mark["earlier"]:
            anchor, batches = mark["earlier"]  # a stream may apply a state only once it is read
        self._go_to(mark, anchor, batches)
        if (mark["ended"] or may_have_ended) and self._has_more() and not mark["ended"]:
            self._go_to(mark, anchor, batches)
        hub_streams.forget_loaded_state(self._dataset)
