"""The loaders under Lightning, Fabric, Accelerate and the Hugging Face Trainer, on two ranks."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from loading import loader_of, plain, seed_all
from support import ROOT, run, run_python, torchrun
from torch.utils import data
from warm import warm_python

import torchshim as ts


def warm_frameworks():
    return warm_python("accelerate", "lightning", "transformers.trainer")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each rank, what the killed run and the resumed one saw."""
    folder, script = (
        tmp_path_factory.mktemp("frameworks"),
        Path(__file__).with_name("framework_job.py"),
    )
    killed = torchrun(2, script, folder, "first", status=1, python=warm_frameworks()).stderr
    assert "SIGKILL" in killed, killed
    torchrun(2, script, folder, "second", python=warm_frameworks())
    return [
        [json.loads((folder / f"{run}-{rank}.json").read_text()) for run in ("first", "second")]
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    "case",
    [
        "lightning {} None",
        "lightning weighted {}",
        "fabric {}",
        "accelerate {}",
        "accelerate workers {}",
        "accelerate use_seedable_sampler {}",
        "accelerate split_batches {}",
        "trainer {} None",
        *(f"written {name} {{}}" for name in ("lightning", "fabric", "accelerate", "trainer")),
    ],
)
def test_each_rank_gets_torchs_batches_natively(runs, case):
    for first, _ in runs:
        assert first[case.format("ours")] == {**first[case.format("torch")], "native": True}
        assert "workers" in case or not first[case.format("torch")]["native"]


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        ("lightning ours", [4, 6, 9]),
        ("lightning bound", [4, 6, 9]),
        ("lightning noisy", [4, 6, 9]),
        ("trainer ours", [4, 8]),
    ],
)
def test_a_killed_run_resumes_exactly(runs, case, steps):
    for first, second in runs:
        whole = first[f"{case} None"]["steps"]
        for step in steps:
            assert second[f"{case} {step}"] == {"steps": whole[step:], "native": True}


@pytest.mark.parametrize("kind", ["shuffle", "distributed", "bound"])
def test_distributed_checkpoints_hold_each_ranks_state(runs, kind):
    name = f"checkpoint {kind}"
    assert all(second[name]["steps"] == first[name]["steps"][2:] for first, second in runs)
    assert runs[0][0][name] != runs[1][0][name]


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
def test_the_transform_is_applied_once(runs, framework):
    for first, _ in runs:
        negated = [[-row for row in step] for step in first[f"{framework} torch"]["steps"]]
        assert first[f"{framework} transform"] == {"steps": negated, "native": True}


@pytest.mark.parametrize("case", ["fabric", "accelerate", "generator", "seedable"])
@pytest.mark.parametrize("step", [3, 6, 14])
def test_an_endless_loop_resumes_exactly(runs, case, step):
    for first, second in runs:
        assert second[f"{case} at {step}"]["steps"] == first[f"{case} at {step}"]["steps"][step:]


def test_nothing_is_sharded_twice(runs):
    for name in (
        "lightning bound None",
        "accelerate bound",
        *(f"elastic under fabric {k}" for k in ("ours", "torch")),
    ):
        rows = [row for first, _ in runs for step in first[name]["steps"][:6] for row in step]
        assert sorted(rows) == list(range(90))
    for first, _ in runs:
        assert "DataLoader" in first["fabric bound"]["error"]
        assert "torchshim.DataLoader" in first["skipping bound"]["error"]
        twice = [result for name, result in first.items() if name.startswith("twice")]
        assert len(twice) == 4 and all("would lose the others" in each["error"] for each in twice)


def test_the_recipes(tmp_path):
    page = (ROOT / "docs" / "frameworks.md").read_text()
    recipes = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(recipes) == 6
    ending = "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()"
    (tmp_path / "recipes.py").write_text("\n".join([*recipes, ending]))
    torchrun(2, "recipes.py", cwd=tmp_path, python=warm_frameworks())


def test_one_process_of_lightning_resumes_at_any_step(tmp_path):
    """Without a DistributedSampler, nothing tells the loader which epoch Lightning is in."""
    run_python(
        """
        import warnings, lightning, torch, torchshim

        class Training(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.steps = torch.nn.Parameter(torch.ones(())), []
            def train_dataloader(self):  # the first use of the class, inside Lightning's patches
                return torchshim.DataLoader(torch.arange(12), size, True, transform=torch.neg)
            def training_step(self, batch):
                self.steps.append(batch.tolist())
                return self.weight
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0)

        def fit(step=None, **limits):
            saving = lightning.pytorch.callbacks.ModelCheckpoint(
                str(step), "{step}", every_n_train_steps=1, save_top_k=-1
            )
            trainer = lightning.Trainer(accelerator="cpu", callbacks=[saving], **limits)
            trainer.fit(model := Training(), ckpt_path=step and f"None/step={step}.ckpt")
            return model.steps

        size = 4
        whole = fit(max_epochs=3)
        for limits in ({"max_epochs": 3}, {"max_steps": 9}):
            for step in range(1, 6):
                steps = whole[:step] + fit(step, **limits)
                epochs = [sorted(sum(steps[i : i + 3], [])) for i in range(0, len(steps), 3)]
                assert epochs == [list(range(-11, 1))] * 3, (limits, step, steps)
        fit(max_epochs=1, limit_train_batches=2)
        assert len(fit("2-v1", max_epochs=3, limit_train_batches=2)) == 4
        size = 3
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert fit(1, max_epochs=1)
        assert any("batch_size=4" in str(warning.message) for warning in caught)
        """,
        cwd=tmp_path,
        python=warm_frameworks(),
    )


