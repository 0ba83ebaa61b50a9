"""The datasets of torchvision and Hugging Face, with torch's loader as the oracle."""

import itertools
import json

import numpy as np
import pytest
import torch
from loading import compare_with_torch, plain, seed_all
from torch.utils import data
from written import Pairs, of_torchvision

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def augmentation(version=1, channels=3):
    transforms = pytest.importorskip("torchvision.transforms")
    api = transforms if version == 1 else pytest.importorskip("torchvision.transforms.v2")
    convert = (
        [api.ToTensor()] if version == 1 else [api.ToImage(), api.ToDtype(torch.float32, True)]
    )
    moves = api.RandomCrop(32, padding=4), api.RandomHorizontalFlip(), api.RandomVerticalFlip(0.2)
    statistics = (0.49, 0.48, 0.45)[:channels], (0.25, 0.24, 0.26)[:channels]
    return api.Compose([*moves, *convert, api.Normalize(*statistics)])


def cifar():
    return of_torchvision("CIFAR10", augmentation())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "KMNIST", "CIFAR100", "SVHN"])
def test_torchvision(name, version):
    def make():
        return of_torchvision(name, augmentation(version, 1 if "MNIST" in name else 3))

    assert compare_with_torch(make).startswith("Native")


def test_pieces_that_draw_differently():
    def make():
        steady = of_torchvision("CIFAR10", augmentation().transforms[3])
        return data.ConcatDataset([cifar(), data.Subset(steady, [3, 1, 2]), cifar()])

    assert compare_with_torch(make).startswith("Native")


def test_a_list_of_images_and_two_views_of_each():
    transform, image = augmentation(), pytest.importorskip("PIL.Image")
    images = list(map(image.fromarray, cifar().data))
    dataset = Pairs(images, np.arange(40), lambda x: [transform(x), transform(x)])
    assert compare_with_torch(lambda: dataset).startswith("Native")


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("persistent", [False, True])
def test_each_workers_generator_is_kept(workers, persistent):
    options = FORKED | {"num_workers": workers, "persistent_workers": persistent}
    said = compare_with_torch(cifar, None, (None, 1, None), batch_size=22, **options)
    assert said.endswith("No worker process is started.")


def test_changed_library_code_is_followed(monkeypatch):
    functional = pytest.importorskip("torchvision.transforms.functional")
    flip = type(augmentation().transforms[1])

    class Never(flip):
        def forward(self, image):
            return super().forward(super().forward(image))

    def with_step(change):
        change((dataset := cifar()).transform.transforms)
        return dataset

    changes = [
        lambda steps: steps.insert(0, Never()),
        lambda steps: setattr(steps[1], "forward", lambda image: image),
        lambda steps: steps[-1].register_forward_hook(lambda _, __, result: -result),
    ]
    for change in changes:
        assert compare_with_torch(lambda: with_step(change)).startswith("Not")  # noqa: B023
    monkeypatch.setattr(functional, "hflip", lambda image: image)
    assert "hflip has been overridden or replaced" in compare_with_torch(cifar)


def test_a_library_that_computes_otherwise_fails_the_trial(monkeypatch):
    dataset, kernels = cifar(), pytest.importorskip("torchvision.transforms._functional_tensor")
    monkeypatch.setattr(kernels, "normalize", lambda tensor, **_: tensor)
    assert "the translation gives other rows" in compare_with_torch(lambda: dataset)


def steps_of(loader, count):
    passes = itertools.chain.from_iterable(itertools.repeat(loader))
    return [(plain(batch), torch.rand(()).item()) for batch in itertools.islice(passes, count)]


def no_op(worker):
    pass


@pytest.mark.parametrize("options", [{}, FORKED, FORKED | {"persistent_workers": True}], ids=str)
def test_augmentations_resume_exactly(options):
    """A `worker_init_fn` has real workers start, and those must take the same state."""
    seed_all(0)
    whole = steps_of(data.DataLoader(cifar(), 6, True, **options), 20)
    for done, saver, resumer in [(3, None, None), (10, None, no_op), (8, no_op, None)]:
        seed_all(0)
        loader = ts.DataLoader(cifar(), 6, True, worker_init_fn=saver, **options)
        passes = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in itertools.islice(passes, done):
            torch.rand(())
        state = json.loads(json.dumps(loader.state_dict()))
        seed_all(1)
        loader = ts.DataLoader(cifar(), 6, True, worker_init_fn=resumer, **options)
        loader.load_state_dict(state)
        assert steps_of(loader, 20 - done) == whole[done:]


