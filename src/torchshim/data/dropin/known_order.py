"""The order of torch's own samplers, drawn many batches at once and resumed without a replay."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._common.numpy_arrays import Array
from torchshim.data.dropin import known_samplers
from torchshim.data.dropin.epochs import Epochs
from torchshim.data.dropin.order import Mark, Order, OrderDiffers
from torchshim.data.generators import copy_with_state, state_of
from torchshim.data.indices import look_up, type_of_index, with_type
from torchshim.data.variables import Snapshot, Variables

_NO_ROWS = np.empty(0, np.int64)
_CHECKED_ROWS = 4096


class KnownOrder(Order):
    def _open_sampler(self) -> None:
        self._rows, self._offset = _NO_ROWS, 0  # `_rows[_offset:]` are drawn but in no batch yet
        self._has_ended = False
        # For each chunk that may still be needed: its first row, its length, the generator's state
        # before it, and a checksum.
        self._chunks: list[tuple[int, int, Any, int]] = []
        self._draws: known_samplers.Draws | None = None
        self._fixed_size = 0
        self._is_direct = False

    def _begin(self) -> known_samplers.Draws:
        batching = self.sampler
        # Torch reads the batch size anew for each batch, unless it drops the last.
        self._fixed_size = batching.batch_size if batching.drop_last else 0
        self._is_direct = self._is_native and not known_samplers.gives_positions(batching.sampler)
        self._draws = draws = known_samplers.begin_draws(batching.sampler)
        return draws

    def draw(self) -> bool:
        start, size = self._offset, self._fixed_size or self.sampler.batch_size
        if start + size > len(self._rows):
            start, size = 0, self._draw_chunks()
            if not size:
                return False
        rows = self._rows[start : start + size]
        batch = (rows.tobytes() if self._is_direct else self._indices_at(rows)), self.rows
        number, rows_drawn, offset = self.drawn, self.rows + size, start + size
        self.waiting[number], self.drawn, self.rows, self._offset = (
            batch,
            number + 1,
            rows_drawn,
            offset,
        )
        return True

    def whole_batches(self, number: int) -> tuple[Array, int, int] | None:
        """Returns (rows from batch `number` on, batch size, count of full batches), or None.

        The count says how many more batches can be read without drawing another chunk.
        """
        size = self._fixed_size or self.sampler.batch_size
        start = self._offset - (self.drawn - number) * size
        count = (len(self._rows) - self._offset) // size
        if not self._is_direct or start < 0 or count < 2:
            return None
        if any(len(self.waiting[each][0]) != 8 * size for each in range(number, self.drawn)):
            return None
        return self._rows[start:], size, count

    def advanced_by(self, batches: int, size: int) -> dict[str, Any]:
        """The attributes that this order would have after that many more `whole_batches`."""
        drawn, rows, offset = (
            self.drawn + batches,
            self.rows + batches * size,
            self._offset + batches * size,
        )
        waiting = {
            drawn - back: (self._rows[offset - back * size :][:size].tobytes(), rows - back * size)
            for back in range(min(len(self.waiting), offset // size), 0, -1)
        }
        return {"drawn": drawn, "rows": rows, "_offset": offset, "waiting": waiting}

    def _indices_at(self, rows: Array) -> Any:
        sampler = self.sampler.sampler
        if not known_samplers.gives_positions(sampler):
            return rows.tobytes() if self._is_native else rows.tolist()
        found = look_up(sampler.indices, rows.tobytes()) if self._is_native else None
        if found:
            return with_type(found, type_of_index(sampler.indices[int(rows[0])]))
        return [sampler.indices[position] for position in rows.tolist()]

    def _draw_chunks(self) -> int:
        """Puts the next batch at the start of `_rows`, and returns its size."""
        if self.exhausted:
            return 0
        if (draws := self._draws) is None:
            self._before_first_draw()
            draws = self._begin()
            self.note_epoch()
        size = self._fixed_size or self.sampler.batch_size
        self._rows, self._offset = self._rows[self._offset :], 0
        while len(self._rows) < size and not self._has_ended:
            self._draw_chunk(draws, self.rows + len(self._rows), size - len(self._rows))
        available = min(size, len(self._rows))
        self.exhausted = not available or available < self._fixed_size
        return 0 if self.exhausted else available

    def _draw_chunk(self, draws: known_samplers.Draws, first: int, needed: int) -> None:
        state = None if draws.generator is None else state_of(draws.generator)
        chunks = known_samplers.chunks_of(draws.sampler)
        if chunks is None or (chunk := chunks(draws, first, needed)) is None:
            self._has_ended = True
            return
        oldest = min((row for _, row in self.waiting.values()), default=self.rows)
        kept = [each for each in self._chunks if each[0] + each[1] > oldest]
        # Without a generator the order is the same in every run, but not on every rank.
        check = 0 if state is None else zlib.crc32(chunk[:_CHECKED_ROWS].data)
        rows = np.concatenate([self._rows, chunk]) if len(self._rows) else chunk
        self._chunks, self._rows = [*kept, (first, len(chunk), state, check)], rows

    def mark(self, received: int | None) -> Mark:
        mark = super().mark(received)
        generator = known_samplers.source_generator(self.sampler.sampler)
        spans = [
            (first, len(indices) // 8 if isinstance(indices, bytes) else len(indices))
            for indices, first in map(self.waiting.__getitem__, mark["pending"])
        ]
        return mark | {
            "uses": [] if generator is None else [self.variables.name_of(generator)],
            "known": [self.drawn, self.rows, self._has_ended, spans, self._chunks],
        }

    def resume(self, mark: Mark, now: Snapshot, is_own: bool) -> None:
        if "known" not in mark or not mark["drawn"]:
            return super().resume(mark, now, is_own)
        self.reopen(mark)
        self.variables.restore(mark["first"])
        self._first, self.epoch, draws = mark["first"], self._epochs.current, self._begin()
        self.drawn, self.rows, self._has_ended, spans, self._chunks = mark["known"]
        self.exhausted = mark["drawn"] > self.drawn
        drawn_again = [self._redrawn(draws, *chunk) for chunk in self._chunks]
        rows = (
            np.concatenate(drawn_again)
            if len(drawn_again) > 1
            else next(iter(drawn_again), _NO_ROWS)
        )
        base = self._chunks[0][0] if self._chunks else 0
        for number, (first, length) in zip(mark["pending"], spans, strict=True):
            self.waiting[number] = self._indices_at(rows[first - base :][:length]), first
        self._rows = rows[self.rows - base :]
        self._renumber()
        return None

    def _redrawn(
        self, draws: known_samplers.Draws, first: int, length: int, state: Any, check: int
    ) -> Array:
        spare = None if state is None else copy_with_state(draws.generator, state)
        if draws.is_private:
            draws.generator = spare
        chunks = known_samplers.chunks_of(draws.sampler)
        chunk = chunks and chunks(dataclasses.replace(draws, generator=spare), first, length)
        if not isinstance(chunk, np.ndarray) or len(chunk) != length:
            raise OrderDiffers(from_the_start=True)
        if state is not None and zlib.crc32(chunk[:_CHECKED_ROWS].data) != check:
            raise OrderDiffers(from_the_start=True)
        return chunk


def _drawn_by_us(batching: Any) -> list[Any]:
    order = KnownOrder(batching, Variables(), Epochs(), is_native=False)
    order.open()
    while order.draw():
        pass
    return [indices for indices, _ in order.waiting.values()]


@functools.cache
def torch_draws_as_known() -> bool:
    """Whether torch's samplers draw as we expect. If not, they are read index by index."""

    def outcome(read: Any) -> object:
        rows: Any = range(41)
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            samplers = [
                data.RandomSampler(range(200), generator=generator),  # more than one block of draws
                data.RandomSampler(rows, True, 70, generator),
                data.SubsetRandomSampler(rows, generator),
                data.WeightedRandomSampler(rows, 50, generator=generator),
                data.DistributedSampler(rows, 3, 2, seed=5),
            ]
            epochs = [read(data.BatchSampler(each, 7, False)) for each in 2 * samplers]
            return epochs, state_of(generator)

    return outcome(list) == outcome(_drawn_by_us)


def is_known(index_sampler: Any) -> bool:
    """Whether only torch's own code decides the order."""
    if not known_samplers.is_stock_batching(index_sampler):
        return False
    sampler = index_sampler.sampler
    if known_samplers.chunks_of(sampler) is None or known_samplers.draws_on_a_gpu(sampler):
        return False
    return torch_draws_as_known()
