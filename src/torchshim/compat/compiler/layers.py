"""Compiles a model layer by layer, with every method of the user's classes."""

from __future__ import annotations

import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from torchshim._common.out_of_memory import is_out_of_memory
from torchshim.compat.compiler.aliases import restore_aliases
from torchshim.compat.compiler.diagnostics import CompileError, Diagnostic, diagnostic, place_of
from torchshim.compat.compiler.frontend import rewriting
from torchshim.compat.compiler.graph_checks import require_same_meaning
from torchshim.compat.compiler.overrides import require_plain_calls
from torchshim.compat.compiler.scope import Marks
from torchshim.compat.compiler.stand_ins import StandIns
from torchshim.compat.torch_internals import is_exported, is_ignored
from torchshim.jit.module import Module
from torchshim.jit.sharing import native_module

# These only serve Python: a C++ program prints, converts and saves a module in its own way.
_FOR_PYTHON = {"extra_repr", "_apply"}


class NoCompiler(Exception):
    pass


class Compiled(NamedTuple):
    """`left_out` says why a method or attribute, named with its class, is not in the module."""

    module: Module
    left_out: dict[str, Diagnostic]


def _torchs_compiler() -> Any:
    try:
        compiler = importlib.import_module("torch.jit._recursive")
        if hasattr(importlib.import_module("torch.jit._script"), "script"):
            return compiler
    except ImportError:
        pass
    raise NoCompiler


def _no_stubs(layer: Any) -> list[Any]:
    return []


