"""Datasets that draw random numbers, and the loops that people write around a loader."""

import itertools
import random

import numpy as np
import torch
from loading import plain, seed_all
from torch.utils import data

ROWS = 23
EPOCHS = 4
STEPS = 30


def noise():
    return torch.rand(()).item() + np.random.normal() + random.random()


class Augmented(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return int(row), noise()


class HoldsGenerators(Augmented):
    def __init__(self):
        self.steps = [np.random.default_rng(1).random, {"python": random.Random(2)}]
        self.generator = torch.Generator().manual_seed(3)

    def __getitem__(self, row):
        drawn = torch.rand((), generator=self.generator).item()
        return int(row), drawn + self.steps[0]() + self.steps[1]["python"].random()


class MakesItsGeneratorLate(Augmented):
    rng = None

    def __getitem__(self, row):
        self.rng = self.rng or np.random.RandomState(4)
        return int(row), self.rng.rand()


class CountsReads(Augmented):
    reads = 0

    def __getitem__(self, row):
        self.reads += 1
        return int(row), self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def own_rows():
    """Workers get shares of different lengths."""
    info = data.get_worker_info()
    if info is None or info.num_workers == 1:
        return list(range(ROWS))
    return [row for row in range(ROWS) if min(row % 5, info.num_workers - 1) == info.id]


class AugmentedStream(data.IterableDataset):
    def __iter__(self):
        return ((row, noise()) for row in own_rows())


class ShuffledStream(data.IterableDataset):
    def __iter__(self):
        rows = own_rows()
        return iter([rows[i] for i in torch.randperm(len(rows))])


class BufferedStream(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng, buffer = random.Random(self.epoch), []
        for row in own_rows():
            buffer.append(row)
            if len(buffer) > 3:
                yield buffer.pop(rng.randrange(4))
        yield from buffer


class KeepsItsPlace(data.IterableDataset):
    """A pass goes on where the one before was left."""

    place = passes = 0

    def __iter__(self):
        rows = own_rows()
        while self.place < len(rows):
            self.place += 1
            yield rows[self.place - 1], self.passes, noise()
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class TakesItsPlaceOnce(data.IterableDataset):
    place = loaded = 0

    def __iter__(self):
        self.place, self.loaded = self.loaded, 0
        for row in own_rows()[self.place :]:
            self.place += 1
            yield row

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.loaded = state["place"]


def hugging_face_stream():
    import datasets

    return datasets.Dataset.from_dict({"x": list(range(ROWS))}).to_iterable_dataset(num_shards=4)


MAPS = {
    "native": lambda: data.Subset(data.TensorDataset(torch.arange(ROWS + 5)), range(ROWS)),
    "augmented": Augmented,
    "holds generators": HoldsGenerators,
    "late generator": MakesItsGeneratorLate,
    "counts reads": CountsReads,
}
STREAMS = {
    "augmented stream": AugmentedStream,
    "shuffled stream": ShuffledStream,
    "buffered stream": BufferedStream,
    "keeps its place": KeepsItsPlace,
    "takes its place once": TakesItsPlaceOnce,
}
HUGGING_FACE = {
    "plain": hugging_face_stream,
    "mapped": lambda: hugging_face_stream().map(lambda row: {"noise": noise()}),
    "filtered": lambda: hugging_face_stream().filter(lambda row: row["x"] % 4).with_format("torch"),
    "batched": lambda: hugging_face_stream().map(lambda rows: rows, batched=True, batch_size=4),
    "batched with noise": lambda: hugging_face_stream().map(
        lambda rows: {"noise": [noise() for _ in rows["x"]]}, batched=True, batch_size=7
    ),
    "shuffled": lambda: hugging_face_stream().shuffle(seed=1, buffer_size=6),
}


def name_epoch(loader, epoch):
    for holder in (loader.sampler, loader.dataset):
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)


# Each loop gives batches, and None where it may save between two passes, each with its counters.
def by_epochs(loader, first=0, done=0, before=lambda epoch: None, length=None):
    for epoch in range(first, EPOCHS):
        before(epoch)
        name_epoch(loader, epoch)
        for batch in itertools.islice(loader, length and length - done):
            done += 1
            # A state cannot tell the first pass that is left early from one that is interrupted.
            yield batch, (epoch, done) if epoch or not length else None
        done = 0
        yield None, (epoch + 1, 0) if epoch or not length else None


def without_set_epoch(loader, first=0, done=0):
    for epoch in range(first, EPOCHS):
        yield from ((batch, (epoch, 0)) for batch in loader)
        yield None, (epoch + 1, 0)


def endless(loader, first=0, done=0):
    for epoch in range(STEPS):
        name_epoch(loader, epoch)
        yield from ((batch, (0, 0)) for batch in loader)


def naming_afterwards(loader, first=0, done=0):
    for epoch in range(STEPS):
        yield from ((batch, (0, 0)) for batch in loader)
        name_epoch(loader, epoch + 1)


LOOPS = {
    "epochs": by_epochs,
    "reseeding": lambda *given: by_epochs(*given, before=lambda epoch: seed_all(50 + epoch)),
    "drawing first": lambda *given: by_epochs(*given, before=lambda epoch: noise()),
    "limited": lambda *given: by_epochs(*given, length=2),
    "no set_epoch": without_set_epoch,
    "endless": endless,
    "naming afterwards": naming_afterwards,
}


def generator_states():
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def restore(states):
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


def run(loop, loader, has_dropout, counters=(0, 0), checkpoints=None, done=0):
    batches = []
    for batch, reached in loop(loader, *counters):
        if batch is not None:
            batches.append(plain(batch))
        if has_dropout:
            noise()
        if done + len(batches) == STEPS:
            break
        if checkpoints is not None and reached:
            state = loader.state_dict()
            checkpoints.append((done + len(batches), reached, state, generator_states()))
    return batches
