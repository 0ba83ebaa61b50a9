"""What a `DataLoader`'s state holds, and its form as a dict.

The keys depend only on how the loader was made, because torch.distributed.checkpoint loads into
the state of a new loader. It also stores one rank's value for a key that all ranks have, so
whatever may differ between them is under a key of its rank.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshim._checks import flag, instance, integer
from torchshim.data.dropin.randomness import Snapshot
from torchshim.data.places import require_state

_VERSION = 1
_KIND = "DataLoader"


class Saved(NamedTuple):
    under_way: bool  # a pass has begun, and the user's loop has not ended
    batches: int  # that the user has had
    drawn: int  # batches taken from the sampler, and one more once it has run out
    epoch: int | None  # of that pass, if a sampler has one
    snapshots: list[Snapshot]  # as the sampler was opened, before its first draw, and now
    checks: list[int | None]  # of the first batch drawn and the latest, where they can be compared
    sampler_states: list[list[Any]]  # as the sampler was opened, and now
    is_borrowed: bool = False  # another rank saved it


def check_of(indices: object) -> int:
    return zlib.crc32(ascii(indices).encode())


def _text(value: object) -> str:
    return json.dumps(value, default=lambda array: array.tolist())


def to_state(saved: Saved, settings: dict[str, Any], rank: int | None) -> dict[str, Any]:
    state = {
        "version": _VERSION,
        "loader": _KIND,
        "settings": _text(settings),
        "under_way": saved.under_way,
        "batches": saved.batches,
        "drawn": saved.drawn,
        "epoch": saved.epoch,
        "epochs": _text([snapshot.epochs for snapshot in saved.snapshots]),
    }
    if rank is not None:
        generators = [(snapshot.own, snapshot.shared) for snapshot in saved.snapshots]
        opened, now = saved.sampler_states
        state[f"rank_{rank}"] = {
            "generators": _text(generators),
            "checks": _text(saved.checks),
            **{f"sampler_{i}": {"opened": opened[i], "now": now[i]} for i in range(len(now))},
        }
    return state


def _parsed(state: Mapping[str, Any], key: str) -> Any:
    try:
        return json.loads(instance(f"the state's {key}", state[key], str))
    except json.JSONDecodeError as error:
        raise ValueError(f"the state is damaged: its {key!r} is not JSON ({error})") from None


def _read(state: Mapping[str, Any], rank: int | None) -> Saved:
    keys = [key for key in state if re.fullmatch(r"rank_\d+", str(key))]
    is_borrowed = bool(keys) and f"rank_{rank}" not in keys
    generators: list[Any] = [([], [])] * 3
    checks, samplers = [None, None], list[Any]()
    if rank is not None:
        own = instance("the state's rank", state[keys[0] if is_borrowed else f"rank_{rank}"], dict)
        generators = _parsed(own, "generators")
        checks = checks if is_borrowed else _parsed(own, "checks")
        samplers = [own[f"sampler_{i}"] for i in range(len(own) - 2)]
    pairs = zip(_parsed(state, "epochs"), generators, strict=True)
    opened, first, now = (Snapshot(epochs, *states) for epochs, states in pairs)
    batches = integer("the state's batches", state["batches"])
    return Saved(
        flag("the state's under_way", state["under_way"]),
        batches,
        integer("the state's drawn", state["drawn"], batches),
        None if state["epoch"] is None else integer("the state's epoch", state["epoch"], -(2**63)),
        [opened, first, now],
        list(checks),
        [[sampler[moment] for sampler in samplers] for moment in ("opened", "now")],
        is_borrowed,
    )


def from_state(state: Mapping[str, Any], settings: dict[str, Any], rank: int | None) -> Saved:
    """Raises ValueError if the state is damaged, or from a loader with other batches."""
    require_state(state, _VERSION)
    if state.get("loader") != _KIND:
        raise ValueError(
            "the state is not from a torchshim.DataLoader with such a sampler. One from "
            "make_data_loader fits a DataLoader only if its sampler is an ElasticSampler"
        )
    try:
        theirs = instance("the state's settings", _parsed(state, "settings"), dict)
        for key, ours in json.loads(_text(settings)).items():
            if (other := theirs.get(key)) != ours:
                raise ValueError(f"the state is for {key}={other!r}, but this loader has {ours!r}")
        return _read(state, rank)
    except KeyError as error:
        raise ValueError(f"the state is incomplete: it has no {error}") from None
