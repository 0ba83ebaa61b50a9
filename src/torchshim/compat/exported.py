"""The methods marked `@torch.jit.export`, which torch's tracer compiles beside the traced ones.

They have no example to trace, so libtorch compiles their text. A method that it cannot compile runs
as Python instead.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchshim._common.stack_frames import user_stacklevel
from torchshim._common.text import one_line
from torchshim._common.torch_internals import is_torch
from torchshim.compat.python_methods import call_sharing_state
from torchshim.compat.script_text import Uncompilable, spell_method
from torchshim.compat.scripted.modules import scripted_copy
from torchshim.compat.scripted.user_code import may_branch
from torchshim.compat.torch_internals import is_exported
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.view.methods import EagerMethod
from torchshim.tracing.layer_calls import is_script_scalar
from torchshim.tracing.trace import TracedModel

_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


class _Compiler:
    def __init__(self, model: TracedModel, module: Module) -> None:
        self._model = model
        paths = {id(layer): path for path, layer in model.model.named_modules()}
        self._traced = {key: module[path] if path else module for key, path in paths.items()}
        self._begun: set[tuple[int, str]] = set()

    def add(self, layer: Any, name: str) -> None:
        """Compiles a method, after those that it calls."""
        if id(layer) not in self._traced:
            raise Uncompilable(f"{name} belongs to a module outside the model")
        methods = self._traced[id(layer)].methods
        if name == "forward" and id(layer) in self._model.mirror.positions:
            is_specialized = (
                self._model.mirror.positions[id(layer)] in self._model.mirror.specialized
            )
            if is_specialized or name not in methods or "forward1" in methods or may_branch(layer):
                raise Uncompilable(f"the trace has no general call of {type(layer).__name__}")
        if name in methods:
            return
        if (id(layer), name) in self._begun:
            raise Uncompilable(f"{name} calls itself, or cannot be compiled")
        self._begun.add((id(layer), name))
        spelling = spell_method(layer, name)
        for owner, callee in spelling.methods:
            self.add(owner, callee)
        for owner, attribute, value in spelling.attributes:
            if id(owner) in self._model.mirror.positions:
                self._model.add_attribute(owner, attribute, value)
        self._model.compile_method(layer, spelling.text)


def _exported_names(cls: type) -> list[str]:
    names = {
        name: None for base in cls.__mro__[:-1] for name, f in vars(base).items() if is_exported(f)
    }
    return [name for name in names if name != "forward" and is_exported(getattr(cls, name))]


def traced_model(model: Any, strict: bool, force_outplace: bool) -> TracedModel:
    """A `TracedModel` in which, as in torch, layers with exported methods keep plain attributes."""
    exported_names: Callable[[type], list[str]] = functools.cache(_exported_names)

    def attributes_of(layer: Any) -> dict[str, Any]:
        return {
            name: value
            for name, value in (vars(layer).items() if exported_names(type(layer)) else ())
            if name not in _MODULE_ATTRIBUTES and (is_torch(value) or is_script_scalar(value))
        }

    return TracedModel(model, strict, force_outplace, attributes_of)


def view_with_exported_methods(model: TracedModel, module: Module) -> Any:
    """Adds the model's exported methods to a trace, and returns its torch view."""
    by_class = {cls: _exported_names(cls) for cls in set(map(type, model.mirror.layers))}
    if not any(by_class.values()):
        return module.to_torch()
    compiler, eager = _Compiler(model, module), []
    for path, layer in model.model.named_modules():
        for name in by_class.get(type(layer), ()):
            try:
                compiler.add(layer, name)
            except (Uncompilable, TorchError, OSError, SyntaxError, TypeError) as error:
                cause = one_line(str(error).partition("\n")[0]).rstrip(":.")
                advice = (
                    f"the exported method {type(layer).__name__}.{name} cannot be compiled "
                    f"({cause}), so it runs as Python on a copy of the model, and no archive will "
                    "hold it: give it an example with trace_module"
                )
                warnings.warn(advice, stacklevel=user_stacklevel())
                eager.append((path, name, advice))
    view = module.to_torch()
    scripted: Any = eager and scripted_copy(model.model)
    for path, name, advice in eager:
        method = functools.partial(call_sharing_state, view, scripted, path, name)
        setattr(view.get_submodule(path), name, EagerMethod(method, advice))
    return view
