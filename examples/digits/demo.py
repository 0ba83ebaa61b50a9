"""Trains on two ranks, finds the slow one, and turns the network into TorchScript and back.

Arguments, such as `--plot report.png`, go to `torchshim ddp`.
"""

import importlib
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from model import Classifier, digits

import torchshim


def command(*arguments):
    """Runs `torchshim ARGUMENTS`, and ends the demo if that fails."""
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-m", "torchshim", *arguments], env=loopback)
    if result.returncode:
        sys.exit(result.returncode)


def train(run, weights):
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    ranks = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = Path(__file__).with_name("train.py")
    command("record", "--out", run, "--", *torchrun, *ranks, script, weights)
    model = Classifier().eval()
    model.load_state_dict(torch.load(weights))
    return model


def trace(model, example, archive):
    traced = torchshim.trace(model, example)
    if findings := torchshim.verify(traced, model, example):
        sys.exit("\n".join(map(str, findings)))
    traced.save(archive)
    print(f"verify found no fault in the trace. Saved {archive.name}.")


def decompile(archive, folder):
    torchshim.decompile(archive, folder)
    sys.path.append(str(folder.parent))
    decompiled = importlib.import_module(f"{folder.name}.model").load()
    print(inspect.getsource(type(decompiled)), end="")
    return decompiled


@torch.no_grad()
def compare(trained, decompiled, images, labels):
    scores = {"trained": trained(images), "decompiled": decompiled(images)}
    for name, score in scores.items():
        print(f"{name:10} {(score.argmax(1) == labels).float().mean():.1%} correct")
    if not torch.allclose(*scores.values(), atol=1e-5):
        sys.exit("The decompiled model's scores differ from the trained one's.")
    print("Their scores agree on every digit.")


def held_out():
    dataset = digits()[1]
    return next(iter(torchshim.DataLoader(dataset, batch_size=len(dataset))))


def step(title, how):
    print(f"\n== {title}\n   {how}\n", flush=True)


def main(folder):
    run, archive = folder / "run", folder / "digits.pt"
    images, labels = held_out()

    step(
        "1. Train on two ranks with torchshim.DataLoader. Rank 1 is slowed on purpose",
        "torchshim record --out run/ -- torchrun --nproc-per-node 2 train.py weights.pt",
    )
    model = train(run, folder / "weights.pt")
    print("Trained and recorded.")

    step("2. Ask why the job was slow", "torchshim ddp run/")
    command("ddp", run, *sys.argv[1:])

    step("3. Save the network as TorchScript", "torchshim.trace, torchshim.verify")
    trace(model, images[:2], archive)

    step("4. Turn the archive back into PyTorch source", "torchshim.decompile")
    decompiled = decompile(archive, folder / "decompiled")

    step("5. Compare the two models", f"on {len(labels)} held-out digits")
    compare(model, decompiled, images, labels)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
