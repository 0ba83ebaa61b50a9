"""Writes a module or a decompiled folder as a TorchScript archive."""

from __future__ import annotations

import functools
import io
import re
from typing import Any

import torch

from torchshim._files import Path, replacing
from torchshim._text import one_line
from torchshim.compat.compiler import NoCompiler, compile_model
from torchshim.deploy.folder import Folder
from torchshim.jit.module import Module, load
from torchshim.migrate.copies import deep_copy, scratch_copy
from torchshim.migrate.export.refusal import NotExportable
from torchshim.tracing.comparison import Comparison
from torchshim.tracing.example import Arguments

_CALLS = 3


class NotScriptable(NotExportable):
    pass


def scripted(folder: Folder) -> Module:
    """The folder's model as torch's compiler compiles it, with the folder's extra files."""
    try:
        with folder.imports():
            module = compile_model(folder.model)
    except NoCompiler:
        raise NotScriptable(f"torch {torch.__version__} has no TorchScript compiler") from None
    except Exception as error:
        place = re.search(r'File "(.*)", line (\d+)', str(error))
        where = ":".join(place.groups()) if place else folder.path / "model.py"
        reason = str(error).strip().partition("\n")[0]
        raise NotScriptable(one_line(f"cannot script {where}: {reason}")) from error
    module.extra_files = folder.extra_files
    return module


def _call(module: Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return module.call(method, args, kwargs, hooks=True, as_torch=True)


def write_torchscript(
    source: Module | Folder, out: Path, example: Arguments | None, method: str = "forward"
) -> list[str]:
    """Writes nothing unless libtorch loads the archive as the same model. Returns notes."""
    module = scripted(source) if isinstance(source, Folder) else source
    saved = module.save_to_buffer()
    loaded = load(io.BytesIO(saved))
    if (loaded.methods, loaded.extra_files.keys()) != (module.methods, module.extra_files.keys()):
        raise NotExportable("the archive lacks some of the methods or extra files")
    if example is not None:
        if isinstance(source, Folder):
            model = deep_copy(source.model)
            original = model if method == "forward" else getattr(model, method)
            comparison = Comparison(original, [example] * _CALLS)
        else:
            with scratch_copy(source) as twin:
                comparison = Comparison(functools.partial(_call, twin, method), [example] * _CALLS)
        if mismatch := comparison.mismatch(functools.partial(_call, loaded, method)):
            raise NotExportable(one_line(f"the archive is wrong {mismatch}"))
    with replacing(out) as file:
        file.write(saved)
    return []
