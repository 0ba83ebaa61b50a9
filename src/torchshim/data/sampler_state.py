"""The state of one of our samplers, which is also that of a loader that reads one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchshim._common.argument_checks import INT64_MAX, integer, wrong_type
from torchshim.data.cursor import Place, Resume

MAX_EPOCH = INT64_MAX - 1
_NEWEST_VERSION = 2
_BEFORE_DETAILS = "; "


class OtherSettings(ValueError):
    """The state is intact, but was saved by a loader with other settings."""


class AnotherSplit(ValueError):
    pass


def require_state(state: object, newest_version: int) -> None:
    if not isinstance(state, Mapping):
        raise wrong_type("the state", "a dict from state_dict()", state)
    if "version" not in state:
        raise ValueError("this is not a loader's state: it has no 'version'")
    if integer("the state's version", state["version"], 1) > newest_version:
        raise ValueError(f"the state has version {state['version']}: upgrade torchshim to load it")


def state_at(
    place: Place, order_key: Mapping[str, object], details: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Builds a state. Details are appended to the sampler's name; `encoding.py` says why."""
    state: dict[str, Any] = {"version": 1, **order_key, **place._asdict()}
    if details:
        from torchshim.data.encoding import packed

        text, *objects = value if isinstance(value := packed(details), tuple) else (value,)
        text = f"{order_key['sampler']}{_BEFORE_DETAILS}{text}"
        state.update(version=2, sampler=(text, *objects) if objects else text)
    return state


def _name_and_details(value: Any) -> tuple[Any, dict[str, Any]]:
    from torchshim.data.encoding import unpacked

    text, *objects = value if isinstance(value, (list, tuple)) and value else (value,)
    name, _, text = str(text).partition(_BEFORE_DETAILS)
    return name, unpacked((text, *objects))


def read_state(
    state: Mapping[str, Any], order_key: Mapping[str, object], size: int
) -> tuple[Resume, dict[str, Any]]:
    """The place and the details. Raises ValueError if the state is for another order of rows."""
    require_state(state, _NEWEST_VERSION)
    details: dict[str, Any] = {}
    if state["version"] == 2 and "sampler" in state:
        name, details = _name_and_details(state["sampler"])
        state = {**state, "sampler": name}
    for key, ours in {**order_key, "epoch": None, "position": None}.items():
        if key not in state:
            raise ValueError(f"the state is incomplete: it has no {key!r}")
        if ours is not None and state[key] != ours:
            advice = "; only ElasticSampler resumes on other ranks" if key == "num_replicas" else ""
            raise OtherSettings(
                f"the state is for {key}={state[key]!r}, but this loader has {ours!r}{advice}"
            )
    epoch = integer("the state's epoch", state["epoch"], 0, MAX_EPOCH)
    position = integer("the state's position", state["position"], 0, size)
    return Resume(epoch, position, is_loaded=True), details
