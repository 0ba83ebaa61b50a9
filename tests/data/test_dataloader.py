"""`torchshim.DataLoader`, with torch's as the oracle."""

import copy
import gc
import inspect
import itertools
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import SAMPLINGS, PythonRows, loader_of, plain, random_dataset, seed_all, set_epoch
from random_runs import Augmented
from support import needs_gpu, resident_mib, run_python
from torch.utils import data

import torchshim as ts


def run_of(loader, lengths=(None, None)):
    """The batches of a loop that draws from the generators too, and may leave an epoch early."""
    generators = [torch.default_generator, getattr(loader.sampler, "generator", None)]
    events = []

    def draw():
        events.extend(int(torch.randint(2**40, (), generator=g)) for g in generators)

    for epoch, length in enumerate(lengths):
        set_epoch(loader, epoch)
        batches = iter(loader)
        draw()
        for batch in itertools.islice(batches, length):
            events.append(plain(batch))
            draw()
        draw()
    return events, len(loader), torch.get_rng_state().tolist()


def assert_same_run(make, lengths=(None, None), native=True):
    runs = []
    for cls in (data.DataLoader, ts.DataLoader):
        seed_all(5)
        runs.append(run_of(loader := make(cls), lengths))
    assert runs[0] == runs[1] and loader.native == native


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(1, 70),
    batch_size=st.sampled_from([None, 1, 2, 5, 8, 32, 100]),
    drop_last=st.booleans(),
    lengths=st.lists(st.none() | st.integers(0, 9), min_size=2, max_size=3),
)
def test_any_nesting_gives_torchs_run(sampling, seed, rows, batch_size, drop_last, lengths):
    dataset = random_dataset(seed, rows)
    is_batched = batch_size is not None or "batch_sampler" in SAMPLINGS[sampling](dataset, rows)
    assert_same_run(
        lambda cls: loader_of(cls, dataset, sampling, batch_size, drop_last), lengths, is_batched
    )


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_python_dataset_gives_torchs_run(sampling):
    assert_same_run(lambda cls: loader_of(cls, PythonRows(21), sampling), (None, 2, None), False)


@pytest.mark.isolated
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("native", [True, False])
def test_workers_move_the_generators_as_torchs_do(native, persistent):
    dataset = data.TensorDataset(torch.arange(37)) if native else PythonRows(37)
    options = dict(num_workers=2, persistent_workers=persistent, multiprocessing_context="fork")
    for sampling in ("shuffle", "generator", "shared replacement", "lazy", "buckets"):
        assert_same_run(
            lambda cls: loader_of(cls, dataset, sampling, **options),  # noqa: B023
            (None, 7, 0, None),
            native,
        )


@pytest.mark.parametrize("sampling", ["shuffle", "generator", "distributed", "replacement"])
def test_many_jobs_of_batches(sampling):
    dataset = data.random_split(data.TensorDataset(torch.arange(9000)), [0.9, 0.1])[0]
    assert_same_run(lambda cls: loader_of(cls, dataset, sampling, 7))


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 624, 625, 626, 10_007])
def test_the_native_shuffle_is_randperm(rows):
    # A loader would hide a wrong one, since it then uses torch's.
    from torchshim.data.dropin.known_samplers import _shuffled

    ours, theirs = (torch.Generator().manual_seed(rows) for _ in range(2))
    for _ in range(3):
        assert _shuffled(rows, ours).tolist() == torch.randperm(rows, generator=theirs).tolist()
    assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.isolated
def test_a_patched_sampler_class_is_followed():
    list(ts.DataLoader(torch.arange(20), 4, True))
    data.RandomSampler.__iter__ = lambda sampler: iter(range(len(sampler))[::-1])
    assert_same_run(lambda cls: cls(torch.arange(20), 4, True))


@pytest.mark.isolated
def test_a_torch_that_shuffles_in_another_way_is_followed():
    shuffle = torch.randperm
    torch.randperm = lambda *given, **named: shuffle(*given, **named).flip(0)
    assert_same_run(lambda cls: cls(torch.arange(20), 4, True))


def test_lists_of_indices_as_the_samples():
    dataset = data.Subset(data.TensorDataset(torch.randn(30, 2), torch.arange(30)), range(3, 30))
    assert_same_run(
        lambda cls: cls(
            dataset, None, sampler=data.BatchSampler(data.RandomSampler(dataset), 4, False)
        )
    )


