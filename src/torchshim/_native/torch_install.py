"""The installed torch, found without importing it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib
import importlib.util
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from torchshim.errors import BuildError

OLDEST_TORCH = (2, 9)
NEWEST_TESTED_TORCH = (2, 16)
LINKED_LIBRARIES = ("torch_cpu", "c10")
# The start of a library holds the sizes of its segments and, as a rule, its build ID.
_FINGERPRINTED_BYTES = 1 << 16


class TorchInstall(NamedTuple):
    root: Path
    """The folder with `lib` and `include`. An editable build has its Python files elsewhere."""
    version: str
    revision: str
    cxx11_abi: str
    preloads_rocm: bool

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    @property
    def advice_if_too_new(self) -> str | None:
        if self.release <= NEWEST_TESTED_TORCH:
            return None
        tested = ".".join(map(str, NEWEST_TESTED_TORCH))
        return (
            f"This torch is newer than {tested}, the newest that this torchshim was tested with, "
            f"and its C++ API may have changed: upgrade torchshim, or install torch {tested}."
        )

    def library(self, name: str) -> Path:
        return self.root / "lib" / f"lib{name}.so"

    def fingerprint(self) -> str:
        """Distinguishes builds of one version. conda-forge's builds have no git revision."""
        digest = hashlib.sha256()
        for path in map(self.library, LINKED_LIBRARIES):
            try:
                with path.open("rb") as library:
                    digest.update(b"%d " % path.stat().st_size + library.read(_FINGERPRINTED_BYTES))
            except OSError as error:
                raise BuildError(f"torch is not whole: {error}. Reinstall it.") from None
        return digest.hexdigest()

    def include_folders(self) -> list[Path]:
        """conda keeps most headers in its prefix, found by following torch's library links."""
        own = self.root / "include"
        shared = [folder / "include" for folder in self.library("torch_cpu").resolve().parents[1:3]]
        for folder in (own, *shared):
            if (folder / "torch/csrc/api/include").is_dir():
                return list(dict.fromkeys([folder, own, folder / "torch/csrc/api/include"]))
        raise BuildError(
            f"{self.root} has no C++ headers: reinstall torch, or install the development package "
            "that your distribution has for it."
        )

    @property
    def include_flags(self) -> list[str]:
        # Naming /usr/include would put it before the C++ library's own <stdlib.h>.
        folders = [folder for folder in self.include_folders() if folder != Path("/usr/include")]
        return [word for folder in folders for word in ("-isystem", str(folder))]

    def load_libraries(self) -> None:
        """Loads libtorch, so the shim needs no rpath. It imports torch only if that is needed."""
        if not self.preloads_rocm:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(self.library("torch_global_deps")), ctypes.RTLD_GLOBAL)
                ctypes.CDLL(str(self.library("torch")))
                return
        try:
            importlib.import_module("torch")  # it finds the GPU libraries of other packages
        except (ImportError, OSError, ValueError) as error:
            raise BuildError(
                f"cannot load libtorch from {self.root}, as `import torch` fails: {error}"
            ) from None


def _search(pattern: str, file: Path | None) -> str | None:
    found = file and file.is_file() and re.search(pattern, file.read_text(encoding="utf-8"))
    return found[1] if found else None


def _file_of(module: str, torch: ModuleSpec) -> Path | None:
    """Where `import` would find a module of torch. `find_spec` would import torch first."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(f"torch.{module}", torch.submodule_search_locations)
            if spec and spec.origin:
                return Path(spec.origin).absolute()
    return None


def find_torch() -> TorchInstall:
    """Raises BuildError if there is no torch that the shim can be compiled for."""
    if sys.platform != "linux":
        raise BuildError(f"torchshim runs only on Linux, not on {sys.platform}.")
    spec = importlib.util.find_spec("torch")
    version_file = _file_of("version", spec) if spec and spec.submodule_search_locations else None
    version = _search(r"__version__\b[^=\n]*= *['\"](.+?)['\"]\n", version_file)
    if not (spec and version_file and version):
        raise BuildError("torch is not installed: run `pip install torch`.")
    root = (_file_of("_C", spec) or version_file).parent
    cmake_config = root / "share" / "cmake" / "Torch" / "TorchConfig.cmake"
    install = TorchInstall(
        root,
        version,
        revision=_search(r"git_version\b[^=\n]*= *['\"](.*?)['\"]", version_file) or "",
        cxx11_abi=_search(r"_GLIBCXX_USE_CXX11_ABI=([01])", cmake_config) or "1",
        preloads_rocm=_file_of("_rocm_init", spec) is not None,
    )
    if install.release < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"torch {version} is too old: run `pip install 'torch>={oldest}'`.")
    return install