class _Compiler:
    def __init__(self, own_modules: Sequence[ModuleType]) -> None:
        self._torch = _torchs_compiler()
        self._names = {module.__name__ for module in own_modules}
        self._files = {getattr(module, "__file__", None) or "" for module in own_modules}
        self._stand_ins, self._done = StandIns(), dict[int, Any]()
        self.left_out: dict[str, Diagnostic] = {}
        self.layer: Any = None
        self.marks: Marks = {"text": set(), "global": set()}

    def _methods(self, layer: torch.nn.Module) -> list[str] | None:
        """The names of the user's methods to compile, or None for a layer from a package."""
        own = [base for base in type(layer).__mro__ if base.__module__ in self._names]
        hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        found = []
        for name in dict.fromkeys(name for base in own for name in vars(base)):
            member = getattr(type(layer), name, None)
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) or function in hooks or name in _FOR_PYTHON:
                continue
            is_inherited = hasattr(torch.nn.Module, name) and name != "forward"
            if is_ignored(function):
                self._leave_out(layer, name, "it is marked to stay Python")
            elif not inspect.isfunction(inspect.getattr_static(type(layer), name)):
                if not name.startswith("_"):
                    self._leave_out(layer, name, "a module has no static or class methods")
            elif not is_inherited or is_exported(function):
                found.append(name)
            elif not name.startswith("_"):
                self._leave_out(layer, name, "it overrides a method of nn.Module")
        marked = (n for n, each in inspect.getmembers(type(layer)) if is_exported(each))
        return [*dict.fromkeys([*found, *marked])] if own else None

    def _leave_out(self, layer: torch.nn.Module, name: str, reason: str) -> None:
        cls = type(layer)
        self.left_out[f"{cls.__name__}.{name}"] = Diagnostic(place_of(getattr(cls, name)), reason)

    def _note_attributes(self, layer: torch.nn.Module, compiled: Any) -> None:
        kept = {*compiled._concrete_type.get_constants(), *vars(torch.nn.Module())}
        for name, value in vars(layer).items():
            if name not in kept and not name.startswith("_") and not compiled._c.hasattr(name):
                reason = f"TorchScript holds no such {type(value).__name__} as an attribute"
                self.left_out[f"{type(layer).__name__}.{name}"] = Diagnostic("", reason)

    def _forward_stubs(self, stand_in: Any) -> list[Any]:
        stubs: list[Any] = self._torch.infer_methods_to_compile(stand_in)
        if type(stand_in).__module__ not in self._names:
            return stubs
        # Methods that are compiled in one batch cannot use each other's default arguments.
        is_batched = {"forward", *(n for names in stand_in.__overloads__.values() for n in names)}
        return [stub for stub in stubs if stub.def_.name().name in is_batched]

    def _add_method(self, compiled: Any, name: str) -> None:
        if not compiled._c._has_method(name) and name not in self.layer.__overloads__:
            stub = self._torch.make_stub_from_method(self.layer, name)
            self._torch.create_methods_and_properties_from_stubs(
                compiled._concrete_type, [stub], []
            )
            require_same_meaning(compiled._c._get_method(name), self.marks)

    def _script(self, layer: Any, children: dict[str, Any], is_root: bool) -> Any:
        """Compiles one layer. A method may be left out unless it is `forward` or exported."""
        methods, cls = self._methods(layer), type(layer)
        stubs: Callable[[Any], list[Any]] = self._forward_stubs
        while True:
            self.layer, name = self._stand_ins.of(layer, children, methods), "forward"
            try:
                # `is_tracing` only skips a search of the constructor for causes of warnings.
                compiled = self._torch.create_script_module(self.layer, stubs, is_tracing=True)
                for method in map(compiled._c._get_method, compiled._c._method_names()):
                    require_same_meaning(method, self.marks)
                for name in methods or ():
                    if f"{cls.__name__}.{name}" not in self.left_out:
                        self._add_method(compiled, name)
                if methods is not None:
                    self._note_attributes(layer, compiled)
                return compiled
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._stand_ins.forget(cls)
                place, reason = diagnostic(error, self._files)
                # A Sequential may be just a container, so try again without its `forward`. If the
                # model does call it, compiling the caller raises the error again.
                is_chain = name == "forward" and cls.forward is torch.nn.Sequential.forward
                if is_chain and not is_root and stubs is not _no_stubs:
                    stubs = _no_stubs
                elif name == "forward" or is_exported(getattr(cls, name)):
                    reason = reason if place else f"in {cls.__name__}.{name}: {reason}"
                    raise CompileError(
                        Diagnostic(place or place_of(getattr(cls, name)), reason)
                    ) from error
                else:
                    problem = Diagnostic(place or place_of(getattr(cls, name)), reason)
                    self.left_out[f"{cls.__name__}.{name}"] = problem

    def _child(self, layer: Any, name: str) -> Any:
        """Compiles a child. An error in a package's layer names the user's line that creates it."""
        try:
            return self.compile(layer._modules[name])
        except CompileError as error:
            place, reason = error.problem
            if place.rpartition(":")[0] not in self._files - {""}:
                error.problem = Diagnostic(self._assignment(layer, name) or place, reason)
            raise

    def _assignment(self, layer: Any, name: str) -> str:
        constructor = type(layer).__init__
        if (file := place_of(constructor).rpartition(":")[0]) and file in self._files:
            lines, first = inspect.getsourcelines(constructor)
            for number, line in enumerate(lines, first):
                if re.search(rf"\bself\.{re.escape(name)}\s*=(?!=)", line):
                    return f"{file}:{number}"
        return ""

    def compile(self, layer: Any, is_root: bool = False) -> Any:
        """Compiles a layer once, so a layer that is used in two places keeps a single state."""
        if layer is None or isinstance(layer, torch.jit.ScriptModule):
            return layer
        if id(layer) not in self._done:
            source = getattr(layer, "__prepare_scriptable__", lambda: layer)()
            require_plain_calls(source)
            children = {name: self._child(source, name) for name in source._modules}
            self._done[id(layer)] = self._script(source, children, is_root)
        return self._done[id(layer)]


def compile_model(model: torch.nn.Module, own_modules: Sequence[ModuleType]) -> Compiled:
    """The module shares the model's tensors. `own_modules` hold the user's code."""
    compiler = _Compiler(own_modules)
    with rewriting(own_modules, lambda: compiler.layer, compiler.marks), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = compiler.compile(model, is_root=True)
        try:
            restore_aliases(model, compiled)
        except RuntimeError as error:
            reason = "attributes that share a container cannot do so in TorchScript"
            raise CompileError(
                Diagnostic("", f"{reason}: {diagnostic(error, ()).reason}")
            ) from error
    module = native_module(compiled)
    assert module is not None
    return Compiled(module, compiler.left_out)
