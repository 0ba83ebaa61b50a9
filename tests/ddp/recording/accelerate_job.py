"""An Accelerate script with two micro-steps a step. The last rank's dataset is slow."""

import time

import accelerate
import torch
from faulty_job import STEPS, Net, Rows

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
net, rows = Net(""), torch.utils.data.Subset(Rows("data"), range(4 * STEPS))
net, optimizer, loader = accelerator.prepare(
    net, torch.optim.SGD(net.parameters(), 0.01), torch.utils.data.DataLoader(rows)
)
for x in loader:
    with accelerator.accumulate(net):
        accelerator.backward(net(x).sum())
        optimizer.step()
accelerator.end_training()
time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors when Python exits
