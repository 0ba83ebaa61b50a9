"""Makes the batches of a layout on the calling thread, each as it is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim._common.torch_internals import torch_wrapper
from torchshim._native import _ffi
from torchshim._native.library import check, ffi, lib
from torchshim.data.columns import ColumnReader, DatasetChanged
from torchshim.data.indices import look_up, look_up_in
from torchshim.data.layout import Layout, builder_of
from torchshim.data.torch_internals import generator_impl, pinned


@functools.cache
def _address_of_gather() -> int:
    return int(ffi.cast("uintptr_t", ffi.addressof(_ffi.lib, "ts_gatherer_gather")))


def _drawn(generator: torch.Generator, shape: tuple[int, ...]) -> Array:
    words = np.empty(shape, np.uint32)
    check(lib.ts_torch_draw(generator_impl(generator), ffi.from_buffer(words), words.size))
    return words


def _from_the_start(rows: bytes, length: int) -> bytes:
    numbers = np.frombuffer(rows, np.int64)
    if numbers.min() < -length:
        raise IndexError("there is no such row")
    return np.where(numbers < 0, numbers + length, numbers).tobytes()


class LayoutReader:
    """Reads batches by rows given as int64 bytes. Raises for one that torch's code must read."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.build = layout, builder_of(layout.structure)
        self._columns = ColumnReader(layout.columns, layout.rows)

    @functools.cached_property
    def _picks(self) -> list[Callable[[bytes], bytes | None]]:
        return list(map(look_up_in, self.layout.picks))

    def _picked(self, rows: bytes) -> bytes:
        for pick in self._picks:
            if (picked := pick(rows)) is None:
                raise IndexError("a Subset has no such row")
            rows = picked
        return rows

    def _fields_of(self, rows: bytes, draws: Array | None, pin_memory: bool) -> list[Any]:
        layout = self.layout
        columns = self._columns.read(rows, pin_memory)
        if layout.checks and not layout.holds_for(rows):
            raise DatasetChanged
        return columns if layout.program is None else layout.program(columns, rows, draws)

    def fields(self, rows: bytes, draws: Array | None) -> list[Any]:
        return self._fields_of(self._picked(rows), draws, False)

    def batch(self, rows: bytes, generator: torch.Generator, pin_memory: bool) -> Any:
        """Advances the generator as torch's code would. If the batch fails, it is restored."""
        rows, program = self._picked(rows), self.layout.program
        if program is None:
            return self.build(self._fields_of(rows, None, pin_memory))
        state, draws = generator.get_state() if program.draws else None, None
        try:
            if program.count_draws is not None:
                counts = program.count_draws(np.frombuffer(rows, np.int64))
                draws = np.zeros((len(counts), program.draws), np.uint32)
                draws[np.arange(program.draws) < counts[:, None]] = _drawn(generator, counts.sum())
            elif program.draws:
                draws = _drawn(generator, (len(rows) // 8, program.draws))
            batch = self.build(self._fields_of(rows, draws, False))
            return pinned(batch) if pin_memory else batch
        except BaseException:
            if state is not None:
                generator.set_state(state)
            raise

    def batch_with_negative_rows(self, rows: bytes, pin_memory: bool) -> Any:
        """Counts negative indices from the end, as torch's datasets do. A user's code may not."""
        for indices in self.layout.picks:
            if (picked := look_up(indices, _from_the_start(rows, len(indices)))) is None:
                raise IndexError("a Subset has no such row")
            rows = picked
        rows = _from_the_start(rows, self.layout.rows)
        return self.build(self._fields_of(rows, None, pin_memory))

    def job_for(self, guards: Any, rows: Array, size: int, pins: bool) -> tuple[Any, ...] | None:
        """A job for `bridge/planned_batches.c` to read more batches like the latest, or None."""
        program, (latest, _, gatherer) = self.layout.program, self._columns.latest
        if self.layout.checks or latest != 8 * size or (program and (program.draws or pins)):
            return None
        return (
            guards,
            rows.ctypes.data,
            8 * size,
            tuple(self._picks),
            _address_of_gather(),
            int(ffi.cast("uintptr_t", gatherer)),
            torch_wrapper(),
            program,
            None if self.build is list else self.build,
            (rows, gatherer, self),  # keeps alive what the addresses above point to
        )
