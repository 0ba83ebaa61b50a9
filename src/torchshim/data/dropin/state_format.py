"""A `DataLoader`'s state as a dict.

torch.distributed.checkpoint stores one rank's value for a key that all ranks have, so whatever may
differ between them is under a key of its rank. `encoding.py` says why the keys are fixed.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from torchshim._common.argument_checks import instance
from torchshim.data.cursor import Place, Resume
from torchshim.data.dropin import state_version_1
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.resume_state import ResumeState
from torchshim.data.encoding import packed, unpacked
from torchshim.data.randomness import saved_randomness
from torchshim.data.ranks import GivenRanks
from torchshim.data.sampler_state import OtherSettings, read_state, require_state, state_at
from torchshim.data.samplers import Sampler
from torchshim.data.variables import Frozen, Snapshot

_VERSION = 2
_KIND = "DataLoader"
_SAMPLER_STATE = "state sampler "


def _summary(saved: ResumeState) -> dict[str, Any]:
    order = saved.order if saved.is_under_way else None
    return {
        "under_way": saved.is_under_way,
        "batches": saved.batches if order else 0,
        "drawn": order["drawn"] if order else 0,
        "epoch": saved.epoch if order or saved.next_epoch is None else saved.next_epoch,
    }


def _without_sampler_states(snapshot: Snapshot) -> Snapshot:
    return {name: value for name, value in snapshot.items() if not name.startswith(_SAMPLER_STATE)}


def _details(saved: ResumeState) -> dict[str, Any]:
    details = vars(saved) | {"randomness": saved.randomness.copy()}
    details["randomness"]["now"] = _without_sampler_states(saved.randomness["now"])
    if saved.order is not None:
        opened, pending = _without_sampler_states(saved.order["opened"]), saved.order["pending"]
        # A replayed order has a range of pending batches, which may be long.
        pending = {"from": pending.start} if isinstance(pending, range) else pending
        details["order"] = saved.order | {"opened": opened, "pending": pending}
    return details


def _from_details(details: dict[str, Any]) -> ResumeState:
    saved = ResumeState(**details)
    if saved.order is not None and isinstance(pending := saved.order["pending"], dict):
        saved.order["pending"] = range(pending["from"], saved.order["drawn"])
    return saved


def _sampler_states(saved: ResumeState, loader: Inspection) -> dict[str, Any]:
    now = saved.randomness["now"]
    moments = {"opened": saved.order["opened"] if saved.order else now, "now": now}
    return {
        f"sampler_{name.removeprefix(_SAMPLER_STATE)}": {
            moment: (state := snapshot.get(name)) and state.thawed()
            for moment, snapshot in moments.items()
        }
        for name in loader.order_variables.stateful
    }


def to_state(saved: ResumeState, loader: Inspection) -> dict[str, Any]:
    if (ours := loader.our_sampler) is not None:
        return _to_sampler_state(saved, ours)
    settings, details = json.dumps(loader.settings()), packed(_details(saved))
    state = {"version": _VERSION, "loader": _KIND, "settings": settings, **_summary(saved)}
    if not loader.may_differ_by_rank:
        return state | {"epochs": details}
    own = {"generators": details, "checks": "", **_sampler_states(saved, loader)}
    return state | {"epochs": "", f"rank_{saved.randomness['rank']}": own}


def _to_sampler_state(saved: ResumeState, sampler: Sampler) -> dict[str, Any]:
    """Uses the format of `make_data_loader`'s state, so that each loader can load the other's."""
    details: dict[str, Any] = {} if saved.splits == [{}] else {"splits": saved.splits}
    if details and sampler.num_replicas == 1:
        details["rank"] = saved.randomness["rank"]  # each rank may have a split of its own
    if saved.randomness["now"] or saved.reader.get("is_kept"):
        details |= saved.randomness | {"pass": _details(saved) | {"randomness": None}}
    return state_at(Place(*saved.place or (0, 0)), sampler._order_key(), details)


def _from_sampler_state(state: Mapping[str, Any], sampler: Sampler, rank: int) -> ResumeState:
    resume: Resume
    resume, details = read_state(state, sampler._order_key(), sampler.size)
    randomness = saved_randomness(rank, {})
    randomness |= {key: details[key] for key in randomness if key in details}
    saved = _from_details(details["pass"]) if "pass" in details else ResumeState({})
    place, splits = (resume.epoch, resume.position), details.get("splits", [{}])
    return dataclasses.replace(saved, randomness=randomness, place=place, splits=splits)


def _read(state: Mapping[str, Any], loader: Inspection) -> ResumeState:
    theirs = instance("the state's settings", state_version_1.parsed(state, "settings"), dict)
    for key, ours in loader.settings().items():
        if (other := theirs.get(key)) != ours:
            raise OtherSettings(f"the state is for {key}={other!r}, but this loader has {ours!r}")
    group = GivenRanks(None, None).in_process_group()
    ranks = [int(key[5:]) for key in state if re.fullmatch(r"rank_\d+", str(key))]
    rank = loader.rank if loader.rank in ranks or not ranks else ranks[0]
    own = instance("the state's rank", state[f"rank_{rank}"], dict) if ranks else {}
    if state["version"] == 1:
        # Without a process group, version 1 called every rank 0.
        saved = state_version_1.read(state, rank if group else loader.rank, own, loader)
    else:
        saved = _from_details(unpacked(own["generators"] if ranks else state["epochs"]))
        # With several ranks, torch.distributed.checkpoint may have kept another's summary.
        if group is None and any(state[key] != value for key, value in _summary(saved).items()):
            raise ValueError("the state is damaged: its counts do not match its details")
    for name in loader.order_variables.stateful:
        states = own[f"sampler_{name.removeprefix(_SAMPLER_STATE)}"] if ranks else {}
        instance("the sampler's state", states, dict)
        moments = {"opened": saved.order["opened"] if saved.order else {}}
        for moment, snapshot in (moments | {"now": saved.randomness["now"]}).items():
            snapshot[name] = None if states.get(moment) is None else Frozen.of(states[moment])
    return saved


def from_state(state: Mapping[str, Any], loader: Inspection) -> ResumeState:
    """Raises ValueError if the state is damaged, or from a loader with other batches."""
    if loader.our_sampler is not None:
        return _from_sampler_state(state, loader.our_sampler, loader.rank)
    require_state(state, _VERSION)
    if state.get("loader") != _KIND:
        raise OtherSettings(
            "the state is not from a torchshim.DataLoader with such a sampler. One from "
            "make_data_loader fits a DataLoader only if its sampler is an ElasticSampler"
        )
    try:
        return _read(state, loader)
    except KeyError as error:
        raise ValueError(f"the state is incomplete: it has no {error}") from None
