"""The callback that Lightning's Trainer loads through this package's entry point.

The Trainer stores a loader's state, but not how many of the batches it has trained on, and it loads
no state from a checkpoint at the end of an epoch. For other loaders the callback is idle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshim.data.frameworks.rank_states import (
    RankStates,
    differs_by_rank,
    state_of_rank,
    with_ranks,
)
from torchshim.data.sampler_state import AnotherSplit, OtherSettings

_STATES = "combined_loader"
_fits = itertools.count(1)  # numbers each fit, so that ranks never mix up states from two fits


def _is_ours(loader: Any) -> bool:
    """Whether it is one of our loaders. A subclass with its own `state_dict` does not count."""
    method = getattr(type(loader), "state_dict", None)
    return hasattr(type(loader), "_state_after") and method.__module__.startswith("torchshim.")


def _is_our_state(state: Any) -> bool:
    is_versioned = isinstance(state, Mapping) and "version" in state
    return is_versioned and (
        state.get("loader") == "DataLoader" or {"sampler", "position"} <= state.keys()
    )


def _stateful_loaders(trainer: Any) -> list[Any]:
    combined = getattr(trainer.fit_loop, "_combined_loader", None)
    loaders = () if combined is None else combined.flattened
    return [
        each
        for each in loaders
        if all(hasattr(each, f"{verb}state_dict") for verb in ("", "load_"))
    ]


def _trained_state(trainer: Any, loader: Any, counts: Mapping[str, int]) -> Any:
    """The loader's state after the batches whose training step has finished."""
    if (progress := loader._latest_progress) is None:
        return loader.state_dict()
    in_step = counts["ready"] - counts["processed"]
    fetcher = trainer.fit_loop._data_fetcher  # it reads ahead if it knows no length
    ahead = fetcher is not None and fetcher.length is None and not progress.finished
    batches = min(counts["processed"], progress.handed - in_step - ahead)
    return loader._state_after(max(batches, 0), in_step > 0)


def _is_before_2_5(trainer: Any) -> bool:
    return not hasattr(trainer.fit_loop, "update_restart_stage")


def _count_as_completed(progress: Mapping[str, Any]) -> None:
    for counts in (progress["total"], progress["current"]):
        counts["completed"] = counts["processed"]


def _is_old_stream(loader: Any, state: Mapping[str, Any]) -> bool:
    """Whether it is a version 1 state of a stream, which must not be loaded.

    Version 1 counted a batch that was only read ahead, and left a stream to resume by itself.
    """
    is_stream = hasattr(loader, "_torchshim") and loader._torchshim.resumer.inspection.is_stream
    return bool(is_stream and state["version"] == 1)


class _State(dict[str, Any]):
    """A state from a checkpoint. `DataLoader.load_state_dict` delegates to its `load_into`."""

    def __init__(self, state: Mapping[str, Any], is_after_an_epoch: bool) -> None:
        super().__init__(state)
        self._is_after_an_epoch = is_after_an_epoch

    def load_into(self, loader: Any) -> None:
        if self._is_after_an_epoch:
            return  # the Trainer is about to open a pass, and may read from it and then drop it
        if _is_old_stream(loader, self):
            return
        try:
            loader._torchshim.resumer.load_state_dict(self, stream_may_resume_itself=True)
        except OtherSettings as error:
            # With torch's loader, Lightning goes on with other ranks or another batch size.
            warnings.warn(f"{error}, so the epoch starts again from its first batch", stacklevel=1)


class _Loaded(NamedTuple):
    states: list[Any]
    epochs_started: int
    batches: int  # batches trained in the latest epoch
    has_had_last: bool


def _load_after_an_epoch(trainer: Any, states: list[Any]) -> None:
    """Loads states from the end of an epoch, except for loaders whose settings have changed."""
    loaders = _stateful_loaders(trainer)
    makes_new_data = trainer.reload_dataloaders_every_n_epochs > 0
    for loader, state in zip(loaders, states if len(states) == len(loaders) else (), strict=False):
        if _is_ours(loader) and _is_our_state(state) and not _is_old_stream(loader, state):
            with contextlib.suppress(OtherSettings, *[AnotherSplit] * makes_new_data):
                loader.load_state_dict(dict(state))


