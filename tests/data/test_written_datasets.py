"""Datasets that have code of their own, with torch's loader as the oracle."""

import collections
import enum
import functools
import gc
import io
import multiprocessing
import random
import sys
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from loading import compare_with_torch, plain
from random_datasets import written_class
from support import line_of, run_python
from torch.utils import data
from written import Pairs

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 40
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
Sample = collections.namedtuple("Sample", "x y")
Split = enum.Enum("Split", "TRAIN TEST")
OFFSET = 1


def held():
    numbers = np.random.default_rng(0)
    x, y = numbers.normal(size=(ROWS + 9, 6)), numbers.integers(0, 5, ROWS + 9)
    frame = pd.DataFrame(x[:, :3], columns=list("abc")).assign(label=y, name=[f"n{k}" for k in y])
    return {
        "x": x,
        "y": y,
        "t": torch.tensor(x, dtype=torch.float32),
        "frame": frame,
        "lists": x.tolist(),
        "labels": y.tolist(),
        "scale": 2.0,
        "mean": x.mean(0),
        "pairs": list(zip(x.tolist(), frame.name, strict=True)),
        "records": [{"x": row, "y": int(label)} for row, label in zip(x, y, strict=True)],
        "objects": [types.SimpleNamespace(ids=[k, 1]) for k in y.tolist()],
        "columns": {"ids": np.abs(x * 9).astype(int).tolist(), "y": y},
        "codes": {f"n{k}": k for k in range(5)},
        "text": "a quick fox " * 5,
        "log": [],
        "letters": {letter: code for code, letter in enumerate(sorted(set("a quick fox")))},
        "split": Split.TRAIN,
        "inner": data.TensorDataset(torch.tensor(x), torch.tensor(y)),
        "bytes": numbers.integers(0, 256, (ROWS, 12, 10, 3), np.uint8),
        "nothing": None,
    }


class Reading(data.Dataset):
    """Its rows are what a function makes of it and the index."""

    def __init__(self, read):
        vars(self).update(held(), read=read)

    def __len__(self):
        return ROWS

    def __getitem__(self, i):
        return self.read(self, i)

    @property
    def doubled(self):
        return 2 * self.scale

    @staticmethod
    def shifted(value, by=OFFSET):
        return value + by


def standardized(d, i):
    if torch.is_tensor(i):
        i = i.tolist()
    if not 0 <= i < len(d):
        raise IndexError(i)
    x = d.x[i].astype(np.float32)
    x -= d.mean
    x /= d.doubled
    return torch.from_numpy(x).unsqueeze(0), d.shifted(d.y[i])


def tokens(d, i):
    chunk = torch.from_numpy(d.y[i : i + 9].astype(np.int64))
    return chunk[:-1], chunk[1:]


def characters(d, i):
    codes = [d.letters[letter] for letter in d.text[i : i + 9]]
    return torch.tensor(codes[:-1]), torch.tensor(codes[1:])


def encodings(d, i):
    item = {key: torch.tensor(values[i]) for key, values in d.columns.items()}
    item["labels"] = torch.tensor(d.labels[i], dtype=torch.float32)
    return item


def one_hot(d, i):
    label = torch.zeros(5)
    label[d.labels[i]] = 1
    return label


def of_a_row(d, i):
    row = d.frame.iloc[i]
    return row[["c", "a"]].values.astype("float32"), int(row.label), d.codes[row["name"]]


