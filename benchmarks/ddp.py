"""The time and bytes that recording adds to a 20 ms step, on one gloo rank and without DDP."""

import contextlib
import operator
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torchshim
from benchmarks.timing import duration, print_table
from torchshim.ddp.recording import stack_sampler
from torchshim.ddp.recording.process_recorder import ProcessRecorder
from torchshim.ddp.recording.startup._torchshim_startup import Settings

STEP_SECONDS = 0.020
STEPS = 24
WARM_UP_STEPS = 9
ROUNDS = 40
MATRIX = torch.ones(64, 64)


def keep_busy(work, usual_seconds):
    """Runs `work` for 20 ms. Returns the time spent stalled, as when the sampler takes the GIL."""
    held, now = 0.0, time.perf_counter()
    deadline = now + STEP_SECONDS
    while now < deadline:
        work()
        before, now = now, time.perf_counter()
        held += (now - before) * (now - before > usual_seconds)
    return held


def python():
    return keep_busy(lambda: None, 3e-6)


def operators():
    """Runs torch operators, each of which releases the GIL."""
    return keep_busy(lambda: MATRIX.mm(MATRIX), 25e-6)


def sleep():
    """Leaves the caches cold, as a real model's step does."""
    time.sleep(STEP_SECONDS)
    return 0


def single_rank_model():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    return torch.nn.parallel.DistributedDataParallel(layers)


@contextlib.contextmanager
def recorded_process(model, folder):
    """What `torchshim record` sets up in a process."""
    recorder = ProcessRecorder(Settings(f"0:benchmark::60:{folder}"))
    recorder.expect_optimizer()
    yield
    recorder.finish(None)


def train(model, steps, pause, recorder=None):
    """The time of each step. Its pause counts as 20 ms, plus any time that it was stalled."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loader = torch.utils.data.DataLoader(torch.ones(steps, 8))
    times = []
    with recorder or contextlib.nullcontext():
        resumed = time.perf_counter()
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - resumed + STEP_SECONDS + pause())
            resumed = time.perf_counter()
    return times[WARM_UP_STEPS:]


def main():
    torch.set_num_threads(1)
    # The recordings here are short, so they begin at the rate that a job reaches after 6 seconds.
    stack_sampler._FIRST_INTERVAL_MS = stack_sampler._LAST_INTERVAL_MS
    wrapped, rows = single_rank_model(), []
    plain = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    jobs = {"DDP": (wrapped, torchshim.ddp.Recorder), "No DDP": (plain, recorded_process)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, recorder) in jobs.items():
            folder = Path(scratch, name)
            train(model, 300, sleep, recorder(model, folder))
            size = f"{(folder / 'rank0.jsonl').stat().st_size / 300:.0f}"
            for pause in (python, operators, sleep):
                without, added = [], []
                for _ in range(ROUNDS):
                    without.append(statistics.median(train(model, STEPS, pause)))
                    recorded = train(model, STEPS, pause, recorder(model, scratch))
                    added.append(statistics.median(recorded))
                step = statistics.median(without)
                extra = statistics.median(map(operator.sub, added, without))
                figures = duration(step), duration(extra), f"{extra / step:.2%}", size
                rows.append([name, pause.__name__, *figures])
    headings = "Job", "The 20 ms", "Step without a recorder", "Added", "Share", "Bytes a step"
    print_table(list(headings), rows)
    dist.destroy_process_group()