class _LoaderStates:
    def __init__(self) -> None:
        self._loaded: _Loaded | None = None  # until a batch is trained
        self._has_loaded, self._fit = False, 0
        self._ranks, self._saves = RankStates(), 0  # saves since the latest batch began

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loaders = {i: each for i, each in enumerate(_stateful_loaders(trainer)) if _is_ours(each)}
        if not loaders:
            return
        loop = checkpoint["loops"]["fit_loop"]
        counts = loop["epoch_loop.batch_progress"]
        ours = {i: _trained_state(trainer, each, counts["current"]) for i, each in loaders.items()}
        by_rank: dict[int, Any] = {}
        if trainer.world_size > 1 and any(map(differs_by_rank, ours.values())):
            total, self._saves = counts["total"], self._saves + 1
            moment = f"{self._fit}/{total['ready']}/{total['processed']}/{self._saves}"
            by_rank = self._ranks.exchange(moment, ours, gathers=trainer.global_rank == 0)
        for i, state in ours.items():
            states = {rank: each[i] for rank, each in by_rank.items()}
            loop["state_dict"][_STATES][i] = with_ranks(state, states)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if not any(map(_is_our_state, states := loop.get("state_dict", {}).get(_STATES, ()))):
            return
        batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
        done, started = batches["current"]["processed"], epochs["current"]["started"]
        batches["is_last_batch"] &= batches["current"]["ready"] == done
        is_last = batches["is_last_batch"]
        loop["state_dict"][_STATES] = states = [
            _State(state_of_rank(each, trainer.global_rank), is_last)
            if _is_our_state(each)
            else each
            for each in states
        ]
        self._loaded, self._has_loaded = _Loaded(states, started, done, is_last), True
        if is_last and epochs["current"]["processed"] >= started and trainer.max_steps != -1:
            # With max_steps, the Trainer would carry the finished epoch's count into the next.
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            _count_as_completed(epochs)
        elif _is_before_2_5(trainer):
            _count_as_completed(batches)  # or it would train again on the batch that it saved after

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._fit = next(_fits)
        if (loaded := self._loaded) and (loaded.has_had_last or not trainer.fit_loop.restarting):
            _load_after_an_epoch(trainer, loaded.states)
        self.on_train_epoch_start(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        loop, ours = trainer.fit_loop, list(filter(_is_ours, _stateful_loaders(trainer)))
        for loader in ours:
            loader._keep_history(peek_length=None)
        if (loaded := self._loaded) is None or not ours:
            return
        has_had_all = loaded.has_had_last or loaded.batches >= trainer.num_training_batches
        is_next_epoch = loop.epoch_progress.current.processed >= loaded.epochs_started
        if is_next_epoch and (has_had_all or not loop.restarting):
            self._loaded = None
            for loader in ours:
                if hasattr(loader, "_torchshim"):
                    loader._torchshim.resumer.leave_loaded_pass()
            if loop.restarting or getattr(loop, "is_resuming", False) or not trainer.current_epoch:
                iter(loop._data_fetcher)  # replaces the pass that the Trainer would continue
        elif has_had_all:
            # The Trainer goes through the end of the epoch again, and might ask for one more batch.
            loop._data_fetcher.done, loop._data_fetcher.batches = True, []

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        self._loaded, self._saves = None, 0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._has_loaded and _is_before_2_5(trainer):
            trainer.fit_loop._restarting = False  # or it would step the schedulers a second time

    def __reduce__(self) -> Any:
        return _make_callback, ()


@functools.cache
def _callback_class(bases: tuple[type, ...]) -> type:
    return type("TorchshimLoaderStates", (_LoaderStates, *bases), {})


def _make_callback() -> Any:
    """Lightning comes as two packages, each with its own base class."""
    packages = map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))
    return _callback_class(tuple(package.Callback for package in packages if package))()


def make_callbacks() -> list[Any]:
    return [_make_callback()]
