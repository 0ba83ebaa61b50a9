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
from torchshim.errors import BuildError

SOURCE_ROOT = Path(str(importlib.import_module("torchshim._csrc").__file__)).parent
PREBUILT = Path(__file__).with_name("prebuilt")


class Unit(NamedTuple):
    """Source files compiled together, because torch's headers take longer than any one file."""

    name: str
    patterns: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def sources(self) -> list[Path]:
        return [path for pattern in self.patterns for path in sorted(SOURCE_ROOT.glob(pattern))]


# The jit unit only passes work on to libtorch, so compile time matters more than its speed.
UNITS = (
    Unit("jit", ("jit/*/*.cpp", "workarounds/*.cpp"), ("-O1",)),
    Unit("core", ("*.cpp", "data/*.cpp"), ("-O2",)),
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


def shim_key(torch: TorchInstall) -> str:
    """The shim's cache key. It omits the compiler and torch's path, so a shim can be moved."""
    facts = (torch.version, torch.revision, torch.fingerprint(), platform.machine())
    digest = hashlib.sha256(repr((facts, UNITS, common_flags(torch), extra_flags())).encode())
    for suffix in ("h", "cpp", "map"):
        for path in sorted(SOURCE_ROOT.rglob(f"*.{suffix}")):
            if path.parent.name != "bridge":
                digest.update(path.read_bytes())
    return f"torch-{torch.version}-{digest.hexdigest()[:16]}"


def version_in(key: str) -> str:
    return key.removeprefix("torch-").rpartition("-")[0]


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCHSHIM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    try:
        return user_cache_path("torchshim")
    except RuntimeError:
        raise BuildError(
            "there is no home folder for the cache: set TORCHSHIM_CACHE_DIR."
        ) from None


def library_path(key: str) -> Path:
    """Machines with different systems may share a cache, so each C library gets its own entry."""
    return cache_folder() / f"{key}-{''.join(platform.libc_ver())}" / "libtorchshim.so"


def prebuilt_path(key: str) -> Path:
    return PREBUILT / f"{key}.so"


def seal(library: Path, key: str) -> None:
    with library.open("ab") as file:
        file.write(key.encode())
        file.flush()
        os.fsync(file.fileno())


def is_whole(library: Path, key: str) -> bool:
    """Whether the library ends in the key that `seal` appended. dlopen crashes on a cut-off one."""
    try:
        with library.open("rb") as file:
            file.seek(-len(key), os.SEEK_END)
            return file.read() == key.encode()
    except OSError:
        return False