class Doubled(data.TensorDataset):
    def __getitem__(self, row):
        return 2 * self.tensors[0][row]


class Named(data.TensorDataset):
    name = "a subclass that reads as its base does"


class Stream(data.IterableDataset):
    def __len__(self):
        return 9

    def __iter__(self):
        return iter(torch.randperm(9))


def test_what_default_collation_treats_specially_is_left_to_it():
    x = torch.arange(9)
    others = [
        data.TensorDataset(torch.ones(9, requires_grad=True)),
        data.ConcatDataset([x, x.float()]),
        data.StackDataset(x, list("abcdefghi")),
        data.Subset(x, [True, True]),
        data.Subset(x, torch.tensor([[1], [2]])),
        data.ConcatDataset([data.StackDataset(a=x, b=-x), data.StackDataset(b=-x, a=x)]),
        np.array(list("abc")).tolist(),
    ]
    for dataset in others:
        assert_same_run(lambda cls: cls(dataset, 4, True), native=False)  # noqa: B023
    assert_same_run(lambda cls: cls(Stream(), 4), native=False)
    assert_same_run(lambda cls: cls(x, 4, collate_fn=sum), native=False)
    assert_same_run(lambda cls: cls(data.Subset(Doubled(x), [1, 2]), 4))
    assert_same_run(lambda cls: cls(Named(x), 4, collate_fn=data.default_collate))


def test_lazy_columns_of_several_parts():
    values = torch.randn(20, 2, dtype=torch.complex64).conj()
    dataset = data.Subset(data.ConcatDataset(values.split([7, 0, 12, 1])), range(19, 1, -1))
    assert_same_run(lambda cls: cls(dataset, 4, True))


def test_no_row_goes_through_python(monkeypatch):
    whole = data.TensorDataset(torch.arange(50))
    dataset = data.StackDataset(a=data.ConcatDataset(data.random_split(whole, [20, 30])))
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    monkeypatch.setattr(data.RandomSampler, "__len__", None)
    for loader in (ts.DataLoader(dataset, 8, True), ts.make_data_loader(dataset, 8)):
        assert sorted(row for batch in loader for row in batch["a"][0].tolist()) == [*range(50)]


@pytest.mark.parametrize(
    "indices", [[0, 99], [0, -99], [0, 1.5], [0, "a"], [], [2**70], [True, False], [[0, 1], [2, 3]]]
)
def test_odd_indices_give_torchs_result_or_error(indices):
    def outcomes(cls):
        batches = iter(cls(data.TensorDataset(torch.arange(5)), batch_sampler=[[1], indices, [2]]))
        for _ in range(3):
            try:
                yield plain(next(batches))
            except Exception as error:
                yield type(error), str(error)

    assert list(outcomes(ts.DataLoader)) == list(outcomes(data.DataLoader))


def test_a_wrong_index_fails_only_its_own_batch():
    batches = iter(ts.DataLoader(torch.arange(5), 2, sampler=data.SequentialSampler(range(8))))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(IndexError, match="index 5"):
        next(batches)


def test_changes_to_the_dataset_are_seen_as_torch_sees_them():
    def seen(cls):
        seed_all(0)
        labels = torch.arange(12)
        inner = data.TensorDataset(labels)
        subset = data.Subset(inner, list(range(12)))
        loader = cls(subset, 3, True)
        changes = [
            subset.indices.reverse,
            subset.indices.pop,
            lambda: labels.set_(labels * 2),
            lambda: labels.resize_(4000).copy_(torch.arange(4000)),
            lambda: setattr(inner, "tensors", (labels, -labels)),
            lambda: setattr(subset, "dataset", Doubled(labels)),
        ]
        for change in changes:
            for batch in loader:
                yield plain(batch)
                labels[::2] += 1
            change()
        yield from map(plain, loader)

    assert list(seen(ts.DataLoader)) == list(seen(data.DataLoader))


def write_through_numpy(loader, inner):
    inner.tensors[0].numpy()[:] += 1


def step_a_fused_optimizer(loader, inner):
    parameter = torch.nn.Parameter(inner.tensors[0])
    parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam([parameter], 1.0, fused=True).step()


def reverse_inner_indices(loader, inner):
    getattr(loader.dataset, "datasets", [loader.dataset])[0].indices[:] = range(299, 149, -1)


