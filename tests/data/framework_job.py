"""Trains under each framework with torch's loader and with ours, and writes the rows of each step.

Arguments: a folder, and "first" or "second". The first run ends by being killed. The second
resumes from the checkpoints that the first has left.
"""

import functools
import itertools
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

import torchshim as ts

FOLDER, IS_FIRST = Path(sys.argv[1]), sys.argv[2] == "first"
RANK = int(os.environ["RANK"])
LOADERS = {"torch": data.DataLoader, "ours": ts.DataLoader}
DATASET = data.StackDataset(rows=data.Subset(torch.arange(100), range(90)))
# The steps from which the second run resumes each job.
RESUMED = {f"lightning-{kind}": [4, 6, 9] for kind in ("ours", "bound", "noisy")}
RESUMED["trainer-ours"] = [4, 8]
results, python_reads = {}, []
stock_fetch = data._utils.fetch._MapDatasetFetcher.fetch
data._utils.fetch._MapDatasetFetcher.fetch = lambda *given: (
    python_reads.append(1) or stock_fetch(*given)
)


class Written(data.Dataset):
    rows = torch.arange(90)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return {"rows": self.rows[row] * 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(())), []

    def forward(self, rows):
        self.steps.append(rows.tolist())
        return {"loss": self.weight * 0}


class Training(Model, lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def record(name, run, *arguments):
    python_reads.clear()
    torch.manual_seed(0)
    try:
        results[name] = {"steps": run(*arguments), "native": not python_reads}
    except (ValueError, TypeError, AttributeError, UserWarning) as error:
        results[name] = {"error": str(error)}


def under_lightning(name, make_loader, step=None):
    """Six steps are an epoch. Only the first run of a job in RESUMED saves checkpoints."""
    saves = name in RESUMED and not step
    saving = ModelCheckpoint(FOLDER / name, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=18,
        callbacks=[saving] if saves else [],
        enable_checkpointing=saves,
        **quiet,
    )
    trainer.fit(
        model := Training(make_loader), ckpt_path=step and FOLDER / name / f"step={step}.ckpt"
    )
    return model.steps


def epochs_of(loader):
    return [batch["rows"].tolist() for _ in range(2) for batch in loader]


def under_fabric(loader):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return epochs_of(fabric.setup_dataloaders(loader))


def under_accelerate(loader, skipped=0, **configuration):
    settings = accelerate.DataLoaderConfiguration(**configuration)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    loader = accelerator.prepare(loader)
    return epochs_of(accelerator.skip_first_batches(loader, skipped) if skipped else loader)


def under_trainer(name, make_loader, step=None):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make_loader())

    arguments = transformers.TrainingArguments(
        FOLDER / name,
        use_cpu=True,
        num_train_epochs=2,
        save_steps=4,
        save_strategy="steps" if name in RESUMED and not step else "no",
        disable_tqdm=True,
    )
    checkpoint = step and str(FOLDER / name / f"checkpoint-{step}")
    Trainer(model := Model(), arguments).train(resume_from_checkpoint=checkpoint)
    return model.steps


def under_checkpoint(name, loader):
    """Each rank has a seed of its own."""
    torch.manual_seed(RANK if IS_FIRST else 7)
    if not IS_FIRST:
        dcp.load({"loader": loader}, checkpoint_id=FOLDER / name)
    steps = []
    for batch in loader:
        steps.append(batch["rows"].tolist())
        if IS_FIRST and len(steps) == 2:
            dcp.save({"loader": loader}, checkpoint_id=FOLDER / name)
    return steps


def resumed_under_fabric(make_loader, steps):
    """The state is the original's, though Fabric reads a copy, and counts epochs from 0 again."""
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    prepared, path = fabric.setup_dataloaders(loader := make_loader()), FOLDER / f"fabric-{steps}"
    if not IS_FIRST:
        fabric.load(path, {"loader": loader})
    rows = []
    for batch in itertools.chain.from_iterable(itertools.repeat(prepared)):
        rows.append(batch["rows"].tolist())
        if IS_FIRST and len(rows) == steps:
            fabric.save(path, {"loader": loader})
        if len(rows) == (24 if IS_FIRST else 24 - steps):
            return rows


def resumed_under_accelerate(name, make_loader, steps, **configuration):
    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **configuration)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    prepared = accelerator.prepare(make_loader())
    path = FOLDER / f"accelerate-{name}-{steps}"
    if not IS_FIRST:
        accelerator.load_state(path)
    rows = []
    for batch in itertools.chain.from_iterable(itertools.repeat(prepared)):
        rows.append(batch["rows"].tolist())
        torch.rand(1)
        if IS_FIRST and len(rows) == steps:
            accelerator.save_state(path)
        if len(rows) == (24 if IS_FIRST else 24 - steps):
            return rows


