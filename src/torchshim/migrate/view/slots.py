"""What a torch view has in place of an `nn.Module`'s dicts of tensors and submodules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torchshim.errors import TorchShimError
from torchshim.jit.module import Module
from torchshim.jit.sharing import NATIVE_MODULE

_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def never_runs(what: str, layer: Any) -> TorchShimError:
    return TorchShimError(
        f"{what} on this {layer.original_name} would never run, because the TorchScript model "
        "around it calls it without Python: use torchshim.decompile, or Module.to_python, to get "
        "the model as plain PyTorch"
    )


class Slots(MutableMapping[str, Any]):
    """Stands in for an `nn.Module`'s dict of parameters or buffers."""

    def __init__(self, module: Module, names: Iterable[str], tensor_lists: list[str]) -> None:
        self._module = module
        self._names = dict.fromkeys(names)
        self._tensor_lists = tensor_lists

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._module.read(name, as_torch=True)

    def __setitem__(self, name: str, tensor: Any) -> None:
        if name not in self._names:
            raise AttributeError(f"cannot add {name!r}: a TorchScript module's slots are fixed")
        old = self[name]
        self._module[name] = tensor
        # Recurrent layers read their weights from a list beside the parameters.
        for holder in self._tensor_lists:
            items = self._module.read(holder, as_torch=True)
            self._module[holder] = [tensor if item is old else item for item in items]

    def __delitem__(self, name: str) -> None:
        raise AttributeError(f"cannot remove {name!r}: a TorchScript module's slots are fixed")

    def copy(self) -> dict[str, Any]:
        return dict(self)


class Children(dict[str, Any]):
    """Refuses a replacement that the compiled code would never call."""

    def __init__(self, module: Module, children: dict[str, Any]) -> None:
        super().__init__(children)
        self._module = module

    def __setitem__(self, name: str, child: Any) -> None:
        module = getattr(child, "__dict__", {}).get(NATIVE_MODULE)
        if name not in self or module is None:
            raise TypeError(f"cannot set {name!r}: a TorchScript module's submodules are fixed")
        if any(getattr(child, hooks) for hooks in _CALL_HOOKS):
            raise never_runs("a hook", child)
        self._module[name] = module
        vars(child)["_is_inner"] = True
        super().__setitem__(name, child)

    def __delitem__(self, name: str) -> None:
        raise AttributeError(f"cannot remove {name!r}: a TorchScript module's submodules are fixed")
