"""Workarounds for the `state_dict` of a Hugging Face `IterableDataset`."""

from __future__ import annotations

from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim.data.reachable import reachable
from torchshim.data.variables import Frozen, frozen_state


def _streams_in(dataset: Any) -> list[Any]:
    parts = reachable({"dataset": dataset}).values()
    return [part for part in parts if is_from("datasets", "IterableDataset", part)]


def _steps_in(dataset: Any, class_name: str) -> list[Any]:
    roots = {str(i): each._ex_iterable for i, each in enumerate(_streams_in(dataset))}
    parts = reachable(roots).values()
    return [part for part in parts if is_from("datasets.iterable_dataset", class_name, part)]


def forget_loaded_state(dataset: Any) -> None:
    """Clears a loaded state, from which the stream would start every later pass of the epoch."""
    for stream in _streams_in(dataset):
        stream.load_state_dict(None)


def starting_state(dataset: Any) -> Frozen | None:
    """The state from which a stream's next pass starts.

    Hugging Face's `state_dict()` tells where the last pass ended, but the next starts over.
    """
    if is_from("datasets", "IterableDataset", dataset):
        return Frozen.of(dataset._starting_state_dict)
    return frozen_state(dataset)


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether the stream has a shuffle buffer, whose rows its state leaves out."""
    return bool(_steps_in(dataset, "BufferShuffledExamplesIterable"))


def maps_in_batches(dataset: Any) -> bool:
    """Whether it has a batched `map`, which it reruns on resuming, with other random numbers."""
    return any(step.batched for step in _steps_in(dataset, "MappedExamplesIterable"))