NATIVE = {
    "plain": lambda d, i: (d.x[i], d.t[i], d.y[i], d.labels[i], i),
    "converted": lambda d, i: (torch.tensor(d.x[i], dtype=torch.float32), torch.tensor(d.y[i])),
    "legacy": lambda d, i: (torch.FloatTensor(d.lists[i]), torch.LongTensor([d.labels[i]])),
    "standardized": standardized,
    "scaled by extremes": lambda d, i: (d.t[i] - d.t[i].min()) / (d.t[i].max() - d.t[i].min()),
    "pixels": lambda d, i: (torch.from_numpy(d.bytes[i]).permute(2, 0, 1) / 255 - 0.5) * 2,
    "containers": lambda d, i: {"a": Sample(d.x[i], [d.y[i], 1.5]), "b": (d.t[i], "text")},
    "ordered": lambda d, i: collections.OrderedDict(b=d.x[i], a=d.pairs[i][1]),
    "the same twice": lambda d, i: (d.t[i] * 2, d.t[i], d.t[i], d.t[i][:2]),
    "series": lambda d, i: (d.t[i : i + 5], d.t[i + 5, -1:], d.x[i // 4 : i // 4 + 2, i % 4]),
    "tokens": tokens,
    "a window of a list": lambda d, i: torch.tensor(d.labels[i : i + 4]),
    "characters": characters,
    "encodings": encodings,
    "one-hot": one_hot,
    "records": lambda d, i: (d.records[i], d.pairs[i], torch.tensor(d.objects[i].ids)),
    "a row of a frame": of_a_row,
    "cells of a frame": lambda d, i: (d.frame.iloc[i, 0], d.frame.loc[i, "label"], d.frame.b[i]),
    "a window of a frame": lambda d, i: d.frame[["a", "label"]].iloc[i : i + 3].to_numpy(),
    "a wrapper": lambda d, i: d.inner[d.labels[i]] if d.split == Split.TRAIN else None,
    "a computed row": lambda d, i: ((d.frame[["a", "b"]].iloc[i] - 1) / 2).values,
    "from the end": lambda d, i: (d.x[i - 1], d.t[-i - 1], d.labels[i - 1]),
    "scattered": lambda d, i: torch.zeros(5).scatter_(0, torch.tensor(d.labels[i]), value=1),
    "joined": lambda d, i: torch.cat([d.t[i], torch.tensor([d.labels[i]])]),
}


@pytest.mark.parametrize("name", NATIVE)
def test_it_is_native_and_gives_torchs_batches(name):
    make = functools.partial(Reading, NATIVE[name])
    assert compare_with_torch(make).startswith("Native")
    assert compare_with_torch(lambda: data.random_split(make(), [30, 10])[0]).startswith("Native")
    joined = lambda: data.ConcatDataset([data.Subset(make(), [7, 3]), make()])  # noqa: E731
    assert compare_with_torch(joined).startswith("Native")


def rows_read_in_python(loader):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_name)))
    try:
        batches = list(loader)
    finally:
        sys.setprofile(None)
    return calls.count(("call", "__getitem__")), batches


@pytest.mark.parametrize("name", NATIVE)
def test_no_row_goes_through_python_in_either_loader(name):
    dataset = Reading(NATIVE[name])
    expected = plain(list(data.DataLoader(dataset, 8)))
    for loader in (ts.DataLoader(dataset, 8), ts.make_data_loader(dataset, 8, shuffle=False)):
        count, batches = rows_read_in_python(loader)
        assert (count, plain(batches)) == (0, expected)
    assert rows_read_in_python(data.DataLoader(dataset, 8))[0] >= ROWS


def test_each_field_has_memory_of_its_own():
    def read(d, i):
        x = d.t[i] * 2
        return x, x, x[:3], x.view(2, 3), d.t[i], d.t[i]

    dataset = Reading(read)
    loader, before = ts.DataLoader(dataset, 8), dataset.t.clone()
    first, *others = next(iter(loader))
    expected = plain(others)
    first.zero_()
    assert loader.native and plain(others) == expected and torch.equal(dataset.t, before)
    assert all(each.is_contiguous() and each._base is None for each in (first, *others))


def rare_branch(d, i):
    if d.y[i] > 99:  # blamed
        return d.x[0]
    return d.x[i]


def counter(d, i):
    d.scale += 1  # blamed
    return d.x[i] * d.scale


def logger(d, i):
    d.log.append(i)  # blamed
    return len(d.log)


def writer(d, i):
    x = torch.from_numpy(d.x[i]).double()
    x /= 2  # blamed
    return x


def through_a_view(d, i):
    x = d.t[i].clone()
    part = x[:2]
    part += 1
    return x  # blamed


def into_an_expanded_row(d, i):
    x = d.t[i].clone().expand(2, -1)
    x[0, 0] = 1  # blamed
    return x


def noisy(d, i):
    return d.x[i] + random.random()  # blamed


