"""Example arguments, as `trace`, `verify` and `export` take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchshim._common.argument_checks import wrong_type
from torchshim._common.trees import leaves, map_leaves
from torchshim.tensor import Tensor, is_array


def _copy(array: object) -> Any:
    tensor = Tensor(array).torch()
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_inputs: object, example_kwargs: Mapping[str, Any] | None) -> Arguments:
        if not isinstance(example_kwargs, (Mapping, type(None))):
            raise wrong_type("example_kwargs", "a dict", example_kwargs)
        if is_array(example_inputs) or isinstance(example_inputs, Mapping):
            example_inputs = (example_inputs,)
        if not isinstance(example_inputs, (tuple, list, type(None))):
            raise wrong_type("example_inputs", "a tuple of arguments or a tensor", example_inputs)
        return cls(tuple(example_inputs or ()), dict(example_kwargs or {}))

    def arrays(self) -> list[Any]:
        return [leaf for _, leaf in leaves(self) if is_array(leaf)]

    def map_arrays(self, change: Callable[[Any], Any]) -> Arguments:
        changed: Arguments = map_leaves(lambda leaf: change(leaf) if is_array(leaf) else leaf, self)
        return changed

    def fresh(self) -> Arguments:
        """Copies as torch tensors, for a call that may change its inputs."""
        return self.map_arrays(_copy)

    def passed_to(self, function: Callable[..., Any]) -> Any:
        """Calls a function on fresh copies."""
        args, kwargs = self.fresh()
        return function(*args, **kwargs)

    def describe(self) -> str:
        tensors = map(Tensor, self.arrays())
        return (
            ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors) or "no tensors"
        )
