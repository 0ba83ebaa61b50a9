"""The tensors that an exported program holds, and which of them a call changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchshim._common.out_of_memory import is_out_of_memory
from torchshim.deploy.torch_internals import may_write_arguments
from torchshim.migrate.torch_internals import version_of
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.random_replay import RandomReplay


class Held(NamedTuple):
    """A weight, buffer or constant that the graph uses, and the name of its placeholder."""

    attribute: str
    placeholder: str
    tensor: torch.Tensor
    may_change: bool


def held_tensors(program: torch.export.ExportedProgram) -> list[Held]:
    values = {**program.constants, **program.state_dict}
    users = {node.name: node.users for node in program.graph.nodes if node.op == "placeholder"}
    found = []
    for spec in program.graph_signature.input_specs:
        name, attribute = spec.arg.name, str(spec.target)
        if spec.kind.name != "USER_INPUT" and users[name]:
            may_change = any(may_write_arguments(user.target) for user in users[name])
            found.append(Held(attribute, name, values[attribute], may_change))
    return found


def _is_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


class _Watch:
    """Detects writes to a tensor, by its version counter and by its values.

    The counter shows a write that changed no value. The values show batch norm's updates, which do
    not advance the counter.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, version_of(tensor)
        self._before = tensor.detach().clone()

    @property
    def is_changed(self) -> bool:
        is_counted = version_of(self._tensor) != self._version
        return is_counted or not _is_equal(self._before.to_dense(), self._tensor.to_dense())

    def restore(self) -> None:
        if self.is_changed:
            self._tensor.detach().copy_(self._before)


@contextlib.contextmanager
def _keeping_state(program: torch.export.ExportedProgram) -> Iterator[list[tuple[Held, _Watch]]]:
    watches = [(each, _Watch(each.tensor)) for each in held_tensors(program) if each.may_change]
    try:
        with torch.no_grad():
            yield watches
    finally:
        for _, watch in watches:
            watch.restore()


def _call(program: torch.export.ExportedProgram, arguments: Arguments) -> Any:
    module = program.module()
    return RandomReplay(0).call(lambda: module(*arguments.args, **arguments.kwargs))


class Writes(NamedTuple):
    """What each call changes: the program's own tensors, and the indices of tensor arguments."""

    state: list[Held]
    arguments: list[int]


def observed_writes(program: torch.export.ExportedProgram, example: Arguments) -> Writes:
    """Calls the program once. That shows every write, since a cond never writes to its inputs."""
    arguments = example.fresh()
    given = list(map(_Watch, arguments.arrays()))
    with _keeping_state(program) as watches:
        _call(program, arguments)
        state = [each for each, watch in watches if watch.is_changed]
    return Writes(state, [index for index, watch in enumerate(given) if watch.is_changed])


def accepts(program: torch.export.ExportedProgram, arguments: Arguments) -> bool:
    """Whether the program runs on these arguments without an error. Its state is restored."""
    try:
        with _keeping_state(program):
            _call(program, arguments.fresh())
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    return True
