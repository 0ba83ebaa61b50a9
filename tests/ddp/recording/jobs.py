"""Starting real gloo jobs on loopback."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from support import torchrun

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
JOB = Path(__file__).with_name("faulty_job.py")


def record(ranks, folder, *faults, flags=(), **options):
    return torchrun(
        ranks, "-m", "torchshim", "record", "--out", folder, *flags, JOB, *faults, **options
    )


def single_rank_model(module=None, **options):
    os.environ.update(LOOPBACK)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return torch.nn.parallel.DistributedDataParallel(module or torch.nn.Linear(2, 2), **options)


def train(model, steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
