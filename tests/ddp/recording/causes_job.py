"""A script for two ranks, with a model for each way to accumulate gradients or to load data."""

import contextlib
import gc
import os
import time

import torch
import torch.distributed as dist


def slow_network(_, bucket):
    reduced = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return reduced.then(lambda done: time.sleep(0.01) or done.value()[0])


def build(name, wrapped=True):
    net = type(name, (torch.nn.Linear,), {})(64, 64)
    net.register_forward_pre_hook(lambda *_: time.sleep(0.005))
    model = torch.nn.parallel.DistributedDataParallel(net) if wrapped else net
    return model, torch.optim.SGD(net.parameters(), 0.01)


def accumulate(name, synced):
    model, optimizer = build(name)
    model.register_comm_hook(None, slow_network)
    for _ in range(8):
        for micro_step in range(3):
            with contextlib.nullcontext() if micro_step in synced else model.no_sync():
                output = (model.module if name == "bypassed" else model)(torch.ones(64))
                output.sum().backward()  # backward
        optimizer.step()  # step
        optimizer.zero_grad()
        for parameter in model.parameters() if name == "local_sgd" else ():
            dist.all_reduce(parameter.data)


def reduce_by_hand(name, reduced):
    model, optimizer = build(name, wrapped=False)
    for _ in range(12):
        for micro_step in range(3):
            model(torch.ones(64)).sum().backward()
            for parameter in model.parameters() if micro_step == reduced else ():
                dist.all_reduce(parameter.grad)
        optimizer.step()  # by_hand
        for parameter in model.parameters() if reduced == "late" else ():
            dist.all_reduce(parameter.grad.data)
        optimizer.zero_grad()


def train_a_gan():
    (critic, its_optimizer), (generator, optimizer) = build("critic"), build("generator")
    critic.register_comm_hook(None, slow_network)
    for _ in range(8):
        critic(torch.ones(64)).sum().backward()
        critic((fake := generator(torch.ones(64))).detach()).sum().backward()
        its_optimizer.step()
        critic(fake).sum().backward()
        optimizer.step()


def start_workers():
    model, optimizer = build("workers")
    options = {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.3)}
    loader = torch.utils.data.DataLoader(torch.ones(10, 64), **options)
    for _ in range(5):
        for x in loader:  # loader
            model(x).sum().backward()
            optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    accumulate("right", [2])
    accumulate("each", [0, 1, 2])
    accumulate("first", [0])
    accumulate("local_sgd", [])
    accumulate("bypassed", [2])
    train_a_gan()
    start_workers()
    gc.collect()  # while a DDP model lives, no other is recorded
    for name, reduced in [("right", 2), ("first", 0), ("late", "late"), ("never", None)]:
        reduce_by_hand(f"{name}_by_hand", reduced)
        gc.collect()
    os._exit(0)  # torch aborts if gloo's threads are still freeing tensors in Python's shutdown