def past_the_end(d, i):
    return d.x[i : i + 11]  # blamed


def logarithm(d, i):
    return np.log(d.x[i] ** 2)  # blamed


def sized_by_a_label(d, i):
    return len(torch.Tensor(d.labels[i]))  # blamed


def from_a_file(d, i):
    return io.BytesIO(b"1").read(i)  # blamed


def with_a_global(d, i):
    if d.nothing:
        global OFFSET  # blamed
    OFFSET = 1
    return d.x[i]


REFUSED = {
    rare_branch: "branches on the row. Compute the result",
    counter: "a side effect. Keep counters",
    logger: "`append` changes something",
    writer: "writes to the dataset's own memory. Write `x = x + y`",
    through_a_view: "after writing to another view",
    into_an_expanded_row: "a view that repeats numbers",
    noisy: "draws random numbers for each row. Draw for a whole batch",
    past_the_end: "a window reaches past the end of the data for some rows. Make __len__",
    logarithm: "it calls log on a value of the row. Do that once",
    sized_by_a_label: "takes a number for a size",
    from_a_file: "BytesIO",
    with_a_global: "may set a variable outside",
}


@pytest.mark.parametrize("read", REFUSED)
def test_unsafe_code_runs_as_in_torch_and_its_line_is_named(read):
    said = compare_with_torch(functools.partial(Reading, read))
    assert said.startswith(f"Not native because of {__file__}:{line_of(read, '# blamed')} (`")
    assert REFUSED[read] in said


def test_other_explanations():
    dataset = Reading(NATIVE["plain"])
    said = ts.DataLoader(dataset, 4, collate_fn=plain).explain()
    assert (
        f"loading.py:{plain.__code__.co_firstlineno} " in said and "its collate_fn, plain" in said
    )
    assert "batch_size=None" in ts.DataLoader(dataset, None).explain()
    assert "a list of separate rows" in ts.DataLoader([1, 2], 2).explain()
    assert ts.DataLoader(torch.arange(3)).explain() == (
        "Native: whole batches are gathered from the dataset's arrays, as each is asked for."
    )


def test_an_explanation_is_plain_text(tmp_path):
    dataset = written_class(tmp_path / "odd.py", ["return input('\x1b[2J')"])()
    dataset.rows = 3
    assert "`return input('\\x1b[2J')`" in ts.DataLoader(dataset).explain()


def test_code_without_its_source_is_not_translated(tmp_path):
    namespace = {}
    exec("def read(d, i): return d.x[i]", namespace)
    assert "cannot be read" in compare_with_torch(lambda: Reading(namespace["read"]))
    dataset = written_class(path := tmp_path / "edited.py", ["return i * 2 if i != 3 else 0"])()
    dataset.rows = ROWS
    path.write_text(path.read_text().replace(" if i != 3 else 0", ""))
    assert "not the code that its file now holds" in compare_with_torch(lambda: dataset)


class Forwarding(Pairs):
    """Torch finds the inner dataset's `__getitems__` through it, and never calls `__getitem__`."""

    def __getattr__(self, name):
        return getattr(self.x, name)


class Private(Pairs):
    __factor = 3

    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x * self.__factor, y


def test_the_class_is_read_as_python_reads_it():
    inner = data.Subset(torch.arange(ROWS), range(ROWS))
    assert "__getitems__" in compare_with_torch(lambda: Forwarding(inner, np.arange(ROWS)))
    assert compare_with_torch(lambda: Private(np.arange(9), np.arange(9))).startswith("Native")


def test_a_method_that_appears_between_two_classes_is_followed():
    class Middle(Pairs):
        pass

    class Outer(Middle):
        def __getitem__(self, i):
            return super().__getitem__(i)

    loader = ts.DataLoader(Outer(np.arange(9), np.arange(9)), 9)
    assert loader.native
    Middle.__getitem__ = lambda self, i: -1
    assert next(iter(loader)).tolist() == [-1] * 9


