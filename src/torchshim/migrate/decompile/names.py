"""Makes up all of the decompiler's names, so that none shadows one of the model's."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

from torch import nn

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import Class


def identifier_from(text: str) -> str:
    """The text itself if Python can read it as a name, and otherwise something near it."""
    if syntax.is_plain_name(text):
        return text
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:40] or "value"
    name = f"value_{name}" if name[0].isdigit() else name
    return name if syntax.is_plain_name(name) else f"{name}_"


def numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}{'_' if name[-1].isdigit() else ''}{number}"


class Names:
    """Hands out the names of one scope, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken, self._next_number = set(taken), dict[str, int]()

    @classmethod
    def of_members(cls, owner: Class) -> Names:
        return cls([*owner.members, *owner.methods, *owner.constants, *vars(nn.Module)])

    def new(self, wanted: str, avoided: Container[str] = ()) -> str:
        stem = identifier_from(wanted)
        number = self._next_number.get(stem, 1)
        while (name := numbered(stem, number)) in self.taken or name in avoided:
            number += 1
            if not avoided:
                self._next_number[stem] = number
        self.taken.add(name)
        return name
