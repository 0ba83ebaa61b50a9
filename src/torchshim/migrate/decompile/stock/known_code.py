"""Looks up scripted code in tables of what each torch release compiles for its own layers.

`tools/known_code/generate.py` writes the two tables. The table of layers lists templates for each
class. A template has `slots` (which of the code's constants hold which attribute of the layer),
`free` (the constructor arguments that may have any value), and digests of all the rest. The table
of functions has only digests. Each digest comes with the first and last release that give it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from torchshim.migrate.decompile.ir import Layer, Program
from torchshim.migrate.decompile.stock.fingerprints import Fingerprint, Fingerprints, digest
from torchshim.migrate.decompile.stock.terms import Mismatch

LAYERS = Path(__file__).with_name("known_layers.json")
FUNCTIONS = Path(__file__).with_name("known_functions.json")

DERIVED: dict[str, Callable[[Any], Any]] = {
    "number of states": lambda layer: layer.num_layers * (1 + layer.bidirectional),
    "size of a state": lambda layer: layer.proj_size or layer.hidden_size,
    "momentum or 0": lambda layer: layer.momentum or 0.0,
}
"""Constants that the compiler computes from several attributes."""


@functools.cache
def _table(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text()))


def flat_arguments(layer: Layer) -> Iterator[tuple[str, Any]]:
    """The arguments, with a nested layer as its class name and its own under dotted names."""
    for key, value in layer.arguments.items():
        yield key, value.name if isinstance(value, Layer) else value
        if isinstance(value, Layer):
            yield from ((f"{key}.{inner}", each) for inner, each in flat_arguments(value))


def holds(constant: Any, stock: nn.Module, attribute: str) -> bool:
    """Whether the constant equals the attribute. A list may stand for a tuple or one number."""
    try:
        value = DERIVED.get(attribute, operator.attrgetter(attribute))(stock)
    except AttributeError:
        return False
    if not isinstance(constant, (list, tuple)):
        return bool(constant == value)
    if isinstance(value, (list, tuple)):
        return list(constant) == list(value)
    return bool(constant) and all(item == value for item in constant)


def fixed_digest(
    code: Fingerprint, layer: Layer, slots: Collection[int], free: Collection[str]
) -> str:
    """A digest of everything but the template's slots and free arguments."""
    constants = [each for index, each in enumerate(code.constants) if index not in slots]
    prefixes = tuple(f"{key}." for key in free)
    arguments = [pair for pair in flat_arguments(layer) if not f"{pair[0]}.".startswith(prefixes)]
    return digest((code.structure, constants, sorted(arguments)))


def is_known(code: Fingerprint, layer: Layer, stock: nn.Module) -> bool:
    """Whether some release of torch compiles `stock`, which `layer` builds, to this code."""
    for template in _table(LAYERS).get(layer.name, ()):
        slots = {index: name for name, indices in template["slots"].items() for index in indices}
        if fixed_digest(code, layer, slots, template["free"]) in template["digests"] and all(
            holds(code.constants[index], stock, name) for index, name in slots.items()
        ):
            return True
    return False


def recognise_functions(program: Program) -> None:
    """Sets `is_stock`. A function that was patched or edited has torch's name too."""
    fingerprints = Fingerprints()
    for function in program.free_functions:
        if known := _table(FUNCTIONS).get(name := function.qualified_name):
            with contextlib.suppress(Mismatch):
                function.is_stock = fingerprints.named_function(name, function.handle) in known