MID_PASS_CHANGES = {
    "numpy": write_through_numpy,
    "fused": step_a_fused_optimizer,
    "indices": reverse_inner_indices,
    "memory": lambda loader, inner: inner.tensors[0].set_(inner.tensors[0] * 2),
    "data": lambda loader, inner: setattr(inner.tensors[0], "data", inner.tensors[0].double()),
    "gradients": lambda loader, inner: inner.tensors[0].requires_grad_(),
    "tensors": lambda loader, inner: setattr(inner, "tensors", (-inner.tensors[0],)),
    "batch size": lambda loader, inner: setattr(loader.batch_sampler, "batch_size", 7),
    "sampler": lambda loader, inner: getattr(loader.sampler, "indices", []).reverse(),
}


@pytest.mark.parametrize("change", MID_PASS_CHANGES)
@pytest.mark.parametrize("sampling", ["shuffle", "subset", "in order"])
@pytest.mark.parametrize("shape", ["split", "array split", "joined"])
def test_a_change_within_a_pass_shows_when_it_does_in_torch(change, sampling, shape):
    def seen(cls, drop_last):
        seed_all(0)
        inner = data.TensorDataset(torch.arange(300.0))
        dataset = data.Subset(inner, np.arange(150) if shape == "array split" else [*range(150)])
        dataset = dataset + data.Subset(inner, [1, 2]) if shape == "joined" else dataset
        loader = loader_of(cls, dataset, sampling, 4, drop_last)
        for step, batch in enumerate(itertools.chain(loader, loader)):
            yield plain(batch)
            if step in (5, 11):
                MID_PASS_CHANGES[change](loader, inner)

    for drop_last in (False, True):
        assert list(seen(ts.DataLoader, drop_last)) == list(seen(data.DataLoader, drop_last))


@pytest.mark.isolated
@pytest.mark.parametrize("dataset", [torch.arange(9000), range(9000)], ids=["native", "python"])
def test_threads_share_a_pass_while_one_saves_states(dataset):
    sys.setswitchinterval(1e-5)
    batches = iter(loader := ts.DataLoader(dataset, 3, True))
    with ThreadPoolExecutor(3) as pool:
        shares = [pool.submit(list, batches) for _ in range(3)]
        while not all(share.done() for share in shares):
            loader.state_dict()
    rows = torch.cat([batch for share in shares for batch in share.result()])
    assert sorted(rows.tolist()) == list(range(9000))


@pytest.mark.isolated
def test_spawned_workers_resume_with_their_augmentations():
    def make():
        return ts.DataLoader(Augmented(), 4, num_workers=1, multiprocessing_context="spawn")

    next(batches := iter(loader := make()))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == plain(list(batches))


@pytest.mark.isolated
def test_dropping_a_loader_ends_its_workers_at_once():
    gc.disable()
    options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    loader = ts.DataLoader(PythonRows(9), 2, True, **options)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    del loader
    assert not multiprocessing.active_children()


def test_it_is_torchs_class():
    ours, theirs = (
        inspect.signature(c.__init__).parameters for c in (ts.DataLoader, data.DataLoader)
    )
    described = [[(p.name, p.kind, p.default) for p in each.values()] for each in (ours, theirs)]
    assert described[0][:-1] == described[1]
    dataset = data.TensorDataset(torch.ones(5))
    loader = ts.DataLoader[int](dataset, 2)
    assert isinstance(loader, data.DataLoader) and len(iter(loader)) == 3
    assert loader.dataset is dataset and loader.collate_fn is data.default_collate
    assert len(list(zip(loader, loader, strict=True))) == 3
    with pytest.raises(ValueError, match="mutually exclusive"):
        ts.DataLoader(dataset, shuffle=True, sampler=[0])
    with pytest.raises(TypeError, match="transform"):
        ts.DataLoader(dataset, transform=1)


def test_a_subclass_keeps_its_iterator_and_the_profiler_its_marks():
    class Counting(ts.DataLoader):
        def _get_iterator(self):
            opened.append(True)
            return super()._get_iterator()

    opened = []
    with torch.profiler.profile() as profile:
        assert len(list(Counting(torch.ones(4), 2))) == 2
    assert opened and any("enumerate(DataLoader)" in event.name for event in profile.events())


def test_a_subclass_for_torchs_loader_keeps_its_own_attributes():
    def subclass_of(cls):
        class Doubling(cls):
            def __init__(self, dataset):
                self._cache, self.native = [], "its own"
                super().__init__(dataset, 2)
                self.transform = lambda batch: 2 * batch

            def __iter__(self):
                return map(self.transform, super().__iter__())

        return Doubling

    class WithAMethod(ts.DataLoader):
        def native(self):
            return "its own"

    assert_same_run(lambda cls: subclass_of(cls)(torch.arange(5)), native="its own")
    assert WithAMethod(torch.arange(5)).native() == "its own"


