"""Samplers, the bound loader and `DataLoader`, with states that pass between them."""

import copy
import itertools
import json
import pickle
from unittest import mock

import torch
from loading import SavesItself
from misuse.random_calls import datasets, specimens
from random_runs import CountsReads, KeepsItsPlace
from torch.utils import data

import torchshim as ts

BOUND = "DistributedRandomTensorDataLoader"
SAMPLERS = "ElasticSampler", "DistributedRandomSampler"
SIZES = 0, 1, 7, 7, 7, 7, 12  # mostly alike, so that one loader's state fits another
DETAILS = "settings", "epochs", "generators", "sampler"  # the keys that may hold JSON
OPTIONS = {
    "batch_size": [1, 5],
    "workers": [0, 2],
    "max_jobs": [None, 1],
    "timeout": [None, 60],
    "enforce_ordering": [True, False],
    "drop_last": [True, False],
}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(7))


def failing(batch):
    raise ValueError("from the transform")


def sampler(c, size):
    layout = size, c.one(1, 3), c.one(0)
    if c.chance(0.3):
        return c.keep(ts.DistributedRandomSampler(*layout, **c.some(allow_duplicates=[False])))
    options = c.some(
        shuffle=[False], remainder=["drop", "uneven"], weights=datasets.weights(c, size)
    )
    return c.keep(ts.ElasticSampler(*layout, **options))


def bind_loader(c, size):
    options = c.keep(ts.DataLoaderOptions(**c.some(**OPTIONS)))
    return ts.DistributedRandomTensorDataLoader(
        datasets.dataset(c, size),
        sampler(c, size) if c.chance(0.8) else c.any(c.choose(*SAMPLERS)),
        options if c.chance(0.8) else c.any("DataLoaderOptions"),
        **c.some(collate_fn=[None, list]),
    )


def make_loader(c, size):
    options = c.some(
        shuffle=[False],
        seed=[0, 1],
        workers=[1, 2],
        drop_last=[True],
        remainder=["drop", "uneven"],
        with_mask=[True],
        pin_memory=[True],
        collate_fn=[None, None, list],
        num_replicas=[2, 3],
        rank=[0, 1],
        weights=datasets.weights(c, size),
        transform=[copy.copy, copy.copy, failing],
    )
    return c.call(ts.make_data_loader, datasets.dataset(c, size), c.one(1, 2, 5), **options)


def drop_in(c, size):
    rows = range(size)
    order = c.pick(
        lambda: {"shuffle": c.one(True, False)},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"sampler": sampler(c, size)},
        lambda: {"sampler": SavesItself(size)},
        lambda: {"sampler": data.DistributedSampler(rows, 2, c.choose(0, 1))},
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * (size + 1), 5)},
        lambda: {"sampler": [c.one(*rows, -1, size) for _ in rows]},
        lambda: {"batch_sampler": [[c.one(*rows, 0)] * c.choose(0, 1, 3) for _ in rows]},
    )
    if c.chance(0.15):
        return ts.DataLoader(c.choose(Stream, KeepsItsPlace, CountsReads)(), 2)
    if "batch_sampler" not in order:
        order |= {"batch_size": c.one(2, 2, 5, None), **c.some(drop_last=[True])}
    options = c.some(pin_memory=[True], collate_fn=[None, list], transform=[copy.copy, failing])
    return ts.DataLoader(datasets.dataset(c, size), **order, **options)


def damaged_details(c, details):
    """The details are text, or a tuple of text and the states of the dataset and the sampler."""
    if isinstance(details, str):
        return specimens.damaged(c, details.encode()).decode("latin-1")
    text, *states = details
    return c.choose(text, [text, *states[1:]], (damaged_details(c, text), *states), states)


def edited(c, state):
    state = copy.deepcopy(state)
    part = c.choose(state, *(value for value in state.values() if isinstance(value, dict)))
    key = c.choose(*part, *{"position", "batches"}.intersection(part))
    if c.chance(0.3) and (details := [name for name in part if name in DETAILS]):
        key = c.choose(*details)
        part[key] = damaged_details(c, part[key])
    elif isinstance(text := part[key], str) and text.startswith("["):
        items = json.loads(text)
        items[c.random.randrange(len(items))] = c.one([], [[], []], [["00"], ["00"]], [7], ["a"])
        part[key] = json.dumps(items, default=repr)
    elif c.chance(0.1):
        del part[key]
    else:
        part[key] = c.one(0, 1, 2, 7, 99, 2**62)
        if key == "batches":
            part["drawn"] = part[key]
    return state


def resume(c, reader):
    """From its own state or another's, which may be for another number of ranks."""
    state = c.keep(reader.state_dict(), "state") if c.chance(0.6) else c.kept("state")
    reader.load_state_dict(c.one(edited(c, state) if state and c.chance(0.4) else state))


def begin(c, reader):
    for _ in itertools.islice(c.keep(iter(reader), "pass"), c.choose(0, 1, 2, 99)):
        pass


def in_process_group(c, loader):
    """As if a group had started after the loader was made."""
    size = c.choose(1, 2, 4)
    rank = c.random.randrange(size)
    group = dict(is_initialized=lambda: True, get_world_size=lambda: size, get_rank=lambda: rank)
    with mock.patch.multiple(torch.distributed, **group):
        c.choose(begin, resume)(c, loader)


def configure(c):
    name = c.choose(*OPTIONS)
    with c.allowing(AttributeError):  # a loader's options are read-only
        c.set("DataLoaderOptions", name, c.one(*OPTIONS[name]))


def act(c):
    loader = c.choose(BOUND, "DataLoader")
    reader = c.choose(loader, loader, loader, c.choose(*SAMPLERS))
    if not c.pools[loader] or c.chance(0.1):
        make = c.choose(bind_loader, make_loader) if loader == BOUND else drop_in
        c.call(make, c, c.choose(*SIZES))
        return
    c.pick(
        *[lambda: c.apply(begin, reader)] * 2,
        *[lambda: c.use("pass", "__next__")] * 4,
        *[lambda: c.apply(resume, reader)] * 2,
        lambda: c.use(reader, "__len__"),
        lambda: c.read(BOUND, "sampler sampler options dataset join"),
        lambda: c.read("DataLoader", "native explain"),
        lambda: c.use(c.choose(BOUND, *SAMPLERS), "set_epoch", c.one(0, 2)),
        lambda: c.use(c.choose(*SAMPLERS), c.choose("next", "reset"), c.one(None, 2)),
        lambda: c.use(c.choose(*SAMPLERS), "index"),
        lambda: c.chance(0.3) and c.apply(lambda c, it: pickle.loads(pickle.dumps(it)), reader),
        lambda: c.chance(0.5) and c.apply(in_process_group, loader),
        lambda: configure(c),
        lambda: datasets.step(c),
    )


def step(c):
    with c.allowing(ZeroDivisionError):  # as from torch's RandomSampler, once a dataset is emptied
        act(c)
