"""Resuming where CUDA starts after the loader is made. A second CPU generator plays the GPU's."""

import os

import pytest
import torch
from torch.utils import data

import torchshim as ts

pytestmark = pytest.mark.isolated


def new_process(seed):
    def start():
        cuda.default_generators = cuda.default_generators or (torch.Generator().manual_seed(seed),)

    cuda = torch.cuda
    cuda.default_generators, cuda.init = (), start
    cuda.is_initialized = lambda: bool(cuda.default_generators)
    cuda.is_available, cuda.current_device = lambda: True, lambda: 0


def gpus_generator():
    torch.cuda.init()
    return torch.cuda.default_generators[0]


def draw(*_):
    return torch.rand((), generator=gpus_generator()).item()


class Shuffling(data.Sampler):
    def __iter__(self):
        yield from torch.randperm(6, generator=gpus_generator()).tolist()


class InOrder(data.Sampler):
    def __iter__(self):
        return iter(range(6))


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(draw, range(6))


LOADERS = {
    "transform": lambda: ts.DataLoader(torch.arange(6), transform=draw),
    "bound": lambda: ts.make_data_loader(torch.arange(6), 1, transform=draw),
    "sampler": lambda: ts.DataLoader(torch.arange(6), sampler=Shuffling()),
    "stream": lambda: ts.DataLoader(Stream()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_resumed_run_draws_the_same_numbers(name):
    new_process(0)
    batches = iter(loader := LOADERS[name]())
    next(batches), next(batches)
    state, expected = loader.state_dict(), [*batches, *loader, draw()]
    new_process(1)
    (resumed := LOADERS[name]()).load_state_dict(state)
    assert [*resumed, *resumed, draw()] == expected


def test_another_ranks_state_leaves_this_ranks_generator_alone():
    new_process(100)
    gpus_generator()
    next(iter(loader := ts.DataLoader(torch.arange(6), sampler=InOrder())))
    state = loader.state_dict()

    os.environ["RANK"] = "1"
    new_process(101)
    (resumed := ts.DataLoader(torch.arange(6), sampler=InOrder())).load_state_dict(state)
    assert len(list(resumed)) == 5
    assert draw() == torch.rand((), generator=torch.Generator().manual_seed(101))