@pytest.mark.isolated
@pytest.mark.parametrize("dataset", [torch.arange(6), list(range(6))], ids=["native", "python"])
def test_what_programs_do_behind_torchs_back(dataset):
    loader = ts.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    next(batches)
    batches._shutdown_workers()
    assert batches._num_yielded == 1 and not multiprocessing.active_children()
    object.__setattr__(loader, "dataset", -torch.arange(6))
    assert next(iter(loader)).tolist() == [0, -1]


def test_naming_the_class_is_what_imports_torch():
    run_python("""
        import sys, torchshim
        assert "DataLoader" in dir(torchshim) and "torch" not in sys.modules
        from torchshim import DataLoader
    """)


@pytest.mark.isolated
@pytest.mark.parametrize("dataset", [torch.arange(6), list(range(6))], ids=["native", "python"])
def test_the_transform_runs_once_in_the_loops_process(dataset):
    loader = ts.DataLoader(dataset, 3, num_workers=1, transform=lambda x: (x.tolist(), os.getpid()))
    expected = [([0, 1, 2], os.getpid()), ([3, 4, 5], os.getpid())]
    assert list(loader) == expected
    for cls in (data.DataLoader, ts.DataLoader):
        assert list(cls(loader.dataset, 3, collate_fn=loader.collate_fn)) == expected
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ts.DataLoader(dataset, transform=lambda _: next(iter(()))))


def test_pickles_and_copies_go_on_as_the_original():
    dataset = data.Subset(ts.TensorDataset(np.arange(30)), range(20))
    loader = loader_of(ts.DataLoader, dataset, "generator", transform=torch.stack)
    list(loader)
    copies = [pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)]
    expected = plain(list(loader))
    assert all(other.native and plain(list(other)) == expected for other in copies)


def test_kept_batches_are_never_overwritten():
    values = torch.arange(40_000.0)
    loader = ts.DataLoader(values, 10)
    kept = [batch[2:] for batch in loader]
    for batch in itertools.chain(loader, loader):
        batch.zero_()
    assert torch.equal(torch.stack(kept), torch.arange(40_000.0).view(-1, 10)[:, 2:])


@pytest.mark.isolated
@pytest.mark.memory
@pytest.mark.parametrize("sampling", ["shuffle", "buckets"])
def test_memory_is_level_over_epochs(sampling):
    dataset = data.random_split(data.TensorDataset(torch.ones(20_000, 64)), [0.5, 0.5])[0]
    loader, levels = loader_of(ts.DataLoader, dataset, sampling, 64), []
    for epochs in (50, 500):
        for _ in range(epochs):
            sum(1 for _ in loader)
        levels.append(resident_mib())
    assert levels[1] < levels[0] + 10


@pytest.mark.isolated
@pytest.mark.memory
def test_memory_is_level_as_the_batch_size_grows():
    loader = ts.DataLoader(torch.ones(1000, 3, 64, 64), 4)
    before = resident_mib()
    for _ in range(120):
        loader.batch_sampler.batch_size += 1
        sum(1 for _ in loader)
    assert resident_mib() < before + 40


def test_a_sampler_with_weights_on_another_device_draws_from_that_devices_generator(monkeypatch):
    """The weights are on `meta`, and a second CPU generator plays that device's."""
    generator, multinomial = torch.Generator(), torch.multinomial

    def draw(weights, *args, generator=None, own=generator):
        assert generator is None
        return multinomial(torch.ones(len(weights)), *args, generator=own)

    def run(cls):
        generator.manual_seed(0)
        sampler = data.WeightedRandomSampler(torch.ones(30, device="meta"), 30)
        return plain(list(cls(torch.arange(30), 4, sampler=sampler)))

    monkeypatch.setattr(torch, "multinomial", draw)
    assert run(ts.DataLoader) == run(data.DataLoader)


@needs_gpu
def test_gpu_columns_and_pinning():
    x = torch.randn(30, 5)
    assert all(batch.is_pinned() for batch in ts.DataLoader(x, 4, pin_memory=True))
    dataset = data.ConcatDataset(x.cuda().split(7))
    assert_same_run(lambda cls: cls(dataset, 4, True))
