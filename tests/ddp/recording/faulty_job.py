"""A training script that knows nothing of torchshim: torchrun ... faulty_job.py FAULT...

Each fault gets a model of its own, named after it. The last rank is the faulty one. A step takes
about 15 ms. The faults after the word `--fake-clock` run on a `FakeClock`.
"""

import contextlib
import copy
import ctypes
import datetime
import os
import signal
import sys
import time
from time import sleep as real_sleep

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = int(os.environ.get("STEPS", 40))
FATAL_STEP = 7
LATE = float(os.environ.get("LATE", 0.04))


def pause(wanted, seconds=LATE):
    time.sleep(seconds if wanted else 0)  # where it hangs


def is_faulty():
    return dist.get_rank() == dist.get_world_size() - 1


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.layers = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4) if "norm" in fault else nn.ReLU()
        )
        self.spare = nn.Linear(1, 1) if fault == "unused" else None

    def forward(self, x):
        pause(True, 0.01)
        pause("forward" in self.fault and is_faulty())
        if "reentrant" in self.fault:
            return checkpoint(self.layers, x.requires_grad_(), use_reentrant=True) * 2
        y = self.layers(x)
        if y.requires_grad:
            y.register_hook(lambda _: pause(self.fault.endswith("backward") and is_faulty()))
        return y * 2


class Rows(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.seconds = LATE * ("starved" in fault or ("data" in fault and is_faulty()))
        self.seconds *= 4 if fault.endswith(("workers", "badly")) else 1
        self.in_turn = fault == "rotating_rows"

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        pause(True, self.seconds)
        pause(self.in_turn and index % dist.get_world_size() == dist.get_rank())
        return torch.randn(8, 4)


def slow_network(_, bucket):
    reduced = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return reduced.then(lambda done: (pause(True), done.value()[0])[1])


def between_steps(fault, step, model):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pause(fault == "rotating" and step % ranks == rank)
    # It sets in after the warm-up, or the job would be input-bound from its first counted step.
    pause(fault == "drift" and step > 10, (step - 10) / 500)
    pause(fault.startswith("save") and rank == 0 and step % 8 == 0, 0.15)
    pause(fault == "gc" and rank < 2 and step % 10 == 5 * rank, 0.15)
    if fault == "save_barrier":
        dist.barrier()
    if step % 8 == 0 and fault == "eval_of_a_copy":
        with torch.no_grad():
            for _ in range(12):
                copy.deepcopy(model.module)(torch.randn(8, 4))
    if fault == "skip_barrier" and not (step == FATAL_STEP and is_faulty()):
        dist.barrier()
    if step % 8 == 0 and (fault == "eval" or (fault == "eval0" and rank == 0)):
        with torch.no_grad():
            for _ in range(12):
                (model if fault == "eval" else model.module)(torch.randn(8, 4))


def go_wrong(fault):
    pause(fault.startswith("hang"), 1000)
    if fault == "freeze":
        ctypes.PyDLL(None).sleep(1000)  # with the GIL held
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ConnectionResetError("Connection reset by the storage")


def wrapped(name, fault):
    return nn.parallel.DistributedDataParallel(type(name, (Net,), {})(fault))


def train(fault):
    has_two = fault.startswith(("gan", "chained"))
    model = wrapped(fault, "" if has_two and "first" not in fault else fault)
    critic = wrapped(f"{fault}.critic", "" if "first" in fault else fault) if has_two else None
    if fault == "comm":
        model.register_comm_hook(None, slow_network)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    optimizer.register_step_pre_hook(lambda *_: pause("optimizer" in fault and is_faulty()))
    loader = torch.utils.data.DataLoader(Rows(fault), None, num_workers=2 * ("workers" in fault))
    is_brief = fault.endswith(("forward", "backward", "data", "optimizer", "comm"))
    steps = min(14, STEPS) if is_brief else STEPS
    if fault in ("skip_backward_once", "last_save"):
        steps = FATAL_STEP - (fault == "last_save")
    for step, x in zip(range(1, steps + 1), loader, strict=False):
        if step == FATAL_STEP and is_faulty():
            go_wrong(fault)
            if fault.startswith("uneven"):
                break
        if step == FATAL_STEP and fault == "hang_until_timeout":
            # Set only now, because on a loaded machine a sound step could outlast it.
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        between_steps(fault, step, model)
        for _ in range(2 * ("accum" in fault)):
            with contextlib.nullcontext() if "synced" in fault else model.no_sync():
                model(x).sum().backward()
        loss = (critic(model(x)) if fault.startswith("chained") else model(x)).sum()
        if fault == "skip_backward_once" and step == 3 and is_faulty():
            continue
        loss.backward()
        if fault.startswith("gan"):
            critic(x).sum().backward()
        optimizer.step()
        if "logged" in fault:
            dist.all_reduce(loss.detach())
    if fault not in ("uneven_exit", "last_save"):
        dist.barrier()
    pause(fault == "last_save" and is_faulty(), 1000)


def train_unevenly_under_join():
    model = wrapped("joined", "")
    for _ in range(4):
        with model.join():
            for _ in range(3 if is_faulty() else 12):
                model(torch.randn(8, 4)).sum().backward()


def main(*faults):
    dist.init_process_group("gloo")
    for fault in faults:
        if fault == "--fake-clock":
            from fake_clock import FakeClock

            FakeClock()
        elif fault == "joined":
            train_unevenly_under_join()
        else:
            train(fault)
    dist.destroy_process_group()
    real_sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits


if __name__ == "__main__":
    main(*sys.argv[1:])