ODD_ROWS = {
    "NaN to an integer": (lambda d, i: torch.tensor(d.x[i, 0], dtype=torch.long), "x", np.nan),
    "a huge integer": (lambda d, i: d.labels[i] * 3, "labels", 2**62),
    "a float among integers": (lambda d, i: torch.tensor(d.labels[i]), "labels", 0.5),
    "a missing label": (lambda d, i: d.labels[i], "labels", None),
    "a shorter list": (lambda d, i: torch.tensor(d.lists[i]), "lists", [1.0]),
    "an unused index": (lambda d, i: (d.x[d.y[i]], d.t[i])[1], "y", 999),
    "a negative index": (lambda d, i: d.x[d.y[i]], "y", -1),
    "too large for a byte": (lambda d, i: np.array(d.labels[i], np.uint8), "labels", 256),
    "rounded twice": (
        lambda d, i: torch.tensor(d.y[i], dtype=torch.float32),
        "y",
        2**60 + 2**36 + 1,
    ),
    "NaN in 16 bits": (lambda d, i: d.t[i].bfloat16(), "t", float("nan")),
    "too large in a list": (lambda d, i: np.array([d.y[i]], np.int8), "y", 300),
    "NaN in a column that is left out": (
        lambda d, i: d.frame[["a", "b"]].iloc[i].astype(int)["b"],
        "frame",
        np.nan,
    ),
    "a zero of either sign": (lambda d, i: d.x[i].max(), "x", [-0.0, 0.0, -0.0, -1, 0.0, -0.0]),
}


@pytest.mark.parametrize("name", ODD_ROWS)
def test_one_odd_row_gives_torchs_batch_or_error(name):
    read, attribute, value = ODD_ROWS[name]

    def make():
        rows = getattr(dataset := Reading(read), attribute)
        if attribute == "frame":
            rows.iloc[4, 0] = value
        else:
            rows[4] = value
        return dataset

    assert compare_with_torch(make).startswith("Native")


@pytest.mark.parametrize("convert", [list, np.array, np.int32, torch.tensor])
def test_the_code_sees_the_type_of_the_index(convert):
    make = functools.partial(Reading, lambda d, i: (i, i / 3, torch.is_tensor(i), d.x[i + 1]))
    indices = convert([5, 1, 30, 2, 9])
    assert compare_with_torch(lambda: data.Subset(make(), indices)).startswith("Native")
    compare_with_torch(make, sampler=indices)
    compare_with_torch(make, sampler=data.SubsetRandomSampler(indices), batch_size=2)


def everything(d, i):
    x = (d.t[i] - torch.from_numpy(d.mean).float()) * d.scale + OFFSET
    return x if d.nothing is None else d.nothing(x), d.y[i], d.frame.a[i], d.labels[i]


CHANGES = {
    "a number": lambda d: setattr(d, "scale", 3),
    "an array": lambda d: setattr(d, "y", d.y + 1),
    "an array's values": lambda d: d.y.fill(7),
    "a constant's values": lambda d: d.mean.fill(1),
    "a tensor's memory": lambda d: d.t.set_(d.t * 2),
    "a tensor's gradient": lambda d: d.t.requires_grad_(),
    "a list's values": lambda d: d.labels.reverse(),
    "a frame's column": lambda d: d.frame.__setitem__("a", d.frame.b),
    "a frame's cell": lambda d: d.frame.iloc.__setitem__((slice(None), 0), 1.0),
    "a random transform": lambda d: setattr(d, "nothing", torch.rand_like),
    "the class": lambda d: setattr(
        d, "__class__", type("Other", (Reading,), {"scale": property(lambda _: 5)})
    ),
    "a global": lambda d: globals().update(OFFSET=2),
    "the default dtype": lambda d: torch.set_default_dtype(torch.float64),
}


def changing(name):
    def make():
        globals().update(OFFSET=1)
        torch.set_default_dtype(torch.float32)
        return Reading(everything)

    return make, lambda dataset, step: step == 1 and CHANGES[name](dataset)


@pytest.mark.isolated
def test_a_change_shows_in_the_next_batch():
    for name in CHANGES:
        assert compare_with_torch(*changing(name)).startswith("Native"), name


