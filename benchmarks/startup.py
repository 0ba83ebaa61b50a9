"""A whole process that loads the silero archive and lists its submodules and parameters."""

import functools
import subprocess
import sys

from benchmarks.stock import SILERO
from benchmarks.timing import interleaved, print_ratios

WALK = "m = load(sys.argv[1]); list(m.named_modules()), [p.shape for _, p in m.named_parameters()]"


def process(package):
    code = f"import sys; from {package} import load; {WALK}"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code, SILERO], check=True)


def main():
    seconds = interleaved(
        {name: functools.partial(process, name) for name in ("torchshim", "torch.jit")}
    )
    print_ratios(
        [("Load and list", seconds["torchshim"], "`torch.jit.load`", seconds["torch.jit"])]
    )
