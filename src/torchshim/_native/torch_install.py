"""The installed torch, found without importing it."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from torchshim.errors import BuildError

OLDEST_TORCH = (2, 9)
NEWEST_TESTED_TORCH = (2, 16)


class TorchInstall(NamedTuple):
    root: Path
    version: str
    revision: str
    cxx11_abi: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    @property
    def include_flags(self) -> list[str]:
        folders = (self.root / "include", self.root / "include/torch/csrc/api/include")
        return [word for folder in folders for word in ("-isystem", str(folder))]

    def load_libraries(self) -> None:
        """Loads libtorch as `import torch` does, so the shim needs no path to it built in."""
        try:
            ctypes.CDLL(str(self.root / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
            ctypes.CDLL(str(self.root / "lib" / "libtorch.so"))
        except OSError as error:
            raise BuildError(
                f"cannot load libtorch from {self.root}: {error}. If `import torch` works, "
                "do that first; if not, reinstall torch."
            ) from None


def _search(pattern: str, file: Path) -> str | None:
    found = re.search(pattern, file.read_text(encoding="utf-8")) if file.is_file() else None
    return found[1] if found else None


def find_torch() -> TorchInstall:
    """Raises BuildError if there is no torch that the shim can be compiled for."""
    if sys.platform != "linux":
        raise BuildError(f"torchshim runs only on Linux, not on {sys.platform}.")
    spec = importlib.util.find_spec("torch")
    root = Path(spec.origin if spec and spec.origin else os.devnull).parent
    version = _search(r"__version__\b[^=\n]*= *['\"](.+?)['\"]\n", root / "version.py")
    if version is None:
        raise BuildError("torch is not installed: run `pip install torch`.")
    cmake_config = root / "share" / "cmake" / "Torch" / "TorchConfig.cmake"
    install = TorchInstall(
        root,
        version,
        revision=_search(r"git_version\b[^=\n]*= *['\"](.*?)['\"]", root / "version.py") or "",
        cxx11_abi=_search(r"_GLIBCXX_USE_CXX11_ABI=([01])", cmake_config) or "1",
    )
    if install.release < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"torch {version} is too old: run `pip install 'torch>={oldest}'`.")
    return install
