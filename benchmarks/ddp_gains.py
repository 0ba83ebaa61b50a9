"""Each finding's predicted gain, against the gain from following its advice, on real gloo ranks."""

import contextlib
import gc
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import print_table
from torchshim import ddp

RANKS = 2, 3
STEPS = 70
FAULTS = {
    "logging": "Logging on one rank; removed",
    "slow_layer": "A slow layer on one rank; mended",
    "long_batches": "Longer batches on one rank; evened out",
    "random_lengths": "Batches of random lengths; evened out",
    "taking_turns": "Ranks log in turn; removed",
    "slow_loader": "A slow dataset; read in workers",
    "slow_batch": "A slow `get_batch`; made fast",
    "logging_on_all": "Logging on every rank; removed",
    "checkpoint": "A checkpoint on one rank; removed",
    "evaluation": "Evaluation on one rank; shared out",
    "collector": "Garbage collection; `gc.freeze()`",
    "epoch_start": "Workers that start slowly; kept alive",
    "drift": "A log that grows; removed",
    "network": "A slow communication hook; removed",
    "accumulation": "Accumulation; under `no_sync`",
}


def launch(ranks, folder, *arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = (
        [sys.executable, *launcher, f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
    )
    record = [sys.executable, "-m", "torchshim", "record", "--out", folder, "--"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*record, *command, *arguments], env=environment, check=True)


class Net(nn.Linear):
    delay = 0

    def forward(self, x):
        time.sleep(len(x) / 1000)
        time.sleep(self.delay)
        return super().forward(x[:1])


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(20, 8)


def slow_network(_, bucket):
    reduced = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return reduced.then(lambda done: time.sleep(0.04) or done.value()[0])


def spend(seconds):
    time.sleep(seconds)
    return seconds


def batches(fault, is_fixed):
    rank, ranks, dice = dist.get_rank(), dist.get_world_size(), random.Random(0)
    if fault == "slow_loader":
        yield from torch.utils.data.DataLoader(Rows(STEPS, 0.04), None, num_workers=2 * is_fixed)
    elif fault == "epoch_start":
        options = {"persistent_workers": is_fixed, "worker_init_fn": lambda _: time.sleep(0.4)}
        loader = torch.utils.data.DataLoader(Rows(STEPS // 5, 0), None, num_workers=1, **options)
        for _ in range(5):
            yield from loader
    else:
        for _ in range(STEPS):
            lengths = [20] * ranks
            if fault == "long_batches":
                lengths[-1] = 62
            if fault == "random_lengths":
                lengths = [dice.randrange(10, 100) for _ in lengths]
            spend(0.04 * (fault == "slow_batch" and not is_fixed))
            length = round(sum(lengths) / ranks) if is_fixed else lengths[rank]
            yield torch.ones(length, 1600 if fault == "accumulation" else 8)


def train(fault, is_fixed):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    active = None if is_fixed else fault
    size = 1600 if fault == "accumulation" else 8
    net = type(fault + "_fixed" * is_fixed, (Net,), {})(size, size)
    net.delay = 0.03 * (active == "slow_layer" and rank == 0)
    model = nn.parallel.DistributedDataParallel(net)
    if active == "network":
        model.register_comm_hook(None, slow_network)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    if fault == "collector" and is_fixed:
        gc.freeze()
    for step, x in enumerate(batches(fault, is_fixed), 1):
        for _ in range(3 * (fault == "accumulation")):
            with model.no_sync() if is_fixed else contextlib.nullcontext():
                model(x).sum().backward()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        logs = {"logging": rank == 0, "logging_on_all": True, "taking_turns": step % ranks == rank}
        if logs.get(active):
            spend(0.03)
        if active == "drift":
            spend(max(0, step - 10) / 1500)
        if active == "checkpoint" and rank == 0 and step % 10 == 5:
            spend(0.3)
        if fault == "collector" and step % 10 == 3 * rank:
            gc.collect()  # in place of an automatic full collection, to be repeatable
        if fault == "evaluation" and step % 10 == 5:
            with torch.no_grad():
                for _ in range(18 // ranks if is_fixed else 18 * (rank == 0)):
                    net(x)
    gc.unfreeze()


def main():
    rows = []
    for ranks in RANKS:
        with tempfile.TemporaryDirectory() as folder:
            launch(ranks, folder, "-m", "benchmarks.ddp_gains", *FAULTS)
            records = ddp.read(folder)
        step_ms = {summary.model: summary.step_ms["mean"] for summary in ddp.summarize(records)}
        findings = ddp.diagnose(records)
        for fault, description in FAULTS.items():
            own = [finding for finding in findings if finding.model == fault]
            predicted = sum(finding.evidence.get("gain_ms", 0) for finding in own)
            gained = step_ms[fault] - step_ms[f"{fault}_fixed"]
            kinds = ", ".join(f"`{finding.kind}`" for finding in own)
            figures = f"{predicted:.1f} ms", f"{gained:.1f} ms", f"{predicted / gained - 1:+.0%}"
            rows.append([description, str(ranks), kinds, *figures])
    print_table(["Fault; fix", "Ranks", "Finding", "Predicted", "Gained", "Error"], rows)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        train(name, False)
        train(name, True)
    dist.barrier()
    time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors at the exit
