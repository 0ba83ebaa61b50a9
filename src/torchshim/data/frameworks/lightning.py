"""Lightning's Trainer, which adds the callback here through the package's entry point.

The Trainer stores a loader's state, but not how many of the batches it has trained on, and it
loads no state from a checkpoint at the end of an epoch. For other loaders the callback is idle.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import pickle
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshim.data.sampler_state import OtherSettings

_WAIT_FOR_RANKS = datetime.timedelta(seconds=10)
_STATES = "combined_loader"


def _is_ours(loader: Any) -> bool:
    """A subclass with a state of its own is left to Lightning."""
    method = getattr(type(loader), "state_dict", None)
    return hasattr(type(loader), "_state_after") and method.__module__.startswith("torchshim.")


def _is_our_state(state: Any) -> bool:
    is_versioned = isinstance(state, Mapping) and "version" in state
    return is_versioned and (
        state.get("loader") == "DataLoader" or {"sampler", "position"} <= state.keys()
    )


def _stateful_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    loaders = () if combined is None else combined.flattened
    return [
        each
        for each in loaders
        if all(hasattr(each, f"{verb}state_dict") for verb in ("", "load_"))
    ]


def _reads_ahead(trainer: Any) -> bool:
    return (
        trainer.fit_loop._data_fetcher is not None and trainer.fit_loop._data_fetcher.length is None
    )


def _trained_state(trainer: Any, loader: Any, counts: Mapping[str, int]) -> Any:
    """The state after the batches that the Trainer will not train on again."""
    if (progress := loader._latest_progress) is None:
        return loader.state_dict()
    in_step = counts["ready"] - counts["processed"]
    ahead = _reads_ahead(trainer) and not progress.finished
    batches = min(counts["processed"], progress.handed - in_step - ahead)
    return loader._state_after(max(batches, 0), in_step > 0)


def _of_other_ranks(trainer: Any, states: dict[int, Any], moment: str) -> dict[int, dict[int, Any]]:
    """Only the first rank's checkpoint is written, so the others send their states to it.

    They go through the store, since a collective could hang a save that a signal has started.
    """
    distributed = sys.modules["torch"].distributed
    if trainer.world_size == 1 or not distributed.is_initialized():
        return {}
    store = distributed.distributed_c10d._get_default_store()
    keys = [f"torchshim/{moment}/{rank}" for rank in range(trainer.world_size)]
    if trainer.global_rank:
        store.set(keys[trainer.global_rank], pickle.dumps(states))
        return {}
    with contextlib.suppress(RuntimeError):  # they are at another step, or do not save
        store.wait(keys[1:], _WAIT_FOR_RANKS)
    others = {}
    for rank, key in enumerate(keys):
        if store.check([key]):
            others[rank] = pickle.loads(store.get(key))
            store.delete_key(key)
    return others


def _is_before_2_5(trainer: Any) -> bool:
    return not hasattr(trainer.fit_loop, "update_restart_stage")


def _count_as_completed(progress: Mapping[str, Any]) -> None:
    for counts in (progress["total"], progress["current"]):
        counts["completed"] = counts["processed"]


class _Loaded(NamedTuple):
    states: list[Any]
    epochs_started: int
    batches: int  # trained in the last of them
    has_had_last: bool
    is_applied: bool = False


class _LoaderStates:
    _loaded: _Loaded | None = None  # until a batch is trained
    _has_loaded = False
    _saves = 0  # since the latest batch began

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop, loaders = checkpoint["loops"]["fit_loop"], _stateful_loaders(trainer)
        counts = loop["epoch_loop.batch_progress"]
        ours = {
            i: _trained_state(trainer, loader, counts["current"])
            for i, loader in enumerate(loaders)
            if _is_ours(loader)
        }
        if not ours:
            return
        states = loop["state_dict"][_STATES]
        for i, state in ours.items():
            states[i] = state
        if any(map(_differs_by_rank, ours.values())):
            moment = "/".join(str(counts["total"][name]) for name in ("ready", "processed"))
            self._saves += 1
            others = _of_other_ranks(trainer, ours, f"{moment}/{self._saves}")
            for i, state in ours.items():
                states[i] = {**state, "ranks": {rank: each[i] for rank, each in others.items()}}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if not any(map(_is_our_state, loop.get("state_dict", {}).get(_STATES, ()))):
            return
        batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
        done, started = batches["current"]["processed"], epochs["current"]["started"]
        batches["is_last_batch"] &= batches["current"]["ready"] == done
        is_last = batches["is_last_batch"]
        self._loaded = _Loaded(loop["state_dict"].pop(_STATES), started, done, is_last)
        self._has_loaded = True
        if is_last and epochs["current"]["processed"] >= started and trainer.max_steps != -1:
            # With max_steps, the Trainer would carry the finished epoch's count into the next.
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            _count_as_completed(epochs)
        elif _is_before_2_5(trainer):
            _count_as_completed(batches)  # or it would train again on the batch that it saved after

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for loader in filter(_is_ours, _stateful_loaders(trainer)):
            loader._keep_history(peek_length=None)
        self.on_train_epoch_start(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if (loaded := self._loaded) is None or not (loaders := _stateful_loaders(trainer)):
            return
        loop = trainer.fit_loop
        has_had_all = loaded.has_had_last or loaded.batches >= trainer.num_training_batches
        is_next_epoch = loop.epoch_progress.current.processed >= loaded.epochs_started
        is_first, is_left = (
            not loaded.is_applied,
            is_next_epoch and (has_had_all or not loop.restarting),
        )
        if not (is_first or is_left):
            return
        if len(loaders) != len(loaded.states):
            raise RuntimeError(
                f"the checkpoint has states of {len(loaded.states)} training loaders, but "
                f"{len(loaders)} of this run's loaders can load one"
            )
        self._loaded = None if is_left else loaded._replace(is_applied=True)
        for loader, state in zip(loaders, loaded.states, strict=True):
            if _is_ours(loader):
                _load(loader, state, trainer.global_rank, is_first, is_left)
            elif is_first and loop.restarting:
                loader.load_state_dict(state)
        if has_had_all and not is_left:
            # The Trainer goes through the end of the epoch again, and might ask for one more batch.
            loop._data_fetcher.done, loop._data_fetcher.batches = True, []
        elif loop.restarting or getattr(loop, "is_resuming", False) or not trainer.current_epoch:
            iter(loop._data_fetcher)  # in place of the pass that the Trainer has opened, and keeps

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        self._loaded, self._saves = None, 0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._has_loaded and _is_before_2_5(trainer):
            trainer.fit_loop._restarting = False  # or it would step the schedulers a second time

    def __reduce__(self) -> Any:
        return _make_callback, ()


def _differs_by_rank(state: Mapping[str, Any]) -> bool:
    return state["version"] > 1 and not state.get("epochs")


def _load(loader: Any, state: Mapping[str, Any], rank: int, is_first: bool, is_left: bool) -> None:
    resumer = getattr(getattr(loader, "_torchshim", None), "resumer", None)
    if is_first:
        own = state.get("ranks", {}).get(rank, state)
        try:
            loader.load_state_dict({key: value for key, value in own.items() if key != "ranks"})
        except OtherSettings as error:
            if resumer is None:
                raise
            if not is_left:
                # With torch's loader, Lightning goes on with other ranks or another batch size.
                warnings.warn(
                    f"{error}, so the epoch starts again from its first batch", stacklevel=1
                )
    if resumer is not None and is_left:
        resumer.leave_loaded_pass()


@functools.cache
def _callback_class(bases: tuple[type, ...]) -> type:
    return type("TorchshimLoaderStates", (_LoaderStates, *bases), {})


def _make_callback() -> Any:
    """Lightning comes as two packages, each with its own base class."""
    packages = map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))
    return _callback_class(tuple(package.Callback for package in packages if package))()


def make_callbacks() -> list[Any]:
    return [_make_callback()]
