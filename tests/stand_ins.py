"""A compiler, and other builds of torch, that cost nothing to make or run."""

from pathlib import Path

import torch

from torchshim._native.library import ensure_built
from torchshim._native.torch_install import find_torch

TORCH = Path(torch.__file__).parent
USE = "import torchshim; assert torchshim.TracingState().strict"


def copying_compiler(folder):
    """The environment for an empty cache, and a compiler that copies the real shim into it."""
    compiler = folder / "c++"
    compiler.write_text(f"""#!/bin/sh
echo "$@" >> {folder}/calls
sleep "${{DELAY:-0}}"
while [ "$1" != -o ]; do shift; done
cp "{ensure_built()}" "$2"
""")
    compiler.chmod(0o755)
    return {"CXX": str(compiler), "TORCHSHIM_CACHE_DIR": str(folder / "cache")}


def compiler_words(folder):
    calls = folder / "calls"
    return calls.read_text().split() if calls.exists() else []


def links(folder):
    return compiler_words(folder).count("-shared")


def other_torch(site, version=None):
    """The installed libtorch in a package that only loads it. Returns the package's folder."""
    package = site / "torch"
    (package / "lib").mkdir(parents=True)
    for library in (TORCH / "lib").iterdir():
        (package / "lib" / library.name).symlink_to(library)
    (package / "include").symlink_to(find_torch().include_folders()[0])
    (package / "__init__.py").write_text(f"""
import ctypes
ctypes.CDLL("{TORCH}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL("{TORCH}/lib/libtorch.so")
""")
    text = (TORCH / "version.py").read_text()
    (package / "version.py").write_text(
        text.replace(torch.__version__, version or torch.__version__)
    )
    return package


def rebuild(package):
    """Gives the package another build of libc10, under the same version and revision."""
    library = package / "lib" / "libc10.so"
    content = library.read_bytes()
    library.unlink()
    library.write_bytes(content + bytes(8))