def test_make_data_loader_resumes_augmentations():
    loader = ts.make_data_loader(cifar(), 6)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), plain(list(batches))
    resumed = ts.make_data_loader(cifar(), 6, collate_fn=lambda rows: data.default_collate(rows))
    resumed.load_state_dict(state)
    assert plain(list(resumed)) == rest


def hub_table(chunks=1):
    import datasets

    numbers = np.random.default_rng(0)
    ids = [numbers.integers(1, 99, length).tolist() for length in numbers.integers(1, 12, 60)]
    table = datasets.Dataset.from_dict(
        {
            "input_ids": ids,
            "attention_mask": [[1] * len(row) for row in ids],
            "x": numbers.normal(size=(60, 2, 3)),
            "y": numbers.normal(size=60),
            "label": numbers.integers(0, 2, 60).astype(np.int8),
            "text": list(map(str, ids)),
            "is_odd": [len(row) % 2 == 1 for row in ids],
        }
    )
    return datasets.concatenate_datasets([table.shard(chunks, i) for i in range(chunks)])


ARRANGEMENTS = {
    "whole": lambda table: table,
    "shuffled": lambda table: table.shuffle(0).select(range(5, 50)),
    "split": lambda table: table.train_test_split(0.2, seed=0)["train"],
    "nested": lambda table: data.ConcatDataset([data.Subset(table, [9, 4]), table.shuffle(1)]),
}


@pytest.mark.parametrize("chunks", [1, 12])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_a_hugging_face_dataset(arrangement, chunks):
    table = hub_table(chunks).with_format("torch", ["x", "y", "label", "text", "is_odd"])
    assert compare_with_torch(lambda: ARRANGEMENTS[arrangement](table)).startswith("Native")


def padding(side="right", **options):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "[PAD]": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", padding_side=side
    )
    return transformers.DataCollatorWithPadding(tokenizer, **options)


@pytest.mark.parametrize("form", ["torch", None])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_padding(arrangement, form):
    collators = padding(), padding("left", pad_to_multiple_of=8)
    collators += (padding(padding="max_length", max_length=16),)
    for collator, dropped in zip(collators, ([], ["attention_mask"], ["label"]), strict=True):
        table = hub_table(3).remove_columns(["text", *dropped]).with_format(form)
        said = compare_with_torch(lambda: ARRANGEMENTS[arrangement](table), collate_fn=collator)  # noqa: B023
        assert said.startswith("Native")


class Encodings(Pairs):
    def __getitem__(self, i):
        return {**{key: torch.tensor(rows[i]) for key, rows in self.x.items()}, "label": self.y[i]}


def test_collators_on_other_rows():
    import transformers

    columns = hub_table().to_dict()
    own = Encodings({"input_ids": columns["input_ids"]}, columns["label"])
    assert compare_with_torch(lambda: own, collate_fn=padding()).startswith("Native")
    table = hub_table().remove_columns(["input_ids", "attention_mask"])
    said = compare_with_torch(lambda: table, collate_fn=transformers.default_data_collator)
    assert said.startswith("Native")


def test_a_hugging_face_dataset_that_changes_or_does_not_fit():
    def change(table, step):
        table.set_format("torch", ["y"] if step < 3 else ["label", "x"])

    for options in ({}, FORKED):
        make = lambda: hub_table().with_format("torch", ["x"])  # noqa: E731
        assert compare_with_torch(make, change, **options).startswith("Native")
    assert "different shapes" in compare_with_torch(lambda: hub_table().with_format("torch"))
    doubled = hub_table().with_transform(lambda rows: {"y": [2 * y for y in rows["y"]]})
    assert "has the format 'custom'" in compare_with_torch(lambda: doubled)
    gaps = hub_table().add_column("gap", [1] * 59 + [None]).with_format("torch", ["gap"])
    assert "the column 'gap' has 1 null value" in compare_with_torch(lambda: gaps)
    filled = gaps.filter(lambda row: row["gap"] == 1)
    assert compare_with_torch(lambda: filled).startswith("Native")


class Truncating(Pairs):
    def __getitem__(self, i):
        ids = torch.tensor(self.x[i]) if type(self.x) is list else self.x[i]["input_ids"]
        return {"input_ids": ids[:3] if len(ids) > 3 else ids}


def test_one_rows_length_is_not_taken_for_that_of_all():
    import datasets

    ids = [[7] * (9 if row == 4 else 2) for row in range(60)]
    for rows in (ids, datasets.Dataset.from_dict({"input_ids": ids}).with_format("torch")):
        compare_with_torch(lambda: Truncating(rows, ids), collate_fn=padding())  # noqa: B023
