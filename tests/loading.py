"""Datasets and samplers for the tests that compare a loader with torch's."""

import itertools
import random
import sys
import threading
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils import data

import torchshim as ts


def plain(batch):
    """A value that is equal for two batches only if their structures, dtypes and bits are."""
    if isinstance(batch, torch.Tensor):
        numbers = batch.view(torch.int16) if batch.dtype == torch.bfloat16 else batch
        raw = numbers.numpy(force=True).tobytes()
        return type(batch), batch.dtype, tuple(batch.shape), batch.requires_grad, raw
    if isinstance(batch, Mapping):
        return type(batch), [(key, plain(value)) for key, value in batch.items()]
    return (type(batch), list(map(plain, batch))) if isinstance(batch, (list, tuple)) else batch


def is_loop_waiting():
    """Whether the main thread is asking a loader's workers for a batch."""
    return sys._current_frames()[threading.main_thread().ident].f_code.co_name == "_fetch"


class PythonRows(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return torch.tensor(int(row)), str(int(row))


def random_shape(rng, depth=0):
    """What a row looks like: a column's (dtype, sizes), or a tuple or dict of shapes."""
    if depth > 1 or rng.random() < 0.2 + 0.5 * depth:
        dtype = rng.choice(["float32", "int64", "uint8", "bool", "float16", "complex64"])
        return [dtype, rng.choice([(), (), (3,), (2, 3), (0,), (130,)])]
    fields = [random_shape(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return tuple(fields) if rng.random() < 0.6 else dict(zip("zab", fields, strict=False))


def random_column(rng, dtype, sizes, rows, may_be_numpy):
    values = np.random.default_rng(rng.randrange(2**32)).integers(0, 200, (2 * rows, *sizes))
    values = (values % 2 if dtype == "bool" else values).astype(dtype)
    values = rng.choice([values[:rows], values[::2], np.asfortranarray(values[:rows])])
    return values if may_be_numpy and rng.random() < 0.3 else torch.from_numpy(values)


def random_nest(rng, shape, rows, depth=0, numpy=True):
    """A dataset of torch's classes and ours, with that many rows of that shape."""
    choice = rng.random() if depth < 4 else 1
    if choice < 0.25:
        inner = rows + rng.randint(1, 5)
        indices = [rng.randrange(-inner, inner) for _ in range(rows)]
        forms = [indices, tuple(indices), np.array(indices, int), torch.tensor(indices).long()]
        picked = rng.choice([*forms, range(rows, 0, -1), list(map(np.int32, indices))])
        return data.Subset(random_nest(rng, shape, inner, depth + 1, numpy), picked)
    if choice < 0.5:
        cuts = [0, *sorted(rng.randint(0, rows) for _ in range(rng.randint(0, 3))), rows]
        sizes = np.diff(cuts).tolist()  # torch cannot collate NumPy's rows with its own
        return data.ConcatDataset(random_nest(rng, shape, n, depth + 1, False) for n in sizes)
    if isinstance(shape, list):
        return random_column(rng, *shape, rows, numpy)
    fields = shape if isinstance(shape, dict) else dict(enumerate(shape))
    if all(isinstance(field, list) for field in fields.values()) and rng.random() < 0.7:
        is_ours = isinstance(shape, dict) or rng.random() < 0.4
        parts = {
            k: random_column(rng, *field, rows, is_ours and numpy) for k, field in fields.items()
        }
        cls = ts.TensorDataset if is_ours else data.TensorDataset
    else:
        parts = {k: random_nest(rng, field, rows, depth + 1, numpy) for k, field in fields.items()}
        cls = data.StackDataset
    return cls(**parts) if isinstance(shape, dict) else cls(*parts.values())


def random_dataset(seed, rows):
    rng = random.Random(seed)
    return random_nest(rng, random_shape(rng), rows)


class LazySampler(data.Sampler):
    """Draws from the global generator for each index, between the draws of the training loop."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __iter__(self):
        return (int(torch.randint(self.rows, ())) for _ in range(self.rows))


class ShuffledByPython(LazySampler):
    def __iter__(self):
        return iter(random.sample(range(self.rows), self.rows))


class ShuffledByNumpy(LazySampler):
    def __iter__(self):
        return iter(np.random.permutation(self.rows))


class OwnGenerator(LazySampler):
    def __init__(self, rows):
        self.rows, self.rng = rows, np.random.default_rng(3)

    def __iter__(self):
        return iter(self.rng.permutation(self.rows).tolist())


class CountsEpochs(LazySampler):
    epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(self.rows), self.rows)
        self.epoch += 1


class SavesItself(LazySampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.rows), self.rows))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class ShufflesInPlace(LazySampler):
    """Each pass's order depends on all the passes before it."""

    def __init__(self, rows):
        self.batches, self.passes = [[row, rows - 1 - row] for row in range(rows // 2 + 1)], 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.batches)
        return iter(self.batches)


class Buckets(LazySampler):
    """Batches of many sizes, drawn as soon as `iter()` is called."""

    def __len__(self):
        return 4

    def __iter__(self):
        order = torch.randperm(self.rows).tolist()
        return iter([order[:1], order[: self.rows // 2 + 1], order * 2, [-1, 0]])


def seeded():
    return torch.Generator().manual_seed(11)


def weights(rows):
    return [1 + row % 3 for row in range(rows)]


# Each gives a loader's arguments, from a dataset and its length.
SAMPLINGS = {
    "in order": lambda d, n: {},
    "shuffle": lambda d, n: {"shuffle": True},
    "generator": lambda d, n: {"shuffle": True, "generator": seeded()},
    "default generator": lambda d, n: {"shuffle": True, "generator": torch.default_generator},
    "fewer": lambda d, n: {"sampler": data.RandomSampler(d, num_samples=n // 2 + 1)},
    "more": lambda d, n: {"sampler": data.RandomSampler(d, False, 2 * n + 3, seeded())},
    "replacement": lambda d, n: {"sampler": data.RandomSampler(d, True, 3 * n)},
    "shared replacement": lambda d, n: {"sampler": data.RandomSampler(d, True, 3 * n, seeded())},
    "subset": lambda d, n: {"sampler": data.SubsetRandomSampler(list(range(0, n, 2)))},
    "tensor subset": lambda d, n: {"sampler": data.SubsetRandomSampler(torch.arange(n), seeded())},
    "weighted": lambda d, n: {"sampler": data.WeightedRandomSampler(weights(n), n + 9)},
    "weighted once": lambda d, n: {"sampler": data.WeightedRandomSampler(weights(n), n, False)},
    "distributed": lambda d, n: {"sampler": data.DistributedSampler(d, 3, 2, seed=4)},
    "many ranks": lambda d, n: {"sampler": data.DistributedSampler(d, 99, 70, shuffle=False)},
    "dropping": lambda d, n: {"sampler": data.DistributedSampler(d, 2, 1, drop_last=True)},
    "elastic": lambda d, n: {"sampler": ts.ElasticSampler(n, 2, 1)},
    "list": lambda d, n: {"sampler": list(range(-1, n - 1))},
    "lazy": lambda d, n: {"sampler": LazySampler(n)},
    "python": lambda d, n: {"sampler": ShuffledByPython(n)},
    "numpy": lambda d, n: {"sampler": ShuffledByNumpy(n)},
    "own generator": lambda d, n: {"sampler": OwnGenerator(n)},
    "counts epochs": lambda d, n: {"sampler": CountsEpochs(n)},
    "saves itself": lambda d, n: {"sampler": SavesItself(n)},
    "in place": lambda d, n: {"batch_sampler": ShufflesInPlace(n)},
    "buckets": lambda d, n: {"batch_sampler": Buckets(n)},
    "batch sampler": lambda d, n: {
        "batch_sampler": data.BatchSampler(data.RandomSampler(d), 4, True)
    },
    "tensor batches": lambda d, n: {"batch_sampler": torch.arange(n).split(3)},
}


def loader_of(cls, dataset, sampling, batch_size=4, drop_last=False, **options):
    arguments = SAMPLINGS[sampling](dataset, len(dataset))
    if "batch_sampler" not in arguments:
        arguments.update(batch_size=batch_size, drop_last=drop_last and batch_size is not None)
    return cls(dataset, **arguments, **options)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


def events_of(loader, change=None, lengths=(None, None)):
    """Each batch or error, and the generators after it. `change(step)` runs after each."""
    events, steps = [], itertools.count()
    for length in lengths:
        batches = iter(loader)
        for _ in range(len(loader) + 1 if length is None else length):
            try:
                events.append(plain(next(batches)))
            except Exception as error:
                events.append((type(error), str(error).strip().rpartition("\n")[2]))
            events.append((torch.rand(()).item(), random.random(), np.random.rand()))
            if change is not None:
                change(loader.dataset, next(steps))
    return events


def compare_with_torch(make, change=None, lengths=(None, None), batch_size=8, **options):
    """Runs both loaders, each on a dataset of its own, and returns what ours said at the start."""
    runs = []
    for cls in (data.DataLoader, ts.DataLoader):
        seed_all(3)
        loader = cls(make(), batch_size, **{"shuffle": "sampler" not in options} | options)
        explanation = loader.explain() if cls is ts.DataLoader else None
        runs.append(events_of(loader, change, lengths))
    for step, (theirs, ours) in enumerate(zip(*runs, strict=True)):
        assert ours == theirs, f"event {step} differs. {explanation}"
    return explanation
