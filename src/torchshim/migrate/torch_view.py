"""A Module as an `nn.Module`. Nothing is copied: every slot is read from and set on the Module."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import IO, TYPE_CHECKING, Any

import torch

from torchshim._files import Path
from torchshim.migrate.module_tensors import Tensors, as_leaves, with_tensors, without_tensors

if TYPE_CHECKING:
    from torchshim.jit.ir import Graph
    from torchshim.jit.module import Module

_TENSOR_LISTS = ("List[Tensor]", "List[Optional[Tensor]]")
_NOT_COPIED = {
    "_torchshim_module",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_compiled_call_impl",
}


class _Slots(MutableMapping[str, Any]):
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


class _Children(dict[str, Any]):
    """Refuses a replacement that the compiled code would never call."""

    def __init__(self, module: Module, children: dict[str, Any]) -> None:
        super().__init__(children)
        self._module = module

    def __setitem__(self, name: str, child: Any) -> None:
        if name not in self or not isinstance(child, TorchView):
            raise TypeError(f"cannot set {name!r}: a TorchScript module's submodules are fixed")
        self._module[name] = child._torchshim_module
        super().__setitem__(name, child)

    def __delitem__(self, name: str) -> None:
        raise AttributeError(f"cannot remove {name!r}: a TorchScript module's submodules are fixed")


class TorchView(torch.nn.Module):
    """What `Module.to_torch` returns. The module's methods and attributes are its own."""

    _torchshim_module: Module

    def __init__(self, module: Module, views: dict[int, TorchView]) -> None:
        super().__init__()
        attributes = module.type.attributes
        transient = set(module.non_persistent_buffers)
        lists = [a.name for a in attributes if a.type in _TENSOR_LISTS]
        buffers = [a.name for a in attributes if a.is_buffer or a.name in transient]
        children = {name: _view(child, views) for name, child in module.named_children()}
        self.__dict__.update(
            _torchshim_module=module,
            _parameters=_Slots(module, [a.name for a in attributes if a.is_parameter], lists),
            _buffers=_Slots(module, buffers, lists),
            _non_persistent_buffers_set=transient,
            _modules=_Children(module, children),
            original_name=module.type.name.rpartition(".")[2],
        )
        for parameter in self._parameters.values():
            # nn.Parameter(tensor) would be another tensor, with gradients of its own.
            if type(parameter) is torch.Tensor:
                parameter.__class__ = torch.nn.Parameter

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: bool) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which cannot follow a call into the shim
            return torch.compiler.disable(self._run)(name, args, kwargs, hooks)
        if torch.compiler.is_exporting():
            from torchshim.migrate.export.translating import call_while_exporting

            return call_while_exporting(self._torchshim_module, name, args, kwargs)
        return self._torchshim_module.call(name, args, kwargs or None, hooks=hooks, as_torch=True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("forward", args, kwargs, True)

    def _bound(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._run(name, args, kwargs, False)

        call.__name__ = call.__qualname__ = name
        return call

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = self.__dict__.get("_torchshim_module")
            if module is not None and name in module.methods:
                return self._bound(name)
            if module is not None and name in module:
                return module.read(name, as_torch=True)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":  # torch.export makes a stand-in for a layer that is shared
            return object.__setattr__(self, name, value)
        module = self._torchshim_module
        if name in self._parameters:
            # nn.Module would first try to remove the name from its other dicts.
            self._parameters[name] = value
        elif name in self._buffers:
            self._buffers[name] = value
        elif name not in self._modules and name in module:
            module[name] = value
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        module = self._torchshim_module
        slots = (attribute.name for attribute in module.type.attributes)
        inherited = super().__dir__()  # type: ignore[no-untyped-call]
        return sorted({*inherited, *module.methods, *filter(str.isidentifier, slots)})

    @property
    def training(self) -> bool:
        return self._torchshim_module.training

    @training.setter
    def training(self, mode: bool) -> None:
        """Reached only where there is no such slot: in nn.Module's constructor, or if frozen."""

    @property
    def graph(self) -> Graph:
        return self._torchshim_module.method("forward").graph

    def save(self, f: Path | IO[bytes], _extra_files: dict[str, Any] | None = None) -> None:
        """Writes a TorchScript archive."""
        self._torchshim_module.save(f, extra_files=_extra_files)

    def _get_name(self) -> str:
        return str(self.original_name)

    def _tensors(self) -> Tensors:
        parameters = self.named_parameters(remove_duplicate=False)
        return dict([*parameters, *self.named_buffers(remove_duplicate=False)])

    def __getstate__(self) -> dict[str, dict[str, Any]]:
        """What each layer has besides its Module, such as hooks."""
        return {
            name: {key: value for key, value in vars(layer).items() if key not in _NOT_COPIED}
            for name, layer in self.named_modules()
        }

    def __setstate__(self, state: dict[str, dict[str, Any]]) -> None:
        for name, attributes in state.items():
            vars(self.get_submodule(name)).update(attributes)

    def __copy__(self) -> TorchView:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    # The tensors go through deepcopy and pickle as themselves. That keeps them tied to an optimizer
    # or model that is copied along, and lets multiprocessing share their memory.
    def __deepcopy__(self, memo: dict[int, Any]) -> TorchView:
        twin = view_over(self._torchshim_module, copy.deepcopy(as_leaves(self._tensors()), memo))
        for path, layer in self.named_modules(remove_duplicate=False):
            fresh = twin.get_submodule(path)
            if (earlier := memo.setdefault(id(layer), fresh)) is not fresh:
                owner, _, name = path.rpartition(".")
                twin.get_submodule(owner)._modules[name] = earlier
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce__(self) -> Any:
        tensors = self._tensors()
        frame = without_tensors(self._torchshim_module, tensors)
        return view_over, (frame, as_leaves(tensors)), self.__getstate__()


class _SequenceView(TorchView):
    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]


def _view(module: Module, views: dict[int, TorchView]) -> TorchView:
    if module.address not in views:
        is_sequence = module.type.name.endswith((".Sequential", ".ModuleList"))
        views[module.address] = (_SequenceView if is_sequence else TorchView)(module, views)
    return views[module.address]


def view_of(module: Module) -> TorchView:
    return _view(type(module).cast(module), {})


def view_over(module: Module, tensors: Tensors) -> TorchView:
    """A view of a copy of `module` that holds these tensors. Stored pickles name this function."""
    view = view_of(with_tensors(module, tensors))
    # A class with its own __getstate__ has kept the old ones.
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        if getattr(layer := view.get_submodule(owner), name) is not tensor:
            setattr(layer, name, tensor)
    return view
