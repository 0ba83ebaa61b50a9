"""Which set-ups resume exactly, and the time to save and load a state, against torchdata."""

import itertools
import random
import statistics
import time
import warnings

import datasets
import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import torchshim
from benchmarks.timing import duration, print_table

ROWS, BATCH_SIZE, STEPS = 48, 4, 48
SAVED_AT = 5, 12, 17, 30
LOADERS = {
    "`torchshim.DataLoader`": torchshim.DataLoader,
    "`StatefulDataLoader`": StatefulDataLoader,
}


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Augmented(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return row + noise()


class Stream(data.IterableDataset):
    def __iter__(self):
        return (row + noise() for row in range(ROWS))


class PythonShuffle(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(ROWS), ROWS))


def hub_stream():
    return datasets.Dataset.from_dict({"x": range(ROWS)}).to_iterable_dataset(num_shards=4)


def sharded(dataset, **options):
    return dataset, {"sampler": data.DistributedSampler(dataset, 1, 0), **options}


rows, workers = torch.arange(ROWS), {"num_workers": 2}
SET_UPS = {
    "In order": lambda: (rows, {}),
    "`shuffle=True`": lambda: (rows, {"shuffle": True}),
    "`shuffle=True` with a `generator`": lambda: (
        rows,
        {"shuffle": True, "generator": torch.Generator()},
    ),
    "`WeightedRandomSampler`": lambda: (
        rows,
        {"sampler": data.WeightedRandomSampler(rows + 1, ROWS)},
    ),
    "A sampler that uses `random`": lambda: (rows, {"sampler": PythonShuffle()}),
    "`DistributedSampler`": lambda: sharded(rows),
    "Augmentations": lambda: (Augmented(), {}),
    "Augmentations in workers": lambda: (Augmented(), workers),
    "Augmentations in persistent workers": lambda: (
        Augmented(),
        {**workers, "persistent_workers": True},
    ),
    "An augmented stream without a state": lambda: (Stream(), {}),
    "The same in workers": lambda: (Stream(), workers),
    "A Hugging Face stream": lambda: (hub_stream(), {}),
    "A Hugging Face stream in workers": lambda: (hub_stream(), workers),
    "A shuffled Hugging Face stream": lambda: (hub_stream().shuffle(0, buffer_size=8), {}),
}


def new_run(cls, set_up):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    dataset, options = set_up()
    return cls(dataset, BATCH_SIZE, **options)


def steps_of(loader, first_epoch):
    for epoch in itertools.count(first_epoch):
        for holder in (loader.sampler, loader.dataset):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(epoch)
        for batch in loader:
            noise()  # as dropout would
            yield epoch, (batch["x"] if isinstance(batch, dict) else batch).tolist()


def resumes_exactly(cls, set_up):
    loader, whole, states = new_run(cls, set_up), [], {}
    for step in itertools.islice(steps_of(loader, 0), STEPS):
        whole.append(step)
        if len(whole) in SAVED_AT:
            states[len(whole)] = loader.state_dict()
    for done, state in states.items():
        (loader := new_run(cls, set_up)).load_state_dict(state)
        resumed = itertools.islice(steps_of(loader, whole[done - 1][0]), STEPS - done)
        if [batch for _, batch in resumed] != [batch for _, batch in whole[done:]]:
            return False
    return True


def median_time(action):
    def once():
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(7))


def costs(cls, dataset, share):
    loader, resumed = (cls(dataset, 256, shuffle=True) for _ in range(2))
    batches = iter(loader)
    for _ in range(int(share * len(loader))):
        next(batches)
    state = loader.state_dict()
    resuming = median_time(lambda: (resumed.load_state_dict(state), next(iter(resumed))))
    return duration(median_time(loader.state_dict)), duration(resuming)


def main():
    warnings.simplefilter("ignore")
    datasets.logging.set_verbosity_error()
    table = [
        [name, *("yes" if resumes_exactly(cls, set_up) else "no" for cls in LOADERS.values())]
        for name, set_up in SET_UPS.items()
    ]
    print_table(["Every later batch is the same", *LOADERS], table)
    dataset = data.random_split(data.TensorDataset(torch.zeros(1_000_000, 8)), [0.9, 0.1])[0]
    table = []
    for share in (0.01, 0.99):
        saving, resuming = zip(
            *(costs(cls, dataset, share) for cls in LOADERS.values()), strict=True
        )
        table += [[f"Saving at {share:.0%} of the epoch", *saving]]
        table += [["Loading that, and the first batch", *resuming]]
    print_table(["", *LOADERS], table)