@pytest.mark.isolated
@pytest.mark.parametrize("persistent", [False, True])
def test_with_workers_a_change_shows_when_they_start_again(persistent):
    for name in CHANGES.keys() - {"a tensor's gradient"}:
        said = compare_with_torch(*changing(name), **FORKED, persistent_workers=persistent)
        assert said.endswith("No worker process is started."), name


@pytest.mark.isolated
def test_workers_have_their_own_copy_of_plain_tensors_unless_it_is_shared():
    for share in (torch.clone, torch.Tensor.share_memory_):
        make = lambda: data.TensorDataset(share(torch.arange(ROWS)))  # noqa: B023, E731
        change = lambda dataset, step: step == 5 and dataset.tensors[0].neg_()  # noqa: E731
        compare_with_torch(make, change, **FORKED, persistent_workers=True)


@pytest.mark.isolated
def test_plain_tensors_that_are_too_large_to_copy_go_to_real_workers():
    from torchshim.data import dataset_snapshot

    make = lambda: data.TensorDataset(torch.arange(ROWS))  # noqa: E731
    next(batches := iter(loader := ts.DataLoader(make(), 4, True, **FORKED)))
    state, rest = loader.state_dict(), list(batches)

    dataset_snapshot.MAX_BYTES = 8
    change = lambda dataset, step: step == 2 and dataset.tensors[0].neg_()  # noqa: E731
    assert "too much to copy" in compare_with_torch(make, change, **FORKED)
    (loader := ts.DataLoader(make(), 4, True, **FORKED)).load_state_dict(state)
    torch.testing.assert_close(list(loader), rest)

    # Without a shuffle these batches depend on no generator, so a state sets none.
    state = ts.DataLoader(make(), 4, **FORKED).state_dict()
    torch.manual_seed(77)
    ts.DataLoader(make(), 4, **FORKED).load_state_dict(state)
    assert torch.initial_seed() == 77


def test_a_dataset_that_changes_at_every_step_is_not_translated_each_time(monkeypatch):
    from torchshim.data.translation import translate as module

    calls, translate = [], module.translate
    monkeypatch.setattr(module, "translate", lambda *given: calls.append(1) or translate(*given))
    change = lambda dataset, step: setattr(dataset, "scale", step + 0.5)  # noqa: E731
    compare_with_torch(lambda: Reading(everything), change, batch_size=1)
    assert len(calls) < 8


def scale_by_worker(worker):
    data.get_worker_info().dataset.scale = worker + 5


@pytest.mark.isolated
def test_real_workers_start_only_where_they_must():
    dataset = Reading(everything)
    next(batches := iter(ts.DataLoader(dataset, 4, **FORKED)))
    assert not multiprocessing.active_children() and len(list(batches)) == 9
    said = compare_with_torch(lambda: dataset, **FORKED, worker_init_fn=scale_by_worker)
    assert "in torch's worker processes because worker_init_fn" in said
    records = lambda: Reading(NATIVE["records"])  # noqa: E731
    change = lambda dataset, step: dataset.records[step]["x"].fill(0)  # noqa: E731
    assert "Python objects" in compare_with_torch(records, change, **FORKED)
    large = Pairs(np.zeros((ROWS, 2**23), np.uint8)[:, :2], np.arange(ROWS))
    assert "too much to copy" in compare_with_torch(lambda: large, **FORKED)


def with_a_handler(d, i):
    try:
        return d.x[d.y[i]]
    except IndexError:
        d.log.append(i)
        return d.x[random.randrange(ROWS)]


@pytest.mark.isolated
def test_an_odd_row_is_read_in_a_real_worker():
    (dataset := Reading(with_a_handler)).y[4] = 999
    compare_with_torch(lambda: dataset, **FORKED)
    next(iter(loader := ts.DataLoader(dataset, 8, **FORKED)))
    assert "some rows must be read in Python" in loader.explain() and not dataset.log


@pytest.mark.isolated
def test_persistent_workers_see_a_constant_in_shared_memory():
    def make():
        (dataset := Reading(lambda d, i: d.t[i] * d.scale)).scale = torch.ones(()).share_memory_()
        return dataset

    def change(dataset, step):
        return step == 5 and dataset.scale.fill_(3)

    assert "shared memory" in compare_with_torch(make, change, **FORKED, persistent_workers=True)


