"""One shuffled epoch in ms, with the shim compiled by g++ and by clang (CLANG, or clang++)."""

import functools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import loader_peers as peers
from benchmarks.loader import WORKLOADS
from benchmarks.timing import interleaved, print_table

TURNS = 9


def use_compiler(compiler, cache):
    os.environ.update(CXX=compiler, TORCHSHIM_CACHE_DIR=cache)


@functools.lru_cache(maxsize=1)
def epoch_of(name):
    *data, batch_size = WORKLOADS[name]
    x, y = peers.workload(*data)
    run = peers.ours(x, y, batch_size)
    # An operator runs first, as in training. Torch's threads then spin and compete for the cores.
    return lambda: (torch.ones(1 << 16).sum(), run())


def time_epoch(name):
    seconds = interleaved({name: epoch_of(name)}, rounds=5)[name]
    time.sleep(0.3)  # until its threads stop spinning
    return seconds * 1000


def main():
    compilers = ["g++", os.environ.get("CLANG", "clang++")]
    if missing := [name for name in compilers if not shutil.which(name)]:
        return print(f"Not measured: {missing[0]} is not installed.\n")
    spawn, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as caches:
        processes = [
            ProcessPoolExecutor(1, spawn, use_compiler, (compiler, f"{caches}/{number}"))
            for number, compiler in enumerate(compilers)
        ]
        for name in WORKLOADS:
            turns = [
                [one.submit(time_epoch, name).result() for one in processes] for _ in range(TURNS)
            ]
            gcc, clang = map(statistics.median, zip(*turns, strict=True))
            rows.append([name, f"{gcc:.1f}", f"{clang:.1f}", f"{clang / gcc:.2f}"])
        for one in processes:
            one.shutdown()
    print_table(["Workload", "g++", "clang", "clang / g++"], rows)
