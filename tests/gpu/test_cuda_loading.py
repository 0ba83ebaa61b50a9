"""The loaders beside torch's, with pinned memory, GPU tensors and the GPU's generator."""

import itertools
import json

import numpy as np
import pytest
import torch
from support import needs_gpu, run_python
from torch.testing import assert_close
from torch.utils import data
from written import Pairs

import torchshim as ts

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]

ROWS = 60


class Written(data.Dataset):
    def __init__(self, device, read):
        self.x, self.read = torch.arange(ROWS * 4.0, device=device).view(ROWS, 4), read

    def __len__(self):
        return ROWS

    def __getitem__(self, i):
        return {"x": self.read(self.x[i]), "row": i}


def columns(*devices):
    return data.TensorDataset(*(torch.arange(ROWS, device=device) for device in devices))


def pictures():
    transforms = pytest.importorskip("torchvision").transforms
    steps = transforms.ToTensor(), transforms.Normalize([0.5], [0.25]), transforms.CenterCrop(3)
    rows = np.arange(ROWS * 16).astype("uint8").reshape(ROWS, 4, 4, 1)
    return Pairs(rows, list(range(ROWS)), transforms.Compose(steps))


DATASETS = {
    "pictures": pictures,
    "columns on the CPU": lambda: columns("cpu"),
    "columns on both": lambda: columns("cuda", "cpu"),
    "a subset": lambda: data.Subset(columns("cuda"), range(5, 50)),
    "a subset by a tensor": lambda: data.Subset(columns("cuda"), torch.arange(5, 50).cuda()),
    "written": lambda: Written("cpu", lambda x: x / 2),
    "written, makes a tensor": lambda: Written("cpu", lambda x: (x, torch.zeros(2))),
    "written, on the GPU": lambda: Written("cuda", lambda x: x / 2),
    "written, moves its rows": lambda: Written("cpu", lambda x: x.to("cuda")),
    "written, draws on the GPU": lambda: Written("cuda", torch.rand_like),
}


def epochs(loader):
    return [batch for _ in range(2) for batch in loader]


def outcome(cls, make, **options):
    torch.manual_seed(0)
    try:
        batches = epochs(cls(make(), 8, shuffle=True, **options))
    except RuntimeError:
        return None  # torch cannot pin a tensor that is on a GPU
    leaves = torch.utils._pytree.tree_leaves(batches)
    next_draws = torch.rand(2), torch.rand(2, device="cuda")
    return batches, [each.is_pinned() for each in leaves], next_draws


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("name", DATASETS)
def test_the_batches_are_torchs(name, pin_memory):
    ours, theirs = (
        outcome(cls, DATASETS[name], pin_memory=pin_memory)
        for cls in (ts.DataLoader, data.DataLoader)
    )
    assert theirs or pin_memory
    if theirs:
        assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.isolated
@pytest.mark.parametrize(
    "name", ["columns on the CPU", "pictures", "written", "written, makes a tensor"]
)
def test_with_the_gpu_as_the_default_device(name):
    torch.set_default_device("cuda")
    ours, theirs = (
        outcome(cls, DATASETS[name], generator=torch.Generator("cuda").manual_seed(1))
        for cls in (ts.DataLoader, data.DataLoader)
    )
    assert theirs
    assert_close(ours, theirs, rtol=0, atol=0)
    rows = torch.cat([x for (x,) in ts.make_data_loader(columns("cuda"), 8)])
    assert sorted(rows.tolist()) == list(range(ROWS))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["dropin", "bound"])
def test_a_pinned_batch_is_not_reused_while_it_is_being_copied(kind, workers):
    x = torch.arange(20_000.0)[:, None].expand(-1, 1024).contiguous()
    dataset = data.TensorDataset(x, torch.arange(20_000))
    if kind == "dropin":
        loader = ts.DataLoader(dataset, 100, True, num_workers=workers, pin_memory=True)
    else:
        loader = ts.make_data_loader(dataset, 100, workers=workers, pin_memory=True)
    copies = []
    for wide, rows in loader:
        assert wide.is_pinned()
        torch.cuda._sleep(2_000_000)
        copies.append((wide.cuda(non_blocking=True), rows.clone()))
    assert all(torch.equal(wide[:, -1].long().cpu(), rows) for wide, rows in copies)