def test_numpy_may_be_set_to_raise():
    (dataset := Reading(lambda d, i: d.x[i].astype(np.float32))).x[4] = 1e300
    with np.errstate(all="raise"):
        assert "np.seterr" in compare_with_torch(lambda: dataset)


@pytest.mark.isolated
def test_an_error_comes_as_from_a_worker():
    for batch_size in (2, 2**16):
        sampler = [0] * batch_size + [999]
        loader = ts.DataLoader(Reading(NATIVE["plain"]), batch_size, sampler=sampler, **FORKED)
        with pytest.raises(IndexError, match="Caught IndexError in DataLoader worker process 1"):
            list(loader)


@pytest.mark.isolated
def test_a_batch_that_the_copy_cannot_give_is_refused_once_the_dataset_has_changed():
    for name in ("a number", "an array's values"):
        batches = iter(ts.DataLoader(dataset := Reading(everything), sampler=[-1], **FORKED))
        CHANGES[name](dataset)
        with pytest.raises(RuntimeError, match="the dataset has changed since"):
            next(batches)


@pytest.mark.isolated
def test_with_workers_a_large_batch_is_made_in_the_background():
    images = torch.rand(ROWS, 2**14)
    made, loader = threading.Event(), ts.DataLoader(Pairs(images, images[:, 0]), 8, **FORKED)
    is_done = lambda frame, event: (event, frame.f_code.co_name) == ("return", "gather")  # noqa: E731
    threading.setprofile(lambda frame, event, _: is_done(frame, event) and made.set())
    batches = iter(loader)
    for expected in images.split(8):
        assert made.wait(60)
        made.clear()
        assert torch.equal(next(batches)[0], expected)


def test_passes_at_once_keep_their_own_copies():
    dataset = Pairs(np.arange(ROWS), np.arange(ROWS))
    loader, passes = ts.DataLoader(dataset, ROWS, **FORKED), []
    for value in range(4):
        dataset.x.fill(value)
        passes = [*passes[-1:], iter(loader)]
    assert [next(each)[0][0] for each in passes] == [2, 3]


@pytest.mark.memory
def test_a_memmap_larger_than_the_memory_cap(tmp_path):
    (script := tmp_path / "tokens.py").write_text(
        """if True:
        import itertools, resource, sys
        import numpy as np, torch, torchshim

        class Tokens(torch.utils.data.Dataset):
            tokens = np.memmap(sys.argv[1], np.uint16, "r")
            def __len__(self):
                return (len(self.tokens) - 1) // 8192
            def __getitem__(self, i):
                chunk = torch.from_numpy(self.tokens[i * 8192 : i * 8192 + 257].astype(np.int64))
                return chunk[:-1], chunk[1:]

        list(torchshim.DataLoader(torch.zeros(64, 2**14), 32, True, num_workers=2))
        used = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmData" in line)
        resource.setrlimit(resource.RLIMIT_DATA, (used * 1024 + 2**28,) * 2)
        for workers in (0, 2):
            loader = torchshim.DataLoader(Tokens(), 64, True, num_workers=workers)
            print(loader.explain()[-20:], sum(len(x) for x, y in itertools.islice(loader, 20)))
        """
    )
    with open(tmp_path / "tokens.bin", "wb") as file:
        file.truncate(2**33)
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1))"
    output = run_python(code, script, tmp_path / "tokens.bin").stdout
    assert output.splitlines() == ["s each is asked for. 1280", " process is started. 1280"]


@pytest.mark.parametrize("options", [{}, FORKED], ids=["in the loop", "with workers"])
@pytest.mark.isolated
def test_a_dataset_is_freed_with_its_loader_and_needs_no_collector(options):
    gc.disable()
    for name, read in [*NATIVE.items(), *((read.__name__, read) for read in REFUSED)]:
        dataset = Reading(read)
        watched = [weakref.ref(each) for each in (dataset, dataset.x, dataset.t, dataset.bytes)]
        loader = ts.DataLoader(dataset, 8, **options)
        if "No worker" in loader.explain() or not options:
            next(iter(loader))
        del dataset, loader
        assert [each() is None for each in watched] == [True] * 4, name
