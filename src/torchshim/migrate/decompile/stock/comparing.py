"""Runs an archive's module beside a stock layer, on weights and random numbers that both share."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchshim._workarounds.private_generator import call_with_private_generator
from torchshim.errors import TorchError
from torchshim.migrate.decompile.ir import Instance
from torchshim.migrate.decompile.stock.constructors import REFUSALS, own_tensors
from torchshim.migrate.decompile.stock.probes import Draw

RAISED: Any = object()
# Relative to a result's largest value. Two versions of torch may add in another order.
_TOLERANCE = 2e-6


def are_close(first: Any, second: Any, tolerance: float = _TOLERANCE) -> bool:
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(are_close(*pair, tolerance) for pair in pairs)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return type(first) is type(second) and bool(first == second)
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    first, second = first.detach().to_dense(), second.detach().to_dense()
    if torch.equal(first, second):
        return True
    margin = tolerance * float(first.nan_to_num(0, 0, 0).abs().max())
    return first.is_floating_point() and torch.allclose(first, second, 0, margin, equal_nan=True)


def fresh(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copies that a layer may change in place. One tensor that is given twice stays one."""
    copies = {id(value): value.clone() for value in arguments.values() if isinstance(value, Tensor)}
    return {name: copies.get(id(value), value) for name, value in arguments.items()}


def outcome(run: Callable[[], Any]) -> Any:
    """What it returns when it draws the same random numbers as every other run, or `RAISED`."""
    try:
        return call_with_private_generator(run, 0)[0]
    except (TorchError, *REFUSALS):
        return RAISED


@contextlib.contextmanager
def plain_session() -> Iterator[None]:
    """Keeps the caller's modes away from the probes, and the probes' warnings from the caller."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.simplefilter("ignore")
        with torch.autocast("cpu", enabled=False):
            yield


def _stand_in(name: str, tensor: Tensor, draw: Draw) -> Tensor:
    if not tensor.is_floating_point():
        return torch.ones(tensor.shape, dtype=tensor.dtype)
    values = draw(*tensor.shape)
    return values**4 if name == "running_var" else values.div_(tensor.shape[1:].numel() ** 0.5)


class Twins:
    """A copy of the archive's module, and `stock`, which are given the same random weights.

    The archive's own weights could hide a difference, as a bias of zeros does.
    """

    def __init__(self, instance: Instance, stock: nn.Module, draw: Draw) -> None:
        self.stock = stock
        self._buffers: list[tuple[Tensor, Tensor]] = []
        replaced: dict[Tensor, Tensor] = {}
        for path, part in instance.named_modules():
            twin = stock.get_submodule(".".join(path))
            for name, tensor in own_tensors(part, "parameter").items():
                if tensor not in replaced:
                    values = _stand_in(name, tensor, draw)
                    replaced[tensor] = nn.Parameter(values, values.is_floating_point())
                setattr(twin, name, replaced[tensor])
            for name, tensor in own_tensors(part, "buffer").items():
                replaced[tensor] = _stand_in(name, tensor, draw)
                setattr(twin, name, replaced[tensor].clone())
                self._buffers.append((replaced[tensor], getattr(twin, name)))
        self._archived = instance.handle.copy(replaced.items())
        self._plans: dict[str, Any] = {}

    def train(self, mode: bool) -> None:
        self._archived.train(mode)
        self.stock.train(mode)

    def run_archived(self, method: str, arguments: list[Any]) -> Any:
        # A plan leaves alone the profile that libtorch keeps for the user's own module.
        if method not in self._plans:
            self._plans[method] = self._archived.plan(method)
        return outcome(lambda: self._plans[method](*arguments))

    def have_equal_buffers(self) -> bool:
        return all(are_close(*pair) for pair in self._buffers)

    def close(self) -> None:
        for handle in (*self._plans.values(), self._archived):
            handle.close()
