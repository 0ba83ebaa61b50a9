"""How the time of an export grows with early returns, and the memory that the command takes."""

import gc
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import benchmarks.stock  # noqa: F401
import torchshim
from benchmarks.timing import duration, print_table

ONE_RUN = """
import re, sys
from torchshim.cli import main
assert main(["export", *sys.argv[1:], "--dynamic-batch"]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def seconds_for(returns):
    step = "  x = x * 0.5\n  if x.sum() < {0}.5:\n    return x + {0}\n"
    source = f"def f(x):\n{''.join(map(step.format, range(returns)))}  return x\n"
    module = torchshim.load(io.BytesIO(torch.jit.CompilationUnit(source).f.save_to_buffer()))
    started = time.process_time()
    module.export(torch.ones(3))
    return time.process_time() - started


def time_growth():
    seconds_for(1)  # The first export imports much of torch.
    gc.freeze()  # or each collection would walk all of torch
    times = {returns: seconds_for(returns) for returns in (4, 16, 64, 144)}
    rows = [[str(n), duration(seconds), duration(seconds / n)] for n, seconds in times.items()]
    print_table(["Early returns", "Exporting", "For each return"], rows)


def measured(folder, layers, width, is_frozen=False):
    """The archive's size and the command's peak resident memory, in MB."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).eval()
    traced = torch.jit.trace(model, torch.ones(2, width), check_trace=False)
    torch.jit.save(torch.jit.freeze(traced) if is_frozen else traced, path := Path(folder, "m.pt"))
    options = [path, Path(folder, "m.pt2"), "--input", f"2x{width}"]
    said = subprocess.check_output([sys.executable, "-c", ONE_RUN, *options])
    return path.stat().st_size / 1e6, int(said.split()[-1]) * 1024 / 1e6


def measure_memory(folder):
    _, base = measured(folder, 1, 8)
    cases = {
        "100 linear layers": (100, 1024),
        "1 linear layer": (1, 10240),
        "2 linear layers, frozen": (2, 7168, True),
    }
    rows = [["1 tiny layer", "0", f"{base:.0f}", ""]]
    for name, case in cases.items():
        size, peak = measured(folder, *case)
        rows.append([name, f"{size:.0f}", f"{peak:.0f}", f"{(peak - base) / size:.2f}"])
    print_table(["Archive", "Its size", "Peak", "Rise / size"], rows)


def main():
    time_growth()
    with tempfile.TemporaryDirectory() as folder:
        measure_memory(folder)
