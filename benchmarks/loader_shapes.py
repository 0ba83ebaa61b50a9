"""The loader with other row widths and batch sizes, and with up to 100 times as many rows."""

import subprocess
import sys

import torch

from benchmarks import loader_peers as peers
from benchmarks.loader import measure
from benchmarks.timing import print_table

CONTENDERS = {
    "ours": peers.ours,
    "index_select": peers.index_select,
    "take": peers.numpy_take,
    "copy": peers.unshuffled_copy,
}
SHAPES = [  # rows, bytes in a row, batch size
    (1_000_000, 4, 4096),
    (500_000, 28, 32),
    (300_000, 200, 1024),
    (100_000, 1000, 16),
    (100_000, 1000, 8192),
    (20_000, 12_288, 256),
    (300, 1_000_000, 4),
]
MEMORY = """
import sys, numpy, torchshim
resident = lambda: int(open("/proc/self/statm").read().split()[1]) / 256
dataset = torchshim.TensorDataset(numpy.ones((int(sys.argv[1]), 32), "f"))
before = resident()
print(max(resident() for _ in torchshim.make_data_loader(dataset, 256)) - before)
"""


def ours_on_huge_pages(x, y, batch_size):
    """NumPy asks the kernel for huge pages, which torch by default does not."""
    return peers.ours(*(torch.from_numpy(column.numpy().copy()) for column in (x, y)), batch_size)


def main():
    table = []
    for rows, width, batch_size in SHAPES:
        times = measure(CONTENDERS, rows, (width,), torch.uint8, batch_size)
        best = min(times["index_select"], times["take"])
        figures = [
            f"{value:.1f}" for value in (times["ours"], best, times["copy"], best / times["ours"])
        ]
        table.append([f"{rows:,} x {width:,} B, batch {batch_size}", *figures])
    print_table(
        ["Workload", "torchshim, ms", "Faster loop, ms", "Copy, ms", "Loop / torchshim"], table
    )

    table = []
    for rows in (200_000, 2_000_000, 20_000_000):
        contenders = {"ours": peers.ours, "huge": ours_on_huge_pages, "loop": peers.numpy_take}
        times = measure(contenders, rows, (32,), torch.float32, 256, rounds=5)
        per_row = (f"{ms * 1e6 / rows:.0f}" for ms in times.values())
        extra = float(subprocess.check_output([sys.executable, "-c", MEMORY, str(rows)]))
        table.append([f"{rows:,}", *per_row, f"{extra:.1f}"])
    header = ["torchshim, ns a row", "On huge pages", "NumPy take loop", "Extra memory, MiB"]
    print_table(["Tabular rows", *header], table)
