"""Where the compiled shim for one torch lives, and what goes into its key."""

from __future__ import annotations

import hashlib
import importlib
import os
import platform
import shlex
from pathlib import Path
from typing import NamedTuple

from torchshim._native.torch_install import TorchInstall

SOURCE_ROOT = Path(str(importlib.import_module("torchshim._csrc").__file__)).parent


class Unit(NamedTuple):
    """Source files compiled as one, since torch's headers cost more than any of them."""

    name: str
    patterns: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def sources(self) -> list[Path]:
        return [path for pattern in self.patterns for path in sorted(SOURCE_ROOT.glob(pattern))]


# The jit unit only passes work on to libtorch, so compile time matters more than its speed.
UNITS = (
    Unit("jit", ("jit/*/*.cpp", "workarounds/*.cpp"), ("-O1",)),
    Unit("core", ("*.cpp", "data/*.cpp"), ("-O2", "-fopenmp")),
)


def include_flags(torch: TorchInstall) -> list[str]:
    return ["-iquote", str(SOURCE_ROOT), *torch.include_flags]


def extra_flags() -> list[str]:
    return shlex.split(os.environ.get("TORCHSHIM_CXXFLAGS", ""))


def common_flags(torch: TorchInstall) -> list[str]:
    return [
        "-std=c++20",
        "-fPIC",
        "-DNDEBUG",
        "-fvisibility=hidden",
        "-fvisibility-inlines-hidden",
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.cxx11_abi}",
    ]


def cache_key(torch: TorchInstall) -> str:
    """Leaves out the compiler and torch's path, so a cache can move to a machine without either."""
    facts = (torch.version, torch.revision, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"))
    digest = hashlib.sha256(repr((facts, UNITS, common_flags(torch), extra_flags())).encode())
    for suffix in ("h", "cpp", "map"):
        for path in sorted(SOURCE_ROOT.rglob(f"*.{suffix}")):
            if path.parent.name != "bridge":
                digest.update(path.read_bytes())
    return f"torch-{torch.version}-{digest.hexdigest()[:16]}"


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCHSHIM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("torchshim")


def library_path(key: str) -> Path:
    return cache_folder() / key / "libtorchshim.so"


def is_built(key: str) -> bool:
    """Whether the cached library is whole and carries this key. dlopen crashes on a cut-off one."""
    try:
        with library_path(key).open("rb") as library:
            library.seek(-len(key), os.SEEK_END)
            return library.read() == key.encode()
    except OSError:
        return False
