"""Finds the line and the reason for an error that the model's code met while it was exported."""

from __future__ import annotations

import itertools
import re
from traceback import walk_tb

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchshim._common import dispatcher
from torchshim.jit.source import SourceLocation
from torchshim.migrate import torch_internals
from torchshim.migrate.export import quantized, recurrent, state, tensor_list, torch_calls
from torchshim.migrate.export.branch import ModelRaises
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import TOO_DEEP, NotExportable, Unsupported, named, refusal

# How torch names the symbols for ints and floats that values decide.
_UNKNOWN = re.compile(r"\b(?:u|zuf)\d+\b")
_STAND_FOR_OPERATORS = {
    each.__name__ for each in (recurrent, tensor_list, torch_calls, dispatcher, torch_internals)
}


def _modules(error: BaseException) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]


def is_operator_error(error: BaseException | None) -> bool:
    """Whether an operator rejected its arguments, as it would in the program too."""
    if error is None or type(error) not in (RuntimeError, IndexError):
        return False
    ours = (name for name in _modules(error) if name.startswith("torchshim"))
    callers = [name for name in ours if name not in _STAND_FOR_OPERATORS]
    return callers[-1:] in ([state.GENERATED], [quantized.__name__])


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, ModelRaises):
        return f"the model raises for this input: {error}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return "it depends on a tensor's values in a way that torch.export cannot record"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"torch.export fails on it with {type(error).__name__}: {str(error).strip()[:300]}"


class Origins:
    """Records the line that created each data-dependent number or size."""

    def __init__(self) -> None:
        self._symbols = torch_symbols.symbols_so_far()
        self._count = len(self._symbols)
        self._places: dict[str, SourceLocation | None] = {}

    def note(self, place: SourceLocation | None) -> None:
        """Attributes the symbols created since the last call to this line."""
        new = itertools.islice(reversed(self._symbols), len(self._symbols) - self._count)
        self._places |= dict.fromkeys(reversed([str(symbol) for symbol in new]), place)
        self._count = len(self._symbols)

    def refusal(self, error: Exception, place: SourceLocation | None) -> NotExportable:
        """The refusal for an error. It blames the line that made an unknown size, if any."""
        self.note(place)
        unknown = set(_UNKNOWN.findall(str(error).strip().partition("\n")[0]))
        origin = next((at for name, at in self._places.items() if name in unknown and at), place)
        if origin == place:
            return refusal(_reason(error), place)
        if torch_calls.__name__ not in _modules(error):  # The model's own loop or index failed.
            return refusal(f"{_reason(error)}; they come from {named(origin)}", place)
        reason = "it makes a number or size that only the running program knows"
        return refusal(f"{reason}, and torch.export needs it for a later operator", origin)
