"""Accelerate, on which the Hugging Face Trainer is built.

It always copies a loader's attributes into torch's own class, and has no hook for another. So
four methods of the class that holds the copy are wrapped. They treat other loaders as before.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchshim.data.dropin import chunked_samplers
from torchshim.data.dropin.sampler_chain import samplers_in
from torchshim.data.frameworks.rank_states import (
    RankStates,
    differs_by_rank,
    state_of_rank,
    with_ranks,
)

_MAX_GATHERED_RANKS = 64  # every rank fetches every other rank's state
_loaders = itertools.count()
_CANNOT_DISPATCH = (
    "Accelerate reads this loader on the first rank alone, so no state can resume it on all: "
    "pass dispatch_batches=False to its DataLoaderConfiguration, or use skip_first_batches"
)


def _job() -> Any:
    return sys.modules["accelerate.data_loader"].PartialState()


def _dispatches_to_several(adapter: Any, module: Any) -> bool:
    is_dispatcher = issubclass(type(adapter), module.DataLoaderDispatcher)
    return is_dispatcher and _job().num_processes > 1


def _refuse_sharding_again(samplers: list[Any], is_dispatched: bool) -> None:
    if is_dispatched or any(getattr(each, "num_processes", 1) > 1 for each in samplers):
        for sampler in samplers:
            if hasattr(type(sampler), "_order_key") and sampler.num_replicas > 1:
                raise ValueError(
                    f"this {type(sampler).__name__} gives one rank's rows already, and sharing "
                    f"those out again would lose the others. Make it with num_replicas=1, or do "
                    f"not pass its loader to Accelerate"
                )


def _initialize(
    stock: Callable[..., None],
    adapter: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    batch_sampler: Any = None,
    **arguments: Any,
) -> None:
    is_dispatched = _dispatches_to_several(adapter, sys.modules["accelerate.data_loader"])
    samplers = samplers_in(arguments.get("sampler") if batch_sampler is None else batch_sampler)
    _refuse_sharding_again(samplers, is_dispatched)
    original = getattr(arguments.get("timeout"), "loader", lambda: None)()
    if original is None:
        return stock(adapter, dataset, use_stateful_dataloader, batch_sampler, **arguments)
    if is_dispatched and use_stateful_dataloader:
        raise ValueError(_CANNOT_DISPATCH)
    stock(adapter, dataset, False, batch_sampler, **arguments)
    adapter.use_stateful_dataloader = use_stateful_dataloader
    adapter.base_dataloader = copy = original._copy_with(
        dataset, batch_sampler=batch_sampler, **arguments
    )
    copy._keep_history(peek_length=2)
    if use_stateful_dataloader:
        adapter._torchshim_ranks = RankStates(), f"accelerate/{next(_loaders)}", itertools.count()
    extras = copy._torchshim
    extras.is_read_ahead = extras.resumer.order_is_shared = True
    extras.why_not_resumable = _CANNOT_DISPATCH if is_dispatched else None
    # A state that was loaded before `prepare` moves to the copy. One that was loaded into a
    # prepared loader stays there, since `skip_first_batches` copies that and skips by itself.
    if original._torchshim.resumer.loaded and not original._torchshim.is_read_ahead:
        copy.load_state_dict(original._state_after(None))
    return None


def _is_ours(adapter: Any) -> bool:
    return "_torchshim" in vars(adapter.base_dataloader)


def _update_state_dict(stock: Callable[..., None], adapter: Any) -> None:
    """Skips Accelerate's save at every batch, since our loader can go back one batch instead."""
    if not _is_ours(adapter):
        stock(adapter)


def _state_dict(stock: Callable[..., Any], adapter: Any) -> Any:
    if not _is_ours(adapter):
        return stock(adapter)
    state, job = adapter.base_dataloader.state_dict(), _job()
    is_shared = adapter.use_stateful_dataloader and 1 < job.num_processes <= _MAX_GATHERED_RANKS
    if not (is_shared and differs_by_rank(state) and adapter._torchshim_ranks):
        return state
    # In `save_state` all ranks write to the same file, so each must write every rank's state.
    ranks, name, saves = adapter._torchshim_ranks
    by_rank = ranks.exchange(f"{name}/{next(saves)}", state, gathers=True)
    if len(by_rank) < job.num_processes:
        adapter._torchshim_ranks = None  # not all ranks save, so do not wait for them again
        return state
    return with_ranks(state, by_rank)


def _load_state_dict(stock: Callable[..., None], adapter: Any, state: Mapping[str, Any]) -> None:
    if not _is_ours(adapter):
        return stock(adapter, state)
    loader = adapter.base_dataloader
    if "version" in state:
        loader.load_state_dict(state_of_rank(state, _job().process_index))
        adapter.iteration = loader._torchshim.resumer.epochs.first_unfinished or adapter.iteration
    elif not state.get("_iterator_finished"):  # torchdata's loader has saved it
        with_workers = state.get("_snapshot", {}).get("_snapshot_step", 0)
        loader._load_batch_count(state.get("_num_yielded", with_workers))
    return None


@functools.cache
def _adapt(module: Any) -> None:
    for batching in (module.BatchSamplerShard, module.SkipBatchSampler):
        chunked_samplers.WRAPPERS[batching] = "batch_sampler"
    chunked_samplers.RANDOM_SAMPLERS.add(module.SeedableRandomSampler)
    adapter_class = module.DataLoaderAdapter
    wrappers: dict[str, Callable[..., Any]] = {
        "__init__": _initialize,
        "_update_state_dict": _update_state_dict,
        "state_dict": _state_dict,
        "load_state_dict": _load_state_dict,
    }
    for name, wrapper in wrappers.items():
        stock = getattr(adapter_class, name)
        setattr(adapter_class, name, functools.partialmethod(_call, wrapper, stock))


def _call(
    adapter: Any, wrapper: Callable[..., Any], stock: Any, /, *given: Any, **named: Any
) -> Any:
    return wrapper(stock, adapter, *given, **named)


def watch_accelerate() -> None:
    """Wraps Accelerate's loader adapter, if the program has imported Accelerate."""
    if hasattr(module := sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter"):
        _adapt(module)
