"""A training script for a GPU: cuda_job.py KIND FAULT...

Each fault gets a model of its own, named after it. A fault of one rank is the last rank's, and a
comment marks the line that a report should name. A step keeps the device busy for about 15 ms, and
the host runs ahead of it unless the fault makes it wait. The ranks may share one GPU.
"""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS, FATAL_STEP, LATE = 40, 14, 0.06
CYCLES_PER_SECOND = 2e9


def is_faulty():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def compute(seconds):
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.kept = fault, []
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 8)
        self.norm = nn.BatchNorm1d(64) if fault.endswith("norm") else nn.Identity()

    def forward(self, x):
        compute(0.005 + LATE * (self.fault.startswith("forward") and is_faulty()))
        hidden = self.norm(self.up(x))
        if hidden.requires_grad:
            extra = LATE * (self.fault == "backward" and is_faulty())
            hidden.register_hook(lambda _: compute(0.01 + extra))
        if self.fault == "leak" and is_faulty():
            self.kept.append(torch.empty(2**20, device="cuda"))
        return self.down(hidden)


class Rows(torch.utils.data.Dataset):
    def __init__(self, fault):
        is_slow = fault == "starved" or (fault.startswith("data") and is_faulty())
        self.seconds = LATE if is_slow else 0.005 * (fault == "hidden_loader")

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(self.seconds)  # starved
        return torch.randn(16, 64)


def shared(kind, net):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
        fully_shard(net.up, mesh=mesh)
        return fully_shard(net, mesh=mesh)
    if kind == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(net)
    if kind == "tensor":
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
        return parallel.parallelize_module(net, mesh, plan)
    return net


def log_metrics(loss):
    time.sleep(LATE)  # logging


def go_wrong(fault, loss):
    if fault.startswith("hang"):
        time.sleep(1000)  # hang
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ValueError("a bad sample")  # raise
    if fault == "out_of_memory":
        torch.empty(2**40, device="cuda")  # out_of_memory
    if fault == "bad_index":
        loss[None][torch.full((1,), 5, device="cuda")]  # the host learns of it later
    if fault == "all_reduce":
        dist.all_reduce(loss)  # all_reduce
    if fault == "barrier":
        dist.barrier()  # barrier


def train(kind, fault):
    model = shared(kind, type(fault, (Net,), {})(fault).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=kind != "tensor")
    scaler = torch.amp.GradScaler(enabled=fault == "scaled")
    loader = torch.utils.data.DataLoader(Rows(fault), None, pin_memory=True)
    for _ in range(4 if fault == "leak" else 1):
        for step, x in enumerate(loader):
            with torch.autocast("cuda", torch.float16, enabled=fault == "scaled"):
                loss = model(x.cuda(non_blocking=True)).square().mean()
            scaler.scale(loss).backward()
            for parameter in model.parameters() if kind == "by_hand" else ():
                dist.all_reduce(parameter.grad)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if fault == "item" or fault.endswith("and_item"):
                loss.item()
            if fault == "logging_on_all" or (fault == "logging" and is_faulty()):
                log_metrics(loss.item())
            if fault == "save" and step % 8 == 4 and is_faulty():
                loss.item()
                time.sleep(0.4)  # save
            if step == FATAL_STEP - 2 and fault == "hang_until_timeout":
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
            if step == FATAL_STEP and is_faulty():
                go_wrong(fault, loss.detach())
    torch.cuda.synchronize()


def train_by_replay(kind, fault):
    """The passes are captured in a CUDA graph, and with `whole_` the optimizer's step too."""
    x, graph, is_whole = torch.ones(16, 64).cuda(), torch.cuda.CUDAGraph(), "whole" in fault
    with torch.cuda.stream(torch.cuda.Stream()):
        model = shared(kind, type(fault, (Net,), {})(fault).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(11):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(x).sum().backward()
        if is_whole:
            optimizer.step()
    for batch in torch.utils.data.DataLoader(Rows(fault.rpartition("_")[2]), None, pin_memory=True):
        x.copy_(batch, non_blocking=True)
        graph.replay()
        if not is_whole:
            optimizer.step()
    torch.cuda.synchronize()


if __name__ == "__main__":
    if "RANK" in os.environ:
        # NCCL lets two ranks share a GPU only if it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1")
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
    for name in sys.argv[2:]:
        (train_by_replay if "graph" in name else train)(sys.argv[1], name)
    if dist.is_initialized():
        dist.destroy_process_group()
