"""The functions that end every `model.py`: `load`, `save` and their helpers.

They are copied with their docstrings and without comments, and formatted at 88 columns. For a model
that holds only tensors and plain values, every line that calls `packed` or `unpacked` is left out.
"""

from __future__ import annotations

import copy
import gc
import os
import shutil
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

construct: Callable[[], nn.Module] = nn.Module  # each model.py has its own


def load(device: torch.device | str | None = None, strict: bool = True) -> nn.Module:
    """The model with its stored weights, on `device` or else where it was saved.

    Added layers keep their initial weights. Stored weights that do not fit raise an
    error; with `strict=False`, they are skipped with a warning.
    """
    path = Path(__file__).with_name("weights.pt")
    return build(torch.load(path, device, weights_only=True), device, strict)


def save(model: nn.Module) -> None:
    """Replaces weights.pt atomically, so that `load()` gives this model."""
    path = Path(__file__).with_name("weights.pt")
    folder = tempfile.TemporaryDirectory(".tmp", ".torchshim-", path.parent)
    with folder, torch.random.fork_rng(devices=[]):
        new = Path(folder.name, path.name)
        with open(new, "wb") as file:
            torch.save(weights_of(getattr(model, "_orig_mod", model)), file)
            file.flush()
            os.fsync(file.fileno())
        build(torch.load(new, "cpu", weights_only=True, mmap=True))
        shutil.copymode(path if path.exists() else __file__, new)
        new.replace(path)


def build(weights: Any, device: Any = None, strict: bool = True) -> nn.Module:
    """The model with these weights. Initial weights are made only where needed."""
    model, record = skeleton(), getattr(weights, "record", {})
    weights = unpacked(weights, {})
    problems, keeps_initial = fill_model(model, weights, record)
    message = "; ".join(f"{name} {problem}" for name, problem in problems.items())
    if problems and strict:
        raise RuntimeError(f"the weights do not fit model.py: {message}")
    if problems:
        warnings.warn(f"some weights were not loaded: {message}", stacklevel=3)
    if keeps_initial:
        model = construct_like(weights, device)
        fill_model(model, weights, record)
    for path, layer in model.named_modules():
        if path in record.get("training", ()):
            layer.train(record["training"][path])
    return model


def skeleton() -> nn.Module:
    """The model on the meta device, or a real one if a constructor needs values."""
    try:
        with torch.device("meta"):
            return construct()
    except (RuntimeError, TypeError):
        return construct()


def construct_like(weights: Any, device: Any) -> nn.Module:
    """A new model, with the device and dtype of the largest stored weight."""
    floats = [each for each in tensors_in(weights) if each.is_floating_point()]
    like = max(floats, key=Tensor.numel, default=torch.empty(0))
    device, casts = device or like.device, {torch.get_default_dtype(): like.dtype}
    with torch.device(device):
        model = construct()
    model._apply(lambda each: each.to(device, casts.get(each.dtype)))
    return model


def slots_of(model: nn.Module) -> dict[str, Any]:
    """The layer, key and value of each tensor and attribute, by its dotted name."""
    slots, internal = {}, vars(nn.Module())
    for path, layer in model.named_modules(remove_duplicate=False):
        for key, value in (layer._parameters | layer._buffers | vars(layer)).items():
            is_cache = isinstance(layer, nn.RNNBase) and key.startswith("_flat_")
            if key not in internal and not is_cache:
                slots[f"{path}.{key}".removeprefix(".")] = layer, key, value
    return slots


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor that a value leads to, through containers, objects and closures."""
    found, pending = {}, [value]
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, (type, ModuleType, Tensor)):
            pending += gc.get_referents(getattr(item, "__closure__", item))
        found[id(item)] = item
    return [item for item in found.values() if isinstance(item, Tensor)]


def declared_in(slots: dict[str, Any]) -> dict[str, Any]:
    """Each tensor's shape, `requires_grad` and first name (a tied one has several)."""
    declared, first = {}, dict[int, str]()
    for name, (_, _, value) in slots.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            first.setdefault(id(value), name)
            declared[name] = list(value.shape), value.requires_grad, first[id(value)]
    return declared


def misfits_in(slots: dict[str, Any], weights: Any, record: Any) -> dict[str, str]:
    """For each stored value that does not fit the model, the reason.

    A buffer may have grown as the model ran, so its shape counts only if model.py was
    edited or there is no record.
    """
    problems, resized, declared = {}, set(), declared_in(slots)
    for name, value in weights.items():
        shape, _, first = declared.get(name, (None, False, name))
        stored = list(value.shape) if isinstance(value, Tensor) else None
        is_unedited = record and shape == record["declared"].get(name, [None])[0]
        tied = weights.get(first, value)
        if name not in slots:
            problems[name] = "is stored, but nothing takes it"
        elif shape != stored and (isinstance(value, nn.Parameter) or not is_unedited):
            problems[name] = f"is stored with shape {stored}, but needs {shape}"
            if shape and hasattr(slots[name][0], "reset_parameters"):
                resized.add(slots[name][0])
        elif tied is not value and not (value.is_meta or value.equal(tied)):
            problems[name] = f"is tied to {first}, but stored with other values"
    beside = [name for name in weights if name in slots and slots[name][0] in resized]
    return dict.fromkeys(beside, "is part of a resized layer") | problems


