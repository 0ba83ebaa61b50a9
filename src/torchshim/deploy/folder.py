"""Imports a folder that `decompile` wrote, including any edits made since."""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import itertools
import os
import pathlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

import torch

from torchshim._common.atomic_files import Path
from torchshim._common.out_of_memory import is_out_of_memory
from torchshim._common.text import one_line
from torchshim.deploy.unsaved_weights import digests, is_all_stored
from torchshim.migrate.decompile.recursion import room_to_recurse
from torchshim.migrate.export.refusal import NotExportable

_numbers = itertools.count()
_NAMES_SHOWN = 6


class _UncachedLoader(SourceFileLoader):
    """Python's bytecode cache misses an edit that keeps a file's size within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Importer:
    """Finds the Python files of one folder, by their own names or inside `package`."""

    def __init__(self, path: pathlib.Path) -> None:
        self.package, self._path = f"decompiled_{next(_numbers)}", path
        files = [*path.glob("*.py"), *(each.parent for each in path.glob("*/__init__.py"))]
        # A folder without `__init__.py` is a package only if nothing else has its name.
        files += [each.parent for each in path.glob("*/*.py") if not _is_installed(each.parent)]
        self._names = {each.stem for each in files} - sys.stdlib_module_names | {self.package}
        self._modules: dict[str, ModuleType] = {}

    def _owns(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self.package:
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(self._path)]
            return package
        spec = PathFinder.find_spec(name, path or [str(self._path)]) if self._owns(name) else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(name, spec.origin)
        return spec

    def _take_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if self._owns(name)}

    @contextlib.contextmanager
    def active(self) -> Iterator[list[ModuleType]]:
        if self in sys.meta_path:
            yield [module for name, module in sys.modules.items() if self._owns(name)]
            return
        others = self._take_modules()
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield list(self._modules.values())
        finally:
            sys.meta_path.remove(self)
            self._modules = self._take_modules()
            sys.modules.update(others)


def _is_installed(folder: pathlib.Path) -> bool:
    spec = PathFinder.find_spec(folder.name)
    return bool(spec and spec.origin)


@dataclass(frozen=True)
class Folder:
    """`model` is what `load()` in `model.py` gave, and `extra_files` the contents of `extra/`."""

    path: pathlib.Path
    model: torch.nn.Module
    extra_files: dict[str, bytes]
    is_current: bool
    """False for a folder from an older torchshim, which lacks the types that TorchScript needs."""
    _importer: _Importer

    @property
    def methods(self) -> list[str]:
        """The names of the root's public methods."""
        bases = (each for each in type(self.model).__mro__ if not _is_torchs(each))
        members = (item for base in bases for item in vars(base).items())
        own = [name for name, member in members if inspect.isfunction(member)]
        has_forward = type(self.model).forward is not torch.nn.Module.forward
        public = [name for name in own if name[0] != "_" and not hasattr(torch.nn.Module, name)]
        return list(dict.fromkeys(["forward"] * has_forward + public))

    def failure(self, what: str, error: BaseException) -> NotExportable:
        """The refusal for an error in the folder's code: `what`, then the line, then the error."""
        return _failure(self.path, what, error)

    def imports(self) -> contextlib.AbstractContextManager[list[ModuleType]]:
        """Makes the folder's modules importable in the block. Yields those imported so far."""
        return self._importer.active()


def _is_torchs(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("torch", "builtins")


def _failure(path: pathlib.Path, what: str, error: BaseException) -> NotExportable:
    """Names the innermost line of the folder's own files."""
    lines: list[tuple[str | None, int | None]] = [
        (frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
    ]
    text = str(error)
    if isinstance(error, SyntaxError):
        lines, text = [*lines, (error.filename, error.lineno)], error.msg
    if text.startswith("the weights do not fit model.py"):
        text += ". To start these anew, call model = load(strict=False) and then save(model)"
    own = [f"{file}:{line}" for file, line in lines if str(file).startswith(f"{path}{os.sep}")]
    where = own[-1] if own else path / "model.py"
    return NotExportable(one_line(f"{what} {where}: {type(error).__name__}: {text}"))


def _extra_files(path: pathlib.Path, names: dict[str, str]) -> dict[str, bytes]:
    """Reads `extra/`. `names` maps each file that was renamed to its name in the archive."""
    extra = path / "extra"
    walk = os.walk(extra, followlinks=True)
    files = sorted(pathlib.Path(folder, name) for folder, _, names in walk for name in names)
    found = {file.relative_to(extra).as_posix(): file.read_bytes() for file in files}
    return {names.get(name, name): content for name, content in found.items()}


def _run_folder(path: Path, device: str | None) -> Folder:
    folder = pathlib.Path(path).absolute()
    if not {"model.py"} <= set(os.listdir(folder)):
        problem = f"{path} has no model.py, so it is not a folder that `torchshim decompile` wrote"
        raise NotExportable(one_line(problem))
    importlib.invalidate_caches()
    importer, model = _Importer(folder), None
    try:
        with importer.active():
            code = vars(importlib.import_module(f"{importer.package}.model"))
            if callable(load := code.get("load")):
                model = load() if device is None else load(device)
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and is_out_of_memory(error):
            raise
        raise _failure(folder, "cannot load", error) from error
    if not isinstance(model, torch.nn.Module):
        problem = f"{folder / 'model.py'} needs a function load() that gives an nn.Module"
        raise NotExportable(one_line(problem))
    extra_files = _extra_files(folder, code.get("EXTRA_FILE_NAMES", {}))
    return Folder(folder, model, extra_files, "torchshim export" in str(code["__doc__"]), importer)


@room_to_recurse()
def open_folder(path: Path, device: str | None = None) -> Folder:
    """Runs the folder's `model.py`. Raises NotExportable if there is none, or if its code fails.

    It also refuses a model with weights that would be different the next time.
    """
    random_state = torch.get_rng_state()
    folder = _run_folder(path, device)
    has_drawn = not torch.equal(random_state, torch.get_rng_state())
    if not has_drawn and is_all_stored(folder.model, folder.path / "weights.pt"):
        return folder
    first = digests(folder.model)
    del folder
    gc.collect()
    folder = _run_folder(path, device)
    if names := [name for name, each in digests(folder.model).items() if first.get(name) != each]:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        problem = (
            f"each load() of {folder.path} gives new random values for "
            f"{', '.join(names[:_NAMES_SHOWN])}{more}, which do not come from weights.pt. "
            "Call save(model) of its model.py with the model that you want to export"
        )
        raise NotExportable(one_line(problem))
    return folder
