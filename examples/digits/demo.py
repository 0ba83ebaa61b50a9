"""Trains on two ranks, then traces, saves, reloads and runs the trained network.

Arguments, such as `--plot report.png`, go to `torchshim ddp`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from model import Classifier, digits

import torchshim


def train(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = [
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        Path(__file__).with_name("train.py"),
        folder,
    ]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, *job], env=loopback, check=True)
    model = Classifier().eval()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    return model


def trace_and_reload(model, example, path):
    with torchshim.TracingSession(model) as session:
        session.output(model(session.input(example, "pixels")))
    session.module.save(path)
    return torchshim.load(path)


def main(folder):
    print("== Training on two gloo ranks, fed by the native loader\n", flush=True)
    model = train(folder)

    print("== The DDP report, with one rank slowed on purpose\n", flush=True)
    subprocess.run(
        [sys.executable, "-m", "torchshim", "ddp", folder / "run", *sys.argv[1:]], check=True
    )

    print("\n== Submodules of the traced, saved and reloaded network\n")
    _, images, _, labels = digits()
    module = trace_and_reload(model, images[:2], folder / "digits.pt")
    for name, submodule in module.slots(torchshim.ModulePolicy):
        print(f"{name:12} {submodule.type.name}")

    print(f"\n== Accuracy on {len(labels)} held-out digits\n")
    for name, run in [("eager torch", model), ("ExecutionPlan", module.plan("forward"))]:
        print(f"{name:14} {(run(images).argmax(1) == labels).float().mean():.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