def fill_model(model: nn.Module, weights: Any, record: Any) -> tuple[Any, bool]:
    """Puts the weights into the model.

    Returns the problems by name, and whether any tensor keeps its initial value. Where
    a constructor differs from the record, model.py was edited and wins.
    """
    layers = dict(model.named_modules(remove_duplicate=False))
    for path, _, key in (name.rpartition(".") for name in record.get("undeclared", ())):
        if path in layers and not hasattr(layers[path], key):
            setattr(layers[path], key, None)
    slots, filled, new, keeps_initial = slots_of(model), set(), dict[int, Any](), False
    problems, declared = misfits_in(slots, weights, record), declared_in(slots)
    recorded = record["declared"] if record else model.state_dict()
    for name in [name for name in weights if name not in problems]:
        (layer, key, initial), value = slots[name], weights[name]
        if isinstance(initial, nn.Parameter) and value is not None:
            if record and recorded.get(name) != declared.get(name):
                value = value.detach().clone()
            if not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, initial.requires_grad)
        if name in declared:
            value = new.setdefault(id(initial), value)
        setattr(layer, key, value)
        filled.add((layer, key))
    for name, (layer, key, initial) in slots.items():
        if (layer, key) not in filled:
            held = {id(each): new.get(id(each), each) for each in tensors_in(initial)}
            keeps_initial |= not held.keys() <= new.keys()
            is_needed = initial is ... or hasattr(initial, "is_placeholder")
            if held.keys() & new.keys():
                setattr(layer, key, copy.deepcopy(initial, held))
            elif is_needed or name in recorded:
                problems.setdefault(name, "is missing")
    return problems, keeps_initial


def weights_of(model: nn.Module) -> Any:
    """What `save` stores: all tensors, and the attributes that were changed."""

    def kinds(root: nn.Module) -> set[tuple[str, str]]:
        layers = root.named_modules(remove_duplicate=False)
        return {(path, type(layer).__name__) for path, layer in layers}

    def text(value: Any) -> str:
        value = packed(value, {})
        return repr(getattr(value, "__dict__", None) or value).split(" at 0x")[0]

    def is_other_function(*pair: Any) -> bool:
        names = {getattr(each, "__qualname__", type(each)) for each in pair}
        return all(map(callable, pair)) and len(names) > 1

    fresh = skeleton()
    if others := sorted(kinds(model) ^ kinds(fresh)):
        raise RuntimeError(f"the model and model.py differ in the layers {others}")
    values = {name: value for name, (_, _, value) in slots_of(model).items()}
    values = packed(values, {})
    initial, changed = slots_of(fresh), {}
    for name, value in values.items():
        if name in initial and is_other_function(value, initial[name][2]):
            raise RuntimeError(f"the model and model.py differ in the function {name}")
        is_new = name not in initial or tensors_in(value)
        if not callable(value) and (is_new or text(value) != text(initial[name][2])):
            changed[name] = value
    tensors = {id(t): t if t.is_leaf else t.detach() for t in tensors_in(changed)}
    if any(tensor.is_meta for tensor in tensors.values()):
        raise RuntimeError("a model on the meta device has no weights to save")
    weights: Any = OrderedDict(copy.deepcopy(changed, tensors))
    weights.record = {
        "declared": declared_in(initial),
        "undeclared": [name for name in changed if name not in initial],
        "training": {path: layer.training for path, layer in model.named_modules()},
    }
    return weights


def rebuilt(old: Any, convert: Any, seen: dict[int, Any]) -> Any:
    """A copy with each item converted. `seen` keeps `old` alive, to hold its id."""
    items = [convert(x, seen) for x in (old.values() if isinstance(old, dict) else old)]
    new = type(old)(zip(old, items, strict=True) if isinstance(old, dict) else items)
    return seen.setdefault(id(old), (old, new))[1]


def packed(value: Any, seen: dict[int, Any]) -> Any:
    """The value as plain data, with each object as `{None: (class name, state)}`."""
    state, kind = value, type(value).__name__
    is_ours = getattr(globals().get(kind), "__module__", "") == __name__
    if type(value) in (list, tuple, dict):
        return rebuilt(value, packed, seen)
    if isinstance(value, torch.ScriptObject):
        state, kind = value.__getstate__()  # type: ignore[misc]
    elif isinstance(value, Tensor) and value.is_mkldnn:
        state, kind = value.to_dense(), "torch.mkldnn"
    elif is_ours and isinstance(value, (Enum, tuple)):
        state = [value.value] if isinstance(value, Enum) else list(value)
    elif is_ours and not isinstance(value, nn.Module):
        state = vars(value)
    else:
        return value
    return seen.setdefault(id(value), {None: (kind, packed(state, seen))})


def unpacked(data: Any, seen: dict[int, Any]) -> Any:
    """The reverse of `packed`. Objects are made without running their constructors."""
    if not isinstance(data, dict) and type(data) not in (list, tuple):
        return data
    if not isinstance(data, dict) or list(data) != [None]:
        return rebuilt(data, unpacked, seen)
    if id(data) not in seen:
        kind, state = unpacked(data[None], seen)
        if kind == "torch.mkldnn":
            seen[id(data)] = state.to_mkldnn()
        elif "PackedParams" in kind and not all(t.is_cpu for t in tensors_in(state)):
            raise RuntimeError("this model's quantized layers run only on the CPU")
        elif kind.startswith("__torch__."):
            seen[id(data)] = torch.ScriptObject.__new__(torch.ScriptObject)
            seen[id(data)].__setstate__((state, kind))
        elif issubclass(cls := globals()[kind], (Enum, tuple)):
            seen[id(data)] = cls(*state)
        else:
            seen[id(data)] = object.__new__(cls)
            vars(seen[id(data)]).update(state)
    return seen[id(data)]
