"""Random `__getitem__` methods and transform chains, with torch's loader as the oracle.

TORCHSHIM_DATASET_SEEDS, such as 1000:5000, runs other seeds than the usual ones.
"""

import importlib.util
import os
import random

import numpy as np
import pytest
import torch
from loading import compare_with_torch
from random_datasets import ROWS, body, made, transform_chain, written_class
from torch.utils import data
from written import Pairs, of_torchvision

pytestmark = pytest.mark.filterwarnings("ignore")
FAILED_TRIAL = "the translation gives other rows"


def seeds(count):
    return range(*map(int, os.environ.get("TORCHSHIM_DATASET_SEEDS", f"0:{count}").split(":")))


def nested(rng, make):
    form, indices = rng.randrange(8), rng.sample(range(ROWS), 30)
    indices = rng.choice([indices, np.array(indices), torch.tensor(indices), np.int32(indices)])
    forms = [
        lambda: data.Subset(make(), indices),
        lambda: data.ConcatDataset([make(), make()]),
        lambda: data.ConcatDataset([data.Subset(make(), indices), make()]),
    ]
    return forms[form] if form < len(forms) else make


def innermost(dataset):
    while isinstance(dataset, (data.Subset, data.ConcatDataset)):
        dataset = dataset.dataset if isinstance(dataset, data.Subset) else dataset.datasets[0]
    return dataset


def options_of(rng):
    options = {"batch_size": rng.choice([1, 5, 8, 64]), "lengths": (rng.choice([None, 1]), None)}
    if rng.random() < 0.1:
        options |= {"num_workers": rng.randint(1, 2), "persistent_workers": rng.random() < 0.5}
        options |= {"multiprocessing_context": "fork"}
    if rng.random() < 0.15:
        odd = [] if "num_workers" in options else [[3, -1, 0, 999, 5]]
        options["sampler"] = rng.choice([np.arange(30), torch.arange(30), *odd])
    return options


def overwrite_a_row(dataset):
    rows = getattr(dataset.a, "iloc", dataset.a)
    rows[6] = rows[7]


CHANGES = [
    lambda dataset: vars(dataset).update(factor=2, is_on=False),
    lambda dataset: vars(dataset).update(a=dataset.b, b=dataset.a),
    lambda dataset: vars(dataset).update(transform=lambda v: v * torch.rand(()).item()),
    lambda dataset: (dataset.mean.fill(3), dataset.means.mul_(2), dataset.shifts.add_(1)),
    lambda dataset: (dataset.listed.reverse(), dataset.order.sort()),
    overwrite_a_row,
]


def at_one_step(rng, changes):
    change, when = rng.choice(changes), rng.randrange(8)
    return lambda dataset, step: step == when and change(innermost(dataset))


@pytest.mark.isolated
def test_random_methods(tmp_path):
    natives = []
    for seed in seeds(80):
        rng, (lines, is_unsafe) = random.Random(-seed), body(seed)
        cls = written_class(tmp_path / f"written_{seed}.py", lines)
        make, options = nested(rng, lambda: made(cls, seed)), options_of(rng)  # noqa: B023
        try:
            said = compare_with_torch(make, at_one_step(rng, CHANGES), **options)
            assert FAILED_TRIAL not in said and not (is_unsafe and said.startswith("Native")), said
        except AssertionError as error:
            raise AssertionError("\n".join([f"seed {seed}: {error}", *lines])) from None
        natives.append(said.startswith("Native"))
    assert np.mean(natives) > 1 / 3


def set_all(name, value):
    return lambda dataset: [
        setattr(t, name, value) for t in dataset.transform.transforms if hasattr(t, name)
    ]


TRANSFORM_CHANGES = [
    set_all("p", 0.9),
    set_all("mean", [0.25]),
    set_all("padding_mode", "edge"),
    lambda dataset: dataset.transform.transforms.append(lambda x: x + torch.rand(())),
    lambda dataset: dataset.transform.transforms[:-1] and dataset.transform.transforms.pop(0),
]


def images_with_a_chain(seed):
    rng = random.Random(seed)
    name = rng.choice(["MNIST", "CIFAR10", "SVHN", "tensors"])
    chain, is_unsafe = transform_chain(rng, 1 if name == "MNIST" else 3, name != "tensors")
    if name != "tensors":
        return of_torchvision(name, chain, ROWS, 16, 19), is_unsafe
    images = torch.rand(ROWS, 3, 16, 19, generator=torch.Generator().manual_seed(seed))
    return Pairs(images, torch.arange(ROWS), chain), is_unsafe


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
@pytest.mark.isolated
def test_random_transform_chains():
    natives = []
    for seed in seeds(70):
        rng, (dataset, is_unsafe) = random.Random(-seed), images_with_a_chain(seed)
        make = nested(rng, lambda: images_with_a_chain(seed)[0])  # noqa: B023
        try:
            said = compare_with_torch(make, at_one_step(rng, TRANSFORM_CHANGES), **options_of(rng))
            assert FAILED_TRIAL not in said and not (is_unsafe and said.startswith("Native")), said
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}\n{dataset.transform}") from None
        natives.append(said.startswith("Native"))
    assert np.mean(natives) > 0.4
