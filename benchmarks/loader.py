"""One shuffled epoch with an int64 label column, in ms. The chart goes to build/loader.png."""

import functools
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import loader_peers as peers
from benchmarks.timing import interleaved, print_table

WORKLOADS = {
    "tabular: 200,000 x 32 float32, batch 256": (200_000, (32,), torch.float32, 256),
    "digits: 60,000 x 784 float32, batch 128": (60_000, (784,), torch.float32, 128),
    "images: 4,000 x 3x224x224 uint8, batch 64": (4000, (3, 224, 224), torch.uint8, 64),
}
PEERS = {
    "DataLoader": peers.data_loader,
    "SPDL": peers.spdl,
    "tensordict": peers.tensordict,
    "index_select loop": peers.index_select,
    "NumPy take loop": peers.numpy_take,
}
OURS = {"torchshim": peers.ours, "torchshim, 2 workers": functools.partial(peers.ours, workers=2)}
CONTENDERS = {**PEERS, **OURS, "Unshuffled copy": peers.unshuffled_copy}


def measure(contenders, rows, shape, dtype, batch_size, rounds=9):
    x, y = peers.workload(rows, shape, dtype)
    runs = {name: make(x, y, batch_size) for name, make in contenders.items()}
    return {name: seconds * 1000 for name, seconds in interleaved(runs, rounds).items()}


def draw(results, path):
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, (title, times) in zip(
        figure.subplots(1, 3, sharey=True), results.items(), strict=True
    ):
        colours = [
            "#d55e00" if n in OURS else "#0072b2" if n in PEERS else "#999999" for n in times
        ]
        axes.bar_label(
            axes.barh(list(times), list(times.values()), color=colours), fmt="%.3g", padding=3
        )
        axes.set(
            xscale="log", xlim=(1, 8 * max(times.values())), xlabel="ms for one epoch (log scale)"
        )
        axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    results = {name: measure(CONTENDERS, *workload) for name, workload in WORKLOADS.items()}
    rows = [[name, *(f"{times[name]:.1f}" for times in results.values())] for name in CONTENDERS]
    for name in OURS:
        ratios = (min(times[peer] for peer in PEERS) / times[name] for times in results.values())
        rows.append([f"Fastest other loader / {name}", *(f"**{ratio:.2f}**" for ratio in ratios)])
    print_table(["", *results], rows)
    draw(results, Path("build/loader.png"))
