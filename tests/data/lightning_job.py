"""Resumes Lightning's Trainer from a checkpoint of every kind, and prints what went wrong.

Its argument is the step between the checkpoints that it tries.
"""

import importlib.util
import itertools
import logging
import sys
import warnings
from pathlib import Path

import lightning
import torch
from torch.utils import data

sys.path.append(str(Path(__file__).parents[1]))
from loading import plain, seed_all
from random_runs import Augmented, AugmentedStream, KeepsItsPlace
from written import Pairs

import torchshim as ts


def written_dataset():
    """With torchvision, its batches depend on the workers' generators."""
    if importlib.util.find_spec("torchvision") is None:
        return Pairs(torch.arange(23), list(range(23)))
    from torchvision.transforms import RandomCrop

    return Pairs(torch.arange(23 * 9.0).view(23, 1, 3, 3), list(range(23)), RandomCrop(2))


LOADERS = {
    "native": lambda cls: cls(torch.arange(23), 6, True),
    "written": lambda cls: cls(written_dataset(), 6, True, num_workers=1),
    "workers": lambda cls: cls(Augmented(), 6, True, num_workers=1, persistent_workers=True),
    "distributed": lambda cls: cls(
        Augmented(), 6, sampler=data.DistributedSampler(range(23), 1, 0)
    ),
    "stream": lambda cls: cls(AugmentedStream(), 6),
    "stream with a state": lambda cls: cls(KeepsItsPlace(), 6),
    "bound": lambda cls: (ts.make_data_loader if cls is ts.DataLoader else cls)(Augmented(), 6),
}
LIMITS = [{"max_epochs": 3}, {"max_steps": 12}, {"max_epochs": 3, "limit_train_batches": 3}]
TRIED = []


class Training(lightning.LightningModule):
    def __init__(self, name, chosen):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.name, self.saved, self.batches, self.validations = name, [], [], 0
        self.validated_before, self.chosen, self.moments = {}, chosen, itertools.count()

    def save(self, moment):
        if self.current_epoch < 2 and next(self.moments) in self.chosen:
            self.trainer.save_checkpoint(path := f"{self.name}-{len(self.saved)}.ckpt")
            self.saved.append((path, moment, len(self.batches)))
            self.validated_before[path] = self.validations

    def training_step(self, batch):
        loss = self.weight * torch.rand(())
        self.save("in a step")  # as the handler of SLURM's signal may
        self.batches.append(plain(batch))
        return loss

    def on_train_batch_end(self, *arguments):
        self.save("after a step")

    def validation_step(self, batch):
        self.validations += 1

    def on_validation_end(self):
        self.save("after validation")

    def on_train_epoch_end(self):
        self.save("after an epoch")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(loader, validates, limits, path=None, name=None, chosen=()):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu", enable_checkpointing=False, num_sanity_val_steps=0, **quiet, **limits
    )
    validation = [torch.ones(1)] if validates else None
    trainer.fit(model := Training(name, chosen), loader, validation, ckpt_path=path)
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return model, (trainer.global_step, model.validations, rate)


def faults(kind, validates, limits, chosen):
    make = LOADERS[kind]
    seed_all(0)
    whole, expected = fit(make(ts.DataLoader), validates, limits, name="ours", chosen=chosen)
    seed_all(0)
    theirs, _ = fit(make(data.DataLoader), validates, limits, name="torch", chosen=chosen)
    if kind != "bound" and theirs.batches != whole.batches:
        yield ("not torch's batches",)
    for path, moment, done in whole.saved:
        TRIED.append(path)
        seed_all(1)
        resumed, outcome = fit(make(ts.DataLoader), validates, limits, path)
        left = expected[1] - whole.validated_before[path]
        if resumed.batches != whole.batches[done:]:
            yield moment, done, "other batches"
        elif outcome != (wanted := (expected[0], left, expected[2])):
            # Lightning itself repeats or skips a validation or a scheduler's step at some moments.
            with_torchs = fit(
                make(data.DataLoader), validates, limits, path.replace("ours", "torch")
            )[1]
            if any(
                got not in both for got, *both in zip(outcome, wanted, with_torchs, strict=True)
            ):
                yield moment, done, outcome, wanted, with_torchs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    step = int(sys.argv[1])
    for number, case in enumerate(itertools.product(LOADERS, (True, False), LIMITS)):
        for fault in faults(*case, chosen=range(number % step, sys.maxsize, step)):
            print(*case, *fault)
    print("tried", len(TRIED))