def with_noise(batch):
    return {"rows": batch["rows"] + torch.rand(())}


def seeded_by_rank():
    torch.manual_seed(RANK + (0 if IS_FIRST else 7))
    return ts.DataLoader(DATASET, 8, shuffle=True, transform=with_noise)


def negated(batch):
    return {"rows": -batch["rows"]}


def first_run_of(kind, cls):
    weighted = data.WeightedRandomSampler([1, 2] * 45, 90)
    record(
        f"lightning weighted {kind}",
        under_lightning,
        "spare",
        lambda: cls(DATASET, 8, sampler=weighted),
    )
    record(f"fabric {kind}", under_fabric, cls(DATASET, 8, shuffle=True))
    record(f"accelerate {kind}", under_accelerate, cls(DATASET, 8, shuffle=True))
    record(
        f"accelerate workers {kind}", under_accelerate, cls(DATASET, 8, shuffle=True, num_workers=1)
    )
    for option in ("use_seedable_sampler", "split_batches"):
        record(
            f"accelerate {option} {kind}",
            lambda: under_accelerate(cls(DATASET, 8, shuffle=True), 2, **{option: True}),  # noqa: B023
        )
    sharded = cls(DATASET, 8, sampler=ts.ElasticSampler(90, 2, RANK))
    record(f"elastic under fabric {kind}", under_fabric, sharded)
    record(f"twice by dispatch {kind}", lambda: under_accelerate(sharded, dispatch_batches=True))
    record(f"twice by accelerate {kind}", under_accelerate, sharded)


warnings.simplefilter("ignore")
os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")  # as when Lightning is the launcher
early = ts.make_data_loader(DATASET, 8)
os.environ.update(RANK=str(RANK), WORLD_SIZE="2")
dist.init_process_group("gloo")

makers = {kind: lambda cls=cls: cls(DATASET, 8, shuffle=True) for kind, cls in LOADERS.items()}
for kind, make in {**makers, "bound": lambda: early, "noisy": seeded_by_rank}.items():
    for step in [None] if IS_FIRST else RESUMED.get(f"lightning-{kind}", []):
        record(f"lightning {kind} {step}", under_lightning, f"lightning-{kind}", make, step)
if IS_FIRST:
    for kind, cls in LOADERS.items():
        first_run_of(kind, cls)
    for name, run in [("fabric", under_fabric), ("accelerate", under_accelerate)]:
        record(f"{name} transform", run, ts.DataLoader(DATASET, 8, shuffle=True, transform=negated))
        record(f"{name} bound", run, ts.make_data_loader(DATASET, 8))
    record("skipping bound", under_accelerate, ts.make_data_loader(DATASET, 8), 2)
for kind, make in makers.items():
    for step in [None] if IS_FIRST else RESUMED.get(f"trainer-{kind}", []):
        record(f"trainer {kind} {step}", under_trainer, f"trainer-{kind}", make, step)
for kind, cls in LOADERS.items() if IS_FIRST else ():
    make = functools.partial(cls, Written(), 8, shuffle=True)
    record(f"written lightning {kind}", under_lightning, f"written-lightning-{kind}", make)
    record(f"written fabric {kind}", under_fabric, make())
    record(f"written accelerate {kind}", under_accelerate, make())
    record(f"written trainer {kind}", under_trainer, f"written-trainer-{kind}", make)
for step in (3, 6, 14):
    record(f"fabric at {step}", resumed_under_fabric, makers["ours"], step)
    noisy = functools.partial(ts.DataLoader, DATASET, 8, shuffle=True, transform=with_noise)
    record(f"accelerate at {step}", resumed_under_accelerate, "seeded", seeded_by_rank, step)
    with_generator = functools.partial(noisy, generator=torch.Generator().manual_seed(RANK))
    record(f"generator at {step}", resumed_under_accelerate, "generator", with_generator, step)
    seedable = functools.partial(resumed_under_accelerate, use_seedable_sampler=True)
    record(f"seedable at {step}", seedable, "seedable", noisy, step)
checkpointed = {
    "shuffle": makers["ours"](),
    "distributed": ts.DataLoader(DATASET, 8, sampler=data.DistributedSampler(DATASET)),
    "bound": ts.make_data_loader(DATASET, 8),
}
for kind, loader in checkpointed.items():
    record(f"checkpoint {kind}", under_checkpoint, f"checkpoint-{kind}", loader)

(FOLDER / f"{sys.argv[2]}-{RANK}.json").write_text(json.dumps(results))
dist.barrier()
if IS_FIRST:
    os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
