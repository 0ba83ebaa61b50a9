"""One rank of the training job: torchrun --nproc-per-node 2 train.py FOLDER"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from model import Classifier, digits
from torch.nn.parallel import DistributedDataParallel

import torchshim

EPOCHS = 8
SLOW_RANK = 1


def main(folder):
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    images, _, labels, _ = digits()
    loader = torchshim.make_data_loader(torchshim.TensorDataset(images, labels), batch_size=32)
    model = DistributedDataParallel(Classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with torchshim.ddp.Recorder(model, folder / "run"):
        for epoch in range(EPOCHS):
            for x, y in loader:
                if rank == SLOW_RANK and epoch >= EPOCHS // 4:
                    time.sleep(0.04)  # as if its storage had become slow
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

    data = torchshim.DDPLoggingData.from_torch(model)
    for turn in range(world_size):
        if turn == rank:
            print(f"rank {rank} strs_map: {data.strs_map}")
            print(f"rank {rank} ints_map: {data.ints_map}\n", flush=True)
        dist.barrier()
    if rank == 0:
        torch.save(model.module.state_dict(), folder / "weights.pt")
    dist.destroy_process_group()
    time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits


if __name__ == "__main__":
    main(Path(sys.argv[1]))
