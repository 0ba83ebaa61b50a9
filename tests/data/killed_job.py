"""Trains on two ranks with augmentations and dropout, and writes each rank's batches and weights.

Arguments: a folder, and the steps after which each kind of job saves and the process is killed, or
0. A run that finds checkpoints resumes from them.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils import data

sys.path.append(str(Path(__file__).parents[1]))
from loading import seed_all
from random_runs import Augmented

import torchshim as ts

FOLDER, LAST_STEP, STEPS = Path(sys.argv[1]), int(sys.argv[2]), 16
dist.init_process_group("gloo")
RANK = dist.get_rank()
WORKERS = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")


def sharded(**options):
    return ts.DataLoader(Augmented(), 3, sampler=data.DistributedSampler(Augmented()), **options)


# A loader, whether each rank has a seed of its own, and whether only rank 0's state is kept.
JOBS = {
    "workers": (lambda: sharded(**WORKERS), True, False),
    "no workers": (sharded, True, False),
    "one seed": (sharded, False, True),
    "one seed, workers": (lambda: sharded(**WORKERS), False, True),
    "one seed, bound": (lambda: ts.make_data_loader(Augmented(), 3), False, True),
    "one state": (sharded, True, True),
}


def endless(loader):
    for epoch in itertools.count():
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


def train(path, make_loader, has_own_seed, keeps_one_state):
    seed_all(RANK * has_own_seed)
    layers = torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, loader, first = torch.optim.SGD(model.parameters(), 0.001), make_loader(), 0
    if path.with_suffix(".pt").exists():
        saved = torch.load(path.with_suffix(".pt"))
        model.load_state_dict(saved["model"])
        first = saved["step"]
        if keeps_one_state:
            loader.load_state_dict(saved["loader"])
        else:
            dcp.load({"loader": loader}, checkpoint_id=path)
    batches = []
    for batch in itertools.islice(running := endless(loader), (LAST_STEP or STEPS) - first):
        batches.append([column.tolist() for column in batch])
        optimizer.zero_grad()
        model(torch.stack(batch, 1).float()).square().mean().backward()
        optimizer.step()
    if LAST_STEP:
        dcp.save({"loader": loader}, checkpoint_id=path)
        if RANK == 0:
            saved = {"model": model.state_dict(), "step": LAST_STEP, "loader": loader.state_dict()}
            torch.save(saved, path.with_suffix(".pt"))
    running.close()
    return {"batches": batches, "weights": [each.tolist() for each in model.parameters()]}


def with_another_ranks_shuffle():
    seed_all(RANK)
    next(iter(loader := ts.DataLoader(torch.arange(9), 3, True)))
    dist.broadcast_object_list(states := [loader.state_dict()])
    loader.load_state_dict(states[0])
    try:
        return len(list(loader))
    except ValueError as error:
        return str(error)


results = {name: train(FOLDER / name, *job) for name, job in JOBS.items()}
results["shuffled"] = with_another_ranks_shuffle()
torch.save(results, FOLDER / f"results-{RANK}.pt")
dist.barrier()
if LAST_STEP:
    os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
