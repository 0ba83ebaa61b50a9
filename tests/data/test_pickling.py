import copy
import pickle

import numpy as np
import pytest
import torch
from loading import plain
from support import run_python

import torchshim as ts

duplicating = pytest.mark.parametrize(
    "duplicate", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy]
)


class Labelled(ts.TensorDataset):
    def __init__(self, label):
        super().__init__(np.arange(3))
        self.label = label


@duplicating
def test_datasets(duplicate):
    dataset = duplicate(ts.TensorDataset(a=np.arange(3), b=torch.ones(3), c=ts.Tensor(np.ones(3))))
    kinds = {name: type(part) for name, part in dataset[:2].items()}
    assert kinds == {"a": np.ndarray, "b": torch.Tensor, "c": ts.Tensor}
    assert duplicate(ts.TensorDataset.from_table({"x": [4, 5]}))[1] == {"x": torch.tensor(5)}
    labelled = duplicate(Labelled("kept"))
    assert (type(labelled), labelled.label, labelled[2]) == (Labelled, "kept", (2,))
    dataset.close()
    with pytest.raises(ts.ClosedError):
        duplicate(dataset)


@duplicating
def test_samplers_keep_their_epoch_and_cursor(duplicate):
    for sampler in (
        ts.DistributedRandomSampler(20_001, 2, 1, allow_duplicates=False),
        ts.ElasticSampler(20_001, 2, 1, seed=9, remainder="uneven"),
        ts.ElasticSampler(20_001, weights=np.arange(20_001) / 7),
    ):
        sampler.set_epoch(3)
        sampler.next(5000)
        list(sampler)
        other = duplicate(sampler)
        assert repr(other) == repr(sampler) and list(other) == list(sampler)
        assert other.next(9) == sampler.next(9)


@duplicating
@pytest.mark.parametrize("dataset", [torch.arange(30), range(30)], ids=["native", "python"])
@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_go_on_with_their_next_pass(duplicate, dataset, workers):
    options = dict(workers=workers, with_mask=True, num_replicas=4, rank=3, transform=list)
    loader = ts.make_data_loader(dataset, 3, **options)
    list(loader)
    assert plain(list(duplicate(loader))) == plain(list(loader))
    loader.load_state_dict({**loader.state_dict(), "position": 12})
    other = duplicate(loader)
    assert repr(other.options) == repr(loader.options) and plain(list(other)) == plain(list(loader))


def test_our_dataset_and_sampler_with_torchs_spawned_workers():
    run_python("""
        import numpy as np, torch, torchshim as ts
        dataset, sampler = ts.TensorDataset(x=np.arange(9)), ts.ElasticSampler(9)
        loader = torch.utils.data.DataLoader(
            dataset, 4, sampler=sampler, num_workers=1, multiprocessing_context="spawn"
        )
        assert [row for batch in loader for row in batch["x"].tolist()] == list(sampler)
    """)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
@pytest.mark.parametrize(
    ("make", "error"), [(ts.make_data_loader, TypeError), (ts.DataLoader, NotImplementedError)]
)
def test_a_pass_refuses_to_be_copied_and_goes_on(make, error, duplicate):
    batches = iter(make(torch.arange(6), 2))
    next(batches)
    with pytest.raises(error, match="state_dict"):
        duplicate(batches)
    assert len(list(batches)) == 2
