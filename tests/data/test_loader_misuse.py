"""Subclasses, interruptions and other uses that the loader was not made for."""

import signal
import threading

import numpy as np
import pytest
import torch
from loading import is_loop_waiting
from support import wait_until

import torchshim as ts

pytestmark = pytest.mark.isolated


class Repeated(ts.TensorDataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return (super().__getitem__(index % super().__len__())[0] * 100,)


def test_a_subclass_of_the_dataset_is_read_through_its_overrides():
    loader = ts.make_data_loader(Repeated(torch.arange(3)), 4, shuffle=False)
    assert [rows.tolist() for (rows,) in loader] == [[0, 100, 200, 0], [100, 200]]


def test_a_length_that_changes_later_cannot_reach_past_the_columns():
    class Growing(ts.TensorDataset):
        pass

    loader = ts.make_data_loader(Growing(np.arange(4)), 2)
    Growing.__len__ = lambda self: 10**6
    loader.sampler.reset(10**6)
    with pytest.raises(ValueError, match="the dataset has 4"):
        iter(loader)


def test_a_sampler_with_an_order_of_its_own_is_refused():
    class Backwards(ts.ElasticSampler):
        def __iter__(self):
            return reversed(range(self.size))

    with pytest.raises(TypeError, match="Backwards"):
        ts.DistributedRandomTensorDataLoader(range(4), Backwards(4))


def test_initializing_twice_changes_nothing():
    dataset, sampler = ts.TensorDataset(np.arange(6)), ts.ElasticSampler(6, shuffle=False)
    loader = ts.DistributedRandomTensorDataLoader(dataset, sampler)
    for handle, arguments in [
        (dataset, [np.ones(9)]),
        (sampler, [6, 3, 2]),
        (loader, [range(6), sampler]),
    ]:
        with pytest.raises(TypeError, match="initialized already"):
            handle.__init__(*arguments)
    assert (len(dataset), sampler.rank) == (6, 0)
    assert [rows.item() for (rows,) in loader] == list(range(6))


def test_closing_an_alias_leaves_the_pass():
    loader = ts.make_data_loader(range(3), 1, collate_fn=list, shuffle=False)
    batches = iter(loader)
    type(loader).cast(loader).close()
    assert list(batches) == [[0], [1], [2]]


def test_a_misspelt_option_and_a_missing_rank_are_not_silent():
    with pytest.raises(AttributeError, match="num_workers"):
        ts.DataLoaderOptions().num_workers = 3
    with pytest.warns(UserWarning, match="using rank 0"):
        ts.make_data_loader(range(4), 1, num_replicas=2)
    with pytest.raises(TypeError, match="rank"):
        ts.make_data_loader(range(4), 1, num_replicas=2, rank="")


def test_columns_that_cannot_be_batched():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    for column in (nested, ts.Tensor(nested), torch.eye(2).to_sparse_csr()):
        with pytest.raises(TypeError, match="nested|to_dense"):
            ts.TensorDataset(column)
    assert repr(ts.Tensor(nested)).startswith("<Tensor at 0x")
    for shape in [(2**40, 2**22), (1, 2**61 - 1)]:
        with pytest.raises(ValueError, match="at most 16 TiB"):
            ts.make_data_loader(ts.TensorDataset(torch.ones(1).double().expand(shape)), 2**40)


def test_an_error_in_a_tensor_subclass_comes_back_as_itself():
    masked = torch.masked.masked_tensor(torch.ones(2), torch.ones(2, dtype=torch.bool))
    with pytest.raises(TypeError, match="index_select"):
        list(ts.make_data_loader(ts.TensorDataset(masked), 1))


def test_the_dataset_and_its_loader_agree_after_a_column_is_rebound():
    column = torch.ones(1)
    dataset = ts.TensorDataset(column)
    column.set_(torch.zeros(1))
    assert dataset[0][0] == next(iter(ts.make_data_loader(dataset, 1)))[0] == 1


def test_the_mask_does_not_take_examples_for_columns():
    for collate_fn in (None, list, lambda examples: examples):
        loader = ts.make_data_loader("abc", 2, shuffle=False, with_mask=True, collate_fn=collate_fn)
        assert [(texts, mask.tolist()) for texts, mask in loader] == [
            (["a", "b"], [True, True]),
            (["c"], [True]),
        ]


def test_a_worker_cannot_take_batches_from_its_own_pass():
    started = threading.Event()

    def collate(rows):
        started.wait()
        return next(batches)

    batches = iter(ts.make_data_loader(range(1), 1, workers=1, collate_fn=collate))
    started.set()
    with pytest.raises(ValueError, match="cannot use the loader"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pass_goes_on_after_ctrl_c_with_the_same_batch(workers):
    interrupted = set()

    def collate(rows):
        if rows[0] not in interrupted:
            interrupted.add(rows[0])
            wait_until(lambda: not workers or is_loop_waiting())
            signal.raise_signal(signal.SIGINT)
        return rows

    def interrupt(number, frame):
        if frame.f_code.co_name in ("collate", "_fetch"):  # and not in this test's own lines
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    loader = ts.make_data_loader(range(6), 2, workers=workers, collate_fn=collate, shuffle=False)
    batches, seen, interruptions = iter(loader), [], 0
    while loader.sampler.epoch == 0:
        try:
            seen.append(next(batches))
        except KeyboardInterrupt:
            interruptions += 1
    assert seen == [[0, 1], [2, 3], [4, 5]] and interruptions > 0
