"""An ordinary DDP script, but for one import: torchrun --nproc-per-node 2 train.py WEIGHTS"""

import sys
import time

import torch
import torch.distributed as dist
from model import Classifier, digits
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from torchshim import DataLoader  # in place of torch.utils.data's

EPOCHS = 5
SLOW_RANK, SLOW_FROM_EPOCH = 1, 2


def main(weights):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    dataset, _ = digits()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    if rank == 0:
        print(loader.explain())
    model = DistributedDataParallel(Classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            if rank == SLOW_RANK and epoch >= SLOW_FROM_EPOCH:
                time.sleep(0.04)  # as if its storage had become slow
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    if rank == 0:
        torch.save(model.module.state_dict(), weights)
    dist.destroy_process_group()
    time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits


if __name__ == "__main__":
    main(sys.argv[1])
