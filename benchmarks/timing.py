"""Times contenders in turn, so that other load on the machine affects them equally."""

import gc
import statistics
import time


def interleaved(contenders, rounds=7):
    """Median seconds for each contender, after one round of warm-up."""
    gc.freeze()  # or each collection would walk all of torch
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            gc.collect()
            started = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def duration(seconds):
    for unit, scale in [("ns", 1e9), ("µs", 1e6), ("ms", 1e3)]:
        if seconds * scale < 1000:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def print_ratios(rows):
    """Each row is (what, our seconds, the peer's name, its seconds)."""
    header = ["Measured", "torchshim", "Baseline", "Baseline's time", "Ratio"]
    print_table(
        header,
        [
            [what, duration(ours), peer, duration(theirs), f"{ours / theirs:.2f}"]
            for what, ours, peer, theirs in rows
        ],
    )