@pytest.mark.isolated
def test_accelerates_every_way_to_shard_gives_torchs_run():
    from accelerate import Accelerator, skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    def events(cls, rows, sampling, drop_last, skipped, **sharding):
        seed_all(0)
        values = torch.arange(rows)
        loader = loader_of(cls, data.StackDataset(x=values), sampling, 6, drop_last)
        prepared = prepare_data_loader(loader, **sharding)
        for epoch in (skip_first_batches(prepared, skipped), prepared):
            for step, batch in enumerate(epoch):
                yield plain(batch), torch.rand(()).item()
                values += step == 4
        yield torch.get_rng_state().tolist()

    Accelerator(cpu=True)
    rng = random.Random(0)
    for _ in range(200):
        samplings = ["shuffle", "generator", "in order", "weighted", "shared replacement", "python"]
        case = rng.choice([5, 48, 100]), rng.choice(samplings), rng.random() < 0.3, rng.randrange(3)
        ranks = rng.randint(1, 3)
        switches = "split_batches", "even_batches", "use_seedable_sampler"
        sharding = {name: rng.random() < 0.5 for name in switches}
        sharding.update(num_processes=ranks, process_index=rng.randrange(ranks))
        ours, theirs = (
            list(events(c, *case, **sharding)) for c in (ts.DataLoader, data.DataLoader)
        )
        assert ours == theirs, (case, sharding)


def test_lightning_resumes_from_a_checkpoint_of_any_kind(tmp_path):
    script = Path(__file__).with_name("lightning_job.py")
    assert re.fullmatch(r"tried \d{3}\n", run(warm_frameworks(), script, 5, cwd=tmp_path).stdout)


def test_lightning_goes_on_with_a_stream_that_resumes_itself_and_with_new_data(tmp_path):
    run_python(
        """
        import lightning, pytest, torch, torchshim
        from torch.utils import data

        class Stream(data.IterableDataset):
            row = 0
            def __iter__(self):
                while self.row < 12:
                    self.row += 1
                    yield self.row - 1

        class Training(lightning.LightningModule):
            def __init__(self, make_dataset):
                super().__init__()
                self.weight, self.rows = torch.nn.Parameter(torch.ones(())), []
                self.make_dataset = make_dataset
            def train_dataloader(self):
                return torchshim.DataLoader(self.make_dataset(self), 2)
            def training_step(self, batch):
                self.rows += batch.tolist()
                return self.weight
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0)

        def fit(make_dataset, path=None, steps=None, **settings):
            saving = lightning.pytorch.callbacks.ModelCheckpoint(
                ".", "{step}", every_n_train_steps=steps, save_top_k=-1
            )
            trainer = lightning.Trainer(accelerator="cpu", callbacks=[saving], **settings)
            trainer.fit(model := Training(make_dataset), ckpt_path=path)
            return model.rows

        def own_place(model):
            (stream := Stream()).row = 2 * model.global_step
            return stream

        fit(own_place, steps=2, max_epochs=1)
        with pytest.warns(UserWarning, match="resume by itself"):
            assert fit(own_place, "step=2.ckpt", max_epochs=1) == list(range(4, 12))

        def resampled(model):
            return data.Subset(torch.arange(99), torch.randperm(99)[:6].tolist())

        reloading = {"reload_dataloaders_every_n_epochs": 1}
        fit(resampled, max_epochs=1, **reloading)
        assert len(fit(resampled, "step=3.ckpt", max_epochs=2, **reloading)) == 6
        with pytest.raises(ValueError, match="another split"):
            fit(resampled, "step=3.ckpt", max_epochs=2)
        """,
        cwd=tmp_path,
        python=warm_frameworks(),
    )


def test_one_process_of_accelerate():
    run_python(
        """
        import os, accelerate, torch, torchshim
        from torch.utils import data
        from torchdata.stateful_dataloader import StatefulDataLoader

        def prepared(loader, **settings):
            settings = accelerate.DataLoaderConfiguration(**settings)
            return accelerate.Accelerator(cpu=True, dataloader_config=settings).prepare(loader)

        subset = data.Subset(torch.arange(9), [1, 2, 3])
        loader = prepared(ours := torchshim.DataLoader(subset, 2))
        assert loader.native and loader.dataset is subset
        subset.indices = [8, 7, 6, 5, 4]
        assert torch.cat(list(loader)).tolist() == subset.indices
        next(iter(loader))
        ours.load_state_dict(ours.state_dict())
        assert torch.cat(list(loader)).tolist() == [6, 5, 4]

        ours = torchshim.DataLoader(range(4), 2, num_workers=1, transform=lambda _: os.getpid())
        assert list(prepared(ours)) == [os.getpid()] * 2

        # Accelerate keeps torchdata's loader for torch's, and a state of that fits ours.
        theirs = prepared(data.DataLoader(subset, 2), use_stateful_dataloader=True)
        loader = prepared(torchshim.DataLoader(subset, 2), use_stateful_dataloader=True)
        next(iter(theirs))
        loader.load_state_dict(theirs.state_dict())
        assert isinstance(theirs, StatefulDataLoader)
        assert torch.cat(list(loader)).tolist() == [6, 5, 4]
    """,
        python=warm_frameworks(),
    )
