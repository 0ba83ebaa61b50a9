"""A cold build of the shim, beside compiling a file that only includes <torch/script.h>."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import interleaved, print_ratios
from torchshim._native.torch_install import find_torch


def build_shim():
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "TORCHSHIM_CACHE_DIR": cache, "CXX": "c++"}
        subprocess.run(
            [sys.executable, "-m", "torchshim", "build"], env=env, check=True, capture_output=True
        )


def compile_header():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cpp").write_text("#include <torch/script.h>\n")
        command = ["c++", "-std=c++20", "-O2", *find_torch().include_flags, "-c", "empty.cpp"]
        subprocess.run(command, cwd=folder, check=True)


def main():
    seconds = interleaved({"shim": build_shim, "header": compile_header}, rounds=1)
    print_ratios(
        [("Cold build", seconds["shim"], "Compiling `<torch/script.h>` alone", seconds["header"])]
    )
