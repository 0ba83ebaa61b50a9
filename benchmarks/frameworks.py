"""One rank's epoch over the loader that a framework has rebuilt, on two ranks, in ms."""

import os
import subprocess
import sys
import tempfile
import warnings

import torch
from torch.utils import data

import torchshim
from benchmarks import loader_peers as peers
from benchmarks.dataloader import TABULAR, epoch_of
from benchmarks.timing import interleaved, print_table


def by_lightning(loader):
    import lightning

    class Idle(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = {"barebones": True, "max_steps": 1}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet)
    trainer.fit(Idle(), loader)
    return trainer.train_dataloader


def by_fabric(loader):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric.setup_dataloaders(loader)


def by_accelerate(loader):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(loader)


def by_trainer(loader):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True)
        return transformers.Trainer(torch.nn.Linear(1, 1), arguments).accelerator.prepare(loader)


FRAMEWORKS = {
    "Lightning": by_lightning,
    "Fabric": by_fabric,
    "Accelerate": by_accelerate,
    "Hugging Face Trainer": by_trainer,
}


def measure(prepare, dataset, batch_size):
    classes = {"torch": data.DataLoader, "ours": torchshim.DataLoader}
    loaders = {k: prepare(cls(dataset, batch_size, shuffle=True)) for k, cls in classes.items()}
    runs = {}
    for name, loader in loaders.items():
        # Accelerate starts an epoch with a broadcast, which would wait for the other rank's last.
        runs |= {f"before {name}": torch.distributed.barrier, name: epoch_of(loader)}
    times = interleaved(runs, 5)
    ratio = times["torch"] / times["ours"]
    return f"{times['torch'] * 1000:.0f} / {times['ours'] * 1000:.1f} = **{ratio:.0f}**"


def run_rank():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x, y = peers.workload(*TABULAR[:3])
    dataset = data.random_split(data.StackDataset(x=x, y=y), [0.9, 0.1])[0]
    sizes = (256, 32)
    table = [[name, *(measure(by, dataset, n) for n in sizes)] for name, by in FRAMEWORKS.items()]
    if torch.distributed.get_rank() == 0:
        print_table(["torch's / torchshim's", *(f"Batch {n}" for n in sizes)], table)
    torch.distributed.destroy_process_group()


def main():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", "-m", "benchmarks.frameworks"]
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True)


if __name__ == "__main__":
    run_rank()
