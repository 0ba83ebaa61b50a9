"""A training script that knows nothing of torchshim: torchrun ... faulty_job.py FAULT"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.layers = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4) if fault == "input" else nn.ReLU()
        )
        self.spare = nn.Linear(1, 1) if fault == "unused" else None

    def forward(self, x):
        pause(self.fault == "forward")
        y = self.layers(x)
        y.register_hook(lambda _: pause(self.fault == "backward"))
        return y


def pause(wanted):
    time.sleep(0.08 if wanted and dist.get_rank() == dist.get_world_size() - 1 else 0)


def train(fault):
    model = nn.parallel.DistributedDataParallel(Net(fault))
    for step in range(12):
        pause(fault == "input")
        if step == 6 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(8, 4)).sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for fault in sys.argv[1:]:
        train(fault)
    dist.destroy_process_group()
    time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits
