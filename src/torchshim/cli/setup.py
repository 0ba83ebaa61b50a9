"""`torchshim build` and `torchshim info`."""

from __future__ import annotations

import argparse
import platform
import shlex
import subprocess
from typing import Any

from torchshim import __version__
from torchshim._native import cache
from torchshim._native.library import ensure_built
from torchshim._native.shim_search import find_shim
from torchshim._native.torch_install import TorchInstall, find_torch
from torchshim.errors import BuildError


def _build(options: argparse.Namespace) -> None:
    print(ensure_built())


def _describe_compiler() -> str:
    from torchshim._native.compiler import find_compiler

    compiler = find_compiler()
    if compiler is None:
        return "none found (needed only to build)"
    version = subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
    return f"{shlex.join(compiler)} ({version.splitlines()[0] if version else 'unknown version'})"


def _describe_cache() -> str:
    try:
        return str(cache.cache_folder())
    except BuildError as error:
        return str(error)


def _describe_shim(torch: TorchInstall) -> str:
    try:
        shim, why_not_prebuilt = find_shim(torch, cache.shim_key(torch))
    except BuildError as error:
        return f"not built ({error})"
    if shim is None:
        return f"not built (run `torchshim build`) {why_not_prebuilt}".strip()
    return f"{'prebuilt' if shim.parent == cache.PREBUILT else 'built'} ({shim})"


def _info(options: argparse.Namespace) -> None:
    rows = {"torchshim": __version__, "python": platform.python_version()}
    shim = "not built"
    try:
        torch = find_torch()
    except BuildError as error:
        rows["torch"] = str(error)
    else:
        rows["torch"] = f"{torch.version} ({torch.root})"
        shim = _describe_shim(torch)
    rows.update(compiler=_describe_compiler(), cache=_describe_cache(), shim=shim)
    for name, value in rows.items():
        print(f"{name + ':':<11}{value}")


def add_commands(commands: Any) -> None:
    build = commands.add_parser("build", help="compile the shim for the installed torch now")
    build.set_defaults(run=_build)
    info = commands.add_parser("info", help="show versions, compiler, cache and shim")
    info.set_defaults(run=_info)
