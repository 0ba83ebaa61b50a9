"""Where the state of a Hugging Face `IterableDataset` needs help."""

from __future__ import annotations

from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim.data.reachable import reachable


def _streams_in(dataset: Any) -> list[Any]:
    parts = reachable({"dataset": dataset}).values()
    return [part for part in parts if is_from("datasets", "IterableDataset", part)]


def _steps_in(dataset: Any, class_name: str) -> list[Any]:
    roots = {str(i): each._ex_iterable for i, each in enumerate(_streams_in(dataset))}
    parts = reachable(roots).values()
    return [part for part in parts if is_from("datasets.iterable_dataset", class_name, part)]


def forget_loaded_state(dataset: Any) -> None:
    """It would start every later pass of the epoch from a state that it was given."""
    for stream in _streams_in(dataset):
        stream.load_state_dict(None)


def has_shuffle_buffer(dataset: Any) -> bool:
    """Its state leaves out the rows in that buffer."""
    return bool(_steps_in(dataset, "BufferShuffledExamplesIterable"))


def maps_in_batches(dataset: Any) -> bool:
    """It resumes by mapping the latest of those again, which would draw other random numbers."""
    return any(step.batched for step in _steps_in(dataset, "MappedExamplesIterable"))
