"""One epoch with a checkpoint after each step: torchrun ... elastic_job.py FOLDER KILL_AT_STEP"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import torchshim

path, kill_at = Path(sys.argv[1], "checkpoint.json"), int(sys.argv[2])
dist.init_process_group("gloo")
dataset = torchshim.TensorDataset(torch.arange(1201))
loader = torchshim.make_data_loader(dataset, 5 * dist.get_world_size(), workers=1, with_mask=True)
seen = []
if path.exists():
    checkpoint = json.loads(path.read_text())
    loader.load_state_dict(checkpoint["loader"])
    seen = checkpoint["rows"]
loader.set_epoch(0)
for step, (rows, mask) in enumerate(loader):
    if step == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, rows[mask].tolist())
    seen += [row for share in shares for row in share]
    if dist.get_rank() == dist.get_world_size() - 1:
        path.write_text(json.dumps({"loader": loader.state_dict(), "rows": seen}))
    dist.barrier()
dist.destroy_process_group()
os._exit(0)  # torch aborts if gloo's threads are still freeing tensors when Python exits