class DrawnOnTheGpu(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(ROWS, device="cuda").tolist())


SAMPLERS = {
    "weighted": lambda: data.WeightedRandomSampler(torch.arange(ROWS).cuda(), ROWS),
    "own": DrawnOnTheGpu,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_that_draws_on_the_gpu_gives_torchs_order_and_resumes(name):
    def loader(cls, seed):
        torch.manual_seed(seed)
        return cls(columns("cpu"), 8, sampler=SAMPLERS[name]())

    expected = epochs(loader(data.DataLoader, 0))
    first = next(batches := iter(ours := loader(ts.DataLoader, 0)))
    state = ours.state_dict()
    assert_close([first, *batches, *ours], expected)
    (resumed := loader(ts.DataLoader, 1)).load_state_dict(state)
    assert_close(epochs(resumed), expected[1:])


def with_noise(batch):
    return batch[0].cuda() + torch.rand(len(batch[0]), device="cuda")


LOADERS = {
    "transform": lambda: ts.DataLoader(columns("cpu"), 8, True, transform=with_noise),
    "workers": lambda: ts.DataLoader(
        columns("cpu"), 8, True, num_workers=2, pin_memory=True, transform=with_noise
    ),
    "dataset": lambda: ts.DataLoader(Written("cuda", torch.rand_like), 8, True),
    "bound": lambda: ts.make_data_loader(columns("cuda"), 8, transform=with_noise),
}


@pytest.mark.parametrize("steps", [3, 8, 11])
@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_run_draws_the_same_numbers_on_the_gpu(name, steps):
    def endless(loader):
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            torch.rand(3, device="cuda")  # as dropout does
            yield batch

    torch.manual_seed(0)
    batches = endless(loader := LOADERS[name]())
    list(itertools.islice(batches, steps))
    state = json.dumps(loader.state_dict())
    expected = list(itertools.islice(batches, 12))

    torch.manual_seed(1)
    (resumed := LOADERS[name]()).load_state_dict(json.loads(state))
    assert_close(list(itertools.islice(endless(resumed), 12)), expected, rtol=0, atol=0)


def test_a_state_that_is_loaded_before_cuda_has_started(tmp_path):
    code = """
        import itertools, json, pathlib, sys, torch, torchshim
        path = pathlib.Path(sys.argv[1])
        noise = lambda batch: torch.rand((), device="cuda").item()
        loader = torchshim.DataLoader(torch.arange(6), transform=noise)
        if path.exists():
            loader.load_state_dict(json.loads(path.read_text()))
            print(list(loader))
        else:
            list(itertools.islice(batches := iter(loader), 2))
            path.write_text(json.dumps(loader.state_dict()))
            print(list(batches))
    """
    first, second = (run_python(code, tmp_path / "state.json").stdout for _ in range(2))
    assert first == second


def test_lightning_resumes_exactly(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * torch.rand((), device="cuda")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def fit(seed, path=None):
        torch.manual_seed(seed)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / str(seed), "{step}", every_n_train_steps=5, save_top_k=-1
        )
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(
            accelerator="cuda", devices=1, max_epochs=2, callbacks=[saving], **quiet
        )
        trainer.fit(model := Training(), LOADERS["workers"](), ckpt_path=path)
        return model.seen, model.weight.item()

    seen, weight = fit(0)
    assert fit(1, tmp_path / "0" / "step=5.ckpt") == (seen[5:], weight)


@pytest.mark.isolated
def test_accelerate_resumes_exactly(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, non_blocking=True)
    accelerator = accelerate.Accelerator(dataloader_config=settings)
    loader = accelerator.prepare(ts.DataLoader(columns("cpu"), 8, True, pin_memory=True))
    list(itertools.islice(batches := iter(loader), 3))
    accelerator.save_state(tmp_path)
    expected = [*batches, *loader]
    accelerator.load_state(tmp_path)
    assert expected[0][0].is_cuda and loader.native
    assert_close(epochs(loader), expected)
