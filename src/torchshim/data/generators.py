"""The states of torch's, NumPy's and Python's random generators, as values that can be compared."""

from __future__ import annotations

import copy
import ctypes
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchshim._common.argument_checks import is_from

GLOBAL_NAMES = "torch", "numpy", "random", "cuda"

_TWISTER_WORDS = 624
_latest_numpy_state: dict[bytes, Any] = {}  # keyed by the raw bytes of the generator's state


def global_generators(names: Iterable[str] = GLOBAL_NAMES) -> dict[str, Any]:
    """The process's global generators, by name. Those of torch and CUDA only if in use."""
    found: dict[str, Any] = {"numpy": np.random.mtrand._rand, "random": vars(random)["_inst"]}
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: found[name] for name in names if name in found}


def is_generator(value: object) -> bool:
    kinds = random.Random, np.random.RandomState, np.random.Generator
    return type(value) in kinds or type(value) is getattr(sys.modules.get("torch"), "Generator", 0)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _global_numpy_state() -> Any:
    """NumPy's `get_state` takes 60 µs, so its result is cached while the raw state is unchanged."""
    bits = np.random.mtrand.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return _listed(np.random.get_state(False))
    memory = ctypes.string_at(bits.ctypes.state_address, 4 * (_TWISTER_WORDS + 1))
    state = _latest_numpy_state.get(memory)
    if state is None or state["has_gauss"]:  # the raw state does not show `has_gauss`
        _latest_numpy_state.clear()
        _latest_numpy_state[memory] = state = _listed(np.random.get_state(False))
    return state


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random.mtrand._rand:
        return _global_numpy_state()
    if isinstance(generator, np.random.RandomState):
        return _listed(generator.get_state(False))
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
        _latest_numpy_state.clear()
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def copy_with_state(generator: Any, state: Any) -> Any:
    """Raises ValueError if the state is not one of such a generator."""
    is_torch = is_from("torch", "Generator", generator)
    other = type(generator)(generator.device) if is_torch else copy.deepcopy(generator)
    try:
        set_state(other, state)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the state does not fit this loader's generators: {error}") from None
    return other


def was_seeded_since(generator: Any, earlier: Any) -> bool:
    """Whether a global generator was visibly seeded again since it had the state `earlier`."""
    state = state_of(generator)
    if isinstance(generator, random.Random):
        return bool(state[1][-1] == _TWISTER_WORDS and state[1] != tuple(earlier[1]))
    if isinstance(generator, np.random.RandomState):
        return bool(state["state"].get("pos") == _TWISTER_WORDS and state != earlier)
    seed = generator.initial_seed()
    spare = copy_with_state(generator, earlier)
    return bool(
        spare.initial_seed() != seed or state_of(spare.manual_seed(seed)) == state != earlier
    )
