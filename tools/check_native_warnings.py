"""Compiles each C and C++ file alone, with warnings as errors. Users' builds allow warnings."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from torchshim._native.cache import SOURCE_ROOT, UNITS, common_flags, include_flags
from torchshim._native.torch_install import find_torch

STRICT = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only"]

torch = find_torch()
python = ["-isystem", sysconfig.get_path("include"), "-DPy_LIMITED_API=0x030A0000"]
commands = [["cc", *STRICT, *python, source] for source in SOURCE_ROOT.glob("bridge/*.c")]
commands += [
    ["c++", *STRICT, *common_flags(torch), *unit.flags, *include_flags(torch), source]
    for unit in UNITS
    for source in unit.sources
]
with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:  # each takes over 1 GB
    failed = list(filter(None, pool.map(subprocess.call, commands)))
print(f"{len(commands) - len(failed)} of {len(commands)} native files compile without warnings")
sys.exit(bool(failed))
