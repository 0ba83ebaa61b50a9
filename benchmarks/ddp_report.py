"""`torchshim ddp` on 256 ranks of 10,000 steps, against `json.loads` of each line of the files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

import torchshim
from benchmarks.ddp import single_rank_model, sleep, train
from benchmarks.timing import duration, print_table

RANKS = 256
STEPS = 10_000
# The child reads its own peak memory, because `getrusage` would include this process's peak.
REPORT = """
import re, sys, torchshim.cli
torchshim.cli.main(["ddp", sys.argv[1]])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(text, folder):
    """Every rank gets a copy of one real recording."""
    folder.mkdir()
    text = text.replace('"world_size":1', f'"world_size":{RANKS}')
    for rank in range(RANKS):
        (folder / f"rank{rank}.jsonl").write_text(text.replace('rank":0,', f'rank":{rank},'))
    os.sync()
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", REPORT, folder], check=True, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    assert f"{RANKS} of {RANKS} ranks" in result.stdout
    started = time.perf_counter()
    for line in text.splitlines():
        json.loads(line)
    parsing = RANKS * (time.perf_counter() - started)
    peak = f"{int(result.stdout.split()[-1]) * 1024 / 1e6:.0f} MB"
    size = f"{len(text) * RANKS / 1e6:,.0f} MB"
    return [size, duration(seconds), peak, duration(parsing), f"{seconds / parsing:.2f}"]


def main():
    model = single_rank_model()
    with tempfile.TemporaryDirectory() as scratch:
        train(model, STEPS, sleep, torchshim.ddp.Recorder(model, scratch))
        row = measure(Path(scratch, "rank0.jsonl").read_text(), Path(scratch, "all"))
    print_table(["Files", "Report", "Peak memory", "`json.loads`", "Ratio"], [row])
    dist.destroy_process_group()
