"""A Lightning script with two micro-steps a step. The last rank's forward pass is slow."""

import os
import sys
import time

import lightning
import torch
from faulty_job import STEPS, Net, Rows

sys.executable = os.environ.get("PYTHON_EXEC", sys.executable)  # which starts the second rank


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net("forward")

    def training_step(self, x):
        loss = self.net(x).sum()
        self.log("loss", loss, sync_dist=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=STEPS,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
).fit(Task(), torch.utils.data.DataLoader(Rows("")))
time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits
