"""Writes an exported program, and checks it with `torch.export.load`."""

from __future__ import annotations

import gc

import torch

from torchshim.deploy.job import Job
from torchshim.deploy.program_state import observed_writes
from torchshim.migrate.copies import return_freed_memory
from torchshim.migrate.export.program_file import save
from torchshim.migrate.export.refusal import refusal
from torchshim.tracing.comparison import Model


def write(job: Job) -> None:
    program = job.program()
    rules, texts = job.rules(program), job.extra_texts("torch.export.load(extra_files=...)")
    with open(job.path, "wb") as file:
        save(program, file, texts)
    del program
    gc.collect()
    return_freed_memory()

    job.report("checking it with torch.export.load")
    trials = job.trials(rules)
    try:
        loaded = torch.export.load(job.path)
        state = observed_writes(loaded, job.axes.example).state
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error).strip()[:300]}"
        raise refusal(f"torch cannot load and run the file that it saved: {problem}") from error
    first_values, module = [each.tensor.detach().clone() for each in state], loaded.module()

    def start() -> Model:
        for each, value in zip(state, first_values, strict=True):
            each.tensor.detach().copy_(value)
        return module

    job.matched = trials.run("the saved program", start, may_reject=lambda _: True)
    if state:
        job.notes.append(
            f"the program has state ({', '.join(each.attribute for each in state)}), which each "
            "call updates: load it again to start over. torch.onnx.export would drop the updates, "
            "so for ONNX export to a .onnx file instead"
        )
