"""Which shim a process gets: one from the wheel, one from the cache, or a new one."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import NamedTuple

from torchshim._native import cache
from torchshim._native.torch_install import TorchInstall


class ShimSearch(NamedTuple):
    shim: Path | None
    why_not_prebuilt: str = ""


def explain_load_failure(message: str, torch: TorchInstall) -> str:
    """The dynamic loader's message, with what to do if a system library is too old."""
    missing = re.match(r"(.+): version `((GLIBC|GLIBCXX|CXXABI|GCC)_[\d.]+)' not found", message)
    if not missing:
        return f"{message}. {torch.advice_if_too_new or ''}".strip()
    library, version, family = missing.groups()
    mend = (
        "Compile it on this system, or on one that is no newer"
        if family == "GLIBC"
        else "Update that library (`apt install libstdc++6`, `conda install -c conda-forge "
        "libstdcxx`), or compile the shim with the g++ that belongs to it"
    )
    return f"it needs {version}, and {library} is too old for that. {mend}."


def _other_prebuilt(torch: TorchInstall) -> str:
    versions = sorted({cache.version_in(path.stem) for path in cache.PREBUILT.glob("*.so")})
    if not versions:
        return ""
    if cache.extra_flags():
        return "No prebuilt shim is used while TORCHSHIM_CXXFLAGS is set."
    own = "another build of " if torch.version in versions else ""
    return (
        f"This torchshim has prebuilt shims only for torch {', '.join(versions)}, "
        f"and your torch is {own}{torch.version}."
    )


def _find_prebuilt(torch: TorchInstall, key: str) -> ShimSearch:
    """Finds a prebuilt shim for this key, and checks that this system can load it."""
    prebuilt = cache.prebuilt_path(key)
    if not prebuilt.exists():
        return ShimSearch(None, _other_prebuilt(torch))
    if not cache.is_whole(prebuilt, key):
        return ShimSearch(None, f"The prebuilt shim {prebuilt} is damaged: reinstall torchshim.")
    torch.load_libraries()
    try:
        ctypes.CDLL(str(prebuilt))
    except OSError as error:
        cause = explain_load_failure(str(error), torch)
        return ShimSearch(None, f"The prebuilt shim does not load: {cause}")
    return ShimSearch(prebuilt)


def find_shim(torch: TorchInstall, key: str) -> ShimSearch:
    """Finds an existing shim. Prebuilt comes first, as a container may have no home folder."""
    search = _find_prebuilt(torch, key)
    if search.shim is None and cache.is_whole(cached := cache.library_path(key), key):
        return ShimSearch(cached)
    return search


def find_or_build(torch: TorchInstall) -> Path:
    key = cache.shim_key(torch)
    search = find_shim(torch, key)
    if search.shim:
        return search.shim
    from torchshim._native.compiler import build

    build(torch, key, search.why_not_prebuilt)
    return cache.library_path(key)
