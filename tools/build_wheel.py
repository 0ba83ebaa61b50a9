"""Builds one wheel that carries a prebuilt shim for the torch of each Python given."""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torchshim._native import cache

ROOT = Path(__file__).parent.parent
ASK_FOR_SHIM = """
from torchshim._native import cache, shim_search, library, torch_install
torch = torch_install.find_torch()
shim = shim_search.find_or_build(torch)
library.lib.ts_attach  # loads it
print(cache.shim_key(torch), shim, torch.library("torch_cpu"), sep="\\n")
"""


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
    if result.returncode:
        sys.exit(f"{result.stdout}{command[0]} failed, so no wheel was made")
    return result.stdout


def needs(*libraries):
    """The newest symbol version that `libraries` need in each family, such as GLIBC: (2, 34)."""
    versions = re.findall(
        r"Name: (GLIBC|GLIBCXX|CXXABI)_([\d.]+) ", run("readelf", "-V", *libraries)
    )
    return dict(sorted((family, tuple(map(int, number.split(".")))) for family, number in versions))


def spelled(versions):
    return " ".join(f"{family}_{'.'.join(map(str, n))}" for family, n in versions.items())


def unpacked_plain_wheel(work):
    # The wheel is built from the sdist, so stale files in the checkout's build folder stay out.
    run(sys.executable, "-m", "build", "--outdir", work / "plain", ROOT, stderr=subprocess.STDOUT)
    run(
        sys.executable, "-m", "wheel", "unpack", "--dest", work / "files", *work.glob("plain/*.whl")
    )
    (files,) = work.glob("files/*")
    return files


def compile_shim(python, files, work):
    """Compiles the wheel's own sources, and reuses nothing that another compiler has made."""
    env = {
        **os.environ,
        "PYTHONPATH": str(files),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCHSHIM_CACHE_DIR": str(work / "cache"),
        "TORCHSHIM_CXXFLAGS": "",
    }
    return run(python, "-c", ASK_FOR_SHIM, env=env).splitlines()[-3:]


def add_shim(files, key, built, libtorch):
    shim = files / cache.prebuilt_path(key).relative_to(cache.PREBUILT.parents[2])
    shim.parent.mkdir(exist_ok=True)
    run("strip", "-o", shim, built)
    cache.seal(shim, key)
    print(f"torch {cache.version_in(key)}: a shim of {shim.stat().st_size:,} bytes")
    print(f"  the shim needs {spelled(needs(shim))}\n  its torch needs {spelled(needs(libtorch))}")


def pack(files, work, folder):
    """The tag makes pip refuse the wheel where the C library is too old for it."""
    major, minor = max(needs(*files.rglob("*.so"))["GLIBC"][:2], (2, 17))
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", work, files)
    tag = f"manylinux_{major}_{minor}_{platform.machine()}"
    name = run(sys.executable, "-m", "wheel", "tags", "--platform-tag", tag, *work.glob("*.whl"))
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / name.strip()
    wheel.write_bytes((work / wheel.name).read_bytes())
    return wheel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="each has torch and torchshim's dependencies")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the wheel's folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        files = unpacked_plain_wheel(work)
        for shim in [compile_shim(python, files, work) for python in options.pythons]:
            add_shim(files, *shim)
        print(pack(files, work, options.out))


if __name__ == "__main__":
    main()
