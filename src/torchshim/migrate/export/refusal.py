"""Why a model cannot be exported, and what to do then."""

from __future__ import annotations

from torchshim._common.text import one_line
from torchshim.errors import TorchError
from torchshim.jit.source import SourceLocation

_ADVICE = "`torchshim decompile` gives the model as Python that you can run or change"
BRANCH = "a branch on a tensor's values"
TOO_DEEP = "its modules, calls or branches are nested too deeply for Python's recursion limit"


class NotExportable(TorchError, ValueError):
    pass


class Unsupported(Exception):
    """Raised while the model runs, where the line is not known. Its text is the reason."""


def named(place: SourceLocation | None) -> str:
    return str(place).removesuffix(":") if place else "the model"


def refusal(reason: str, place: SourceLocation | None = None) -> NotExportable:
    where = named(place)
    return NotExportable(one_line(f"cannot export {where}: {reason.rstrip('.')}. {_ADVICE}"))
