"""Jobs in which the last rank calls a collective that the others do not: mismatched_job.py FAULT

A comment marks the line that a report should name.
"""

import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn

FATAL_STEP = 6


class ReducedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(torch.ones(3))  # in_backward
        return gradient


def reduce_on_a_thread():
    dist.all_reduce(torch.ones(5))  # on_a_thread


def go_wrong(fault, model, loss):
    if fault == "all_reduce":
        dist.all_reduce(loss)  # all_reduce
    if fault == "barrier":
        dist.barrier()  # barrier
    if fault == "recv":
        dist.recv(loss, 0)  # recv
    if fault == "send":
        dist.send(loss, 0)  # send
    if fault == "coalesced":
        with dist._coalescing_manager():  # coalesced
            dist.all_reduce(loss)
            dist.all_reduce(loss.clone())
    if fault == "object":
        dist.all_gather_object([None] * dist.get_world_size(), "text")  # object
    if fault == "functional":
        from torch.distributed import _functional_collectives as functional

        functional.all_reduce(loss, "sum", dist.group.WORLD).tolist()  # functional
    if fault == "on_a_thread":
        (thread := threading.Thread(target=reduce_on_a_thread)).start()
        thread.join()
    if fault == "validation":
        with torch.no_grad():
            model(torch.randn(4, 8))  # validation
    if fault == "like_the_next":
        dist.all_reduce(loss)  # like_the_next


def pass_round(tensor, skips):
    """From the last rank to the first, and from there upwards."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    if rank < last:
        dist.recv(tensor, rank - 1 if rank else last)
    if rank != last - 1 and not skips:
        dist.send(tensor, (rank + 1) % (last + 1))


def main(fault):
    dist.init_process_group("gloo")
    is_faulty = dist.get_rank() == dist.get_world_size() - 1
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        is_wrong = is_faulty and step == FATAL_STEP
        output = model(torch.randn(4, 8))
        if is_wrong and fault == "in_backward":
            output = ReducedInBackward.apply(output)
        (loss := output.mean()).backward()
        optimizer.step()
        if is_wrong:
            go_wrong(fault, model, loss.detach())
        if fault == "ring":
            pass_round(loss.detach(), skips=is_wrong)
        size = 7 if is_wrong and fault == "size" else 1
        dist.all_reduce(torch.ones(size))  # size, ring
    if is_faulty and fault == "at_the_end":
        dist.all_reduce(torch.ones(1))  # at_the_end
    os._exit(0)  # torch aborts if gloo's threads are still freeing tensors in Python's shutdown


if __name__ == "__main__":
    main(sys.argv[1])
