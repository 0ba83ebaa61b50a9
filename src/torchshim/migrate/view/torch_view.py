"""A Module as an `nn.Module`. Nothing is copied: every slot is read from and set on the Module."""

from __future__ import annotations

import copy
import functools
import io
import warnings
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import torch

from torchshim._common.atomic_files import Path
from torchshim._common.stack_frames import user_stacklevel
from torchshim._common.torch_internals import is_tracing
from torchshim._workarounds import script_modules
from torchshim.errors import RaisedByScript
from torchshim.jit.activation import activated_state
from torchshim.jit.optimizing import fastest_form
from torchshim.jit.sharing import as_script_module
from torchshim.jit.tracing_state import TracingState
from torchshim.migrate.copies import deep_copy, held_tensors, tensor_attributes
from torchshim.migrate.view.methods import EagerMethod, Forward, bound_method, script_error
from torchshim.migrate.view.module_tensors import Tensors, as_leaves, with_tensors, without_tensors
from torchshim.migrate.view.slots import Children, Slots, never_runs

if TYPE_CHECKING:
    from torchshim.jit.ir import Graph
    from torchshim.jit.module import Module

_TENSOR_LISTS = ("List[Tensor]", "List[Optional[Tensor]]")
_NOT_COPIED = {
    "_torchshim_module",
    "_is_inner",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_compiled_call_impl",
}


def _refused_if_inner(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def register_unless_inner(view: TorchView, /, *args: Any, **kwargs: Any) -> Any:
        if view._is_inner:
            raise never_runs("a hook", view)
        return register(view, *args, **kwargs)

    return register_unless_inner


class TorchView(torch.nn.Module):
    """What `Module.to_torch` returns. It exposes the module's methods and attributes."""

    _torchshim_module: Module
    _is_inner = False
    __class__ = script_modules.apparent_class

    def __init__(self, module: Module, views: dict[int, TorchView]) -> None:
        super().__init__()
        children = {name: _view(child, views) for name, child in module.named_children()}
        for child in children.values():
            vars(child)["_is_inner"] = True
        self._stand_for(module, children)
        for parameter in self._parameters.values():
            # nn.Parameter(tensor) would be another tensor, with gradients of its own.
            if type(parameter) is torch.Tensor:
                parameter.__class__ = torch.nn.Parameter

    def _stand_for(self, module: Module, children: dict[str, Any]) -> None:
        attributes = module.type.attributes
        transient = set(module.non_persistent_buffers)
        lists = [a.name for a in attributes if a.type in _TENSOR_LISTS]
        buffers = [a.name for a in attributes if a.is_buffer or a.name in transient]
        self.__dict__.update(
            _torchshim_module=module,
            _parameters=Slots(module, [a.name for a in attributes if a.is_parameter], lists),
            _buffers=Slots(module, buffers, lists),
            _non_persistent_buffers_set=transient,
            _modules=Children(module, children),
            original_name=module.type.name.rpartition(".")[2],
        )

    def _replicate_for_data_parallel(self) -> TorchView:
        """A replica with its own slots, since `DataParallel` replaces each tensor and child."""
        replica = copy.copy(self)
        replica._stand_for(self._torchshim_module.shallow_copy(), dict(self._modules))
        vars(replica)["_is_replica"] = True
        return replica

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: bool) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot follow a call into the shim
            return torch.compiler.disable(self._run)(name, args, kwargs, hooks)
        if torch.compiler.is_exporting():
            from torchshim.migrate.export.translated_method import call_while_exporting

            return call_while_exporting(self._torchshim_module, name, args, kwargs)
        module = self._torchshim_module
        if not is_tracing():
            module = fastest_form(module)
        elif TracingState.current() is not activated_state():  # the trace is torch's own
            theirs = as_script_module(module)
            return (theirs if hooks else getattr(theirs, name))(*args, **kwargs)
        try:
            return module.call(name, args, kwargs or None, hooks=hooks, as_torch=True)
        except RaisedByScript as error:
            raise script_error(error) from None

    @Forward
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("forward", args, kwargs, True)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = self.__dict__.get("_torchshim_module")
            if module is not None and name in module.methods:
                return bound_method(self, name)
            if module is not None and name in module:
                return module.read(name, as_torch=True)
            if module is not None and name in script_modules.PRIVATE_ATTRIBUTES:
                return getattr(as_script_module(module), name)
            if module is not None and name in ("code", "inlined_graph"):
                return getattr(bound_method(self, "forward"), name)
            raise

    register_forward_hook = _refused_if_inner(torch.nn.Module.register_forward_hook)
    register_forward_pre_hook = _refused_if_inner(torch.nn.Module.register_forward_pre_hook)
    register_backward_hook = _refused_if_inner(torch.nn.Module.register_backward_hook)
    register_full_backward_hook = _refused_if_inner(torch.nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _refused_if_inner(
        torch.nn.Module.register_full_backward_pre_hook
    )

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
            if self._is_inner and name in module.methods:
                raise never_runs(f"a new {name}", self)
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
        """Ignores the value: `__setattr__` has already handled a module that has this flag."""

    @property
    def graph(self) -> Graph:
        graph: Graph = bound_method(self, "forward").graph
        return graph

    def save(self, f: Path | IO[bytes], _extra_files: dict[str, Any] | None = None) -> None:
        """Writes a TorchScript archive. Raises TypeError if it would lack a public method."""
        for name, method in vars(self).items():
            if isinstance(method, EagerMethod) and not name.startswith("_"):
                raise TypeError(f"{method.advice} or, to save without it, `del traced.{name}`")
        self._torchshim_module.save(f, extra_files=_extra_files)
        for layer in self.modules():
            for method in vars(layer).values():
                if isinstance(method, EagerMethod):
                    warnings.warn(method.advice, stacklevel=user_stacklevel())

    def save_to_buffer(self, _extra_files: dict[str, Any] | None = None) -> bytes:
        """The bytes that `save` would write."""
        archive = io.BytesIO()
        self.save(archive, _extra_files)
        return archive.getvalue()

    def _get_name(self) -> str:
        return str(self.original_name)

    def _tensors(self) -> Tensors:
        parameters = self.named_parameters(remove_duplicate=False)
        buffers = self.named_buffers(remove_duplicate=False)
        return dict([*tensor_attributes(self._torchshim_module).items(), *parameters, *buffers])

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
        module = self._torchshim_module
        tensors = {**self._tensors(), **held_tensors(module)}
        copies = deep_copy(as_leaves(tensors), memo)
        replaced = module.copy((tensor, copies[name]) for name, tensor in tensors.items())
        twin = _view_holding(replaced, {name: copies[name] for name in self._tensors()})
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
    return _view_holding(with_tensors(module, tensors), tensors)


def _view_holding(module: Module, tensors: Tensors) -> TorchView:
    view = view_of(module)
    # A class with its own __getstate__ has copies of its own.
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        if getattr(layer := view.get_submodule(owner), name) is not tensor:
            setattr(layer, name, tensor)
    return view
