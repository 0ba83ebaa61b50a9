"""What recording adds to a 20 ms step on one gloo rank, and the report's time for 64 ranks."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torchshim
from benchmarks.timing import duration, interleaved, print_table

STEP_SECONDS = 0.020
TIMESTAMPS = ("_start", "_end")


def train(model, steps, folder=None, pause=0.0):
    with torchshim.ddp.Recorder(model, folder) if folder else contextlib.nullcontext():
        for _ in range(steps):
            deadline = time.perf_counter() + pause
            while time.perf_counter() < deadline:
                pass
            model(torch.ones(8)).sum().backward()


def write_run(folder, template, steps):
    """A real record, repeated for each rank with the clock moved on."""
    folder.mkdir()
    clocks = {key: value for key, value in template["ints_map"].items() if key.endswith(TIMESTAMPS)}
    for rank in range(64):
        with (folder / f"rank{rank}.jsonl").open("w") as file:
            for step in range(1, steps + 1):
                moved = {key: value + step * 20_000_000 for key, value in clocks.items()}
                template["ints_map"].update(moved, rank=rank, world_size=64, iteration=step)
                print(json.dumps(template), file=file)


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = functools.partial(train, model, 25, pause=STEP_SECONDS)
        plain, recorded = interleaved(
            {"plain": run, "recorded": functools.partial(run, scratch)}, 15
        ).values()
        row = [duration(plain / 25), duration(recorded / 25), f"{recorded / plain - 1:.1%}"]
        print_table(["Step without a recorder", "With a recorder", "Added"], [row])

        template = json.loads(Path(scratch, "rank0.jsonl").read_text().splitlines()[-1])
        rows = []
        for steps in (1000, 10_000):
            write_run(folder := Path(scratch, str(steps)), template, steps)
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "torchshim", "ddp", folder],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            seconds = time.perf_counter() - started
            rows.append([f"64 x {steps:,}", duration(seconds), duration(seconds / 64 / steps)])
        print_table(["Ranks x steps", "`torchshim ddp`", "Per record"], rows)
    dist.destroy_process_group()
