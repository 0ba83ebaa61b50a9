"""The jobs of `make packages` whose packages are small enough to be among the test extras."""

from pathlib import Path

import pytest
import torch
from support import run
from warm import warm_python

JOBS = Path(__file__).with_name("package_jobs.py")


@pytest.mark.skipif(hasattr(torch.jit, "script"), reason="this torch has its own functions")
@pytest.mark.parametrize(
    ("job", "prefer"),
    [("silero_vad", "torch"), *((job, "torchshim") for job in ("silero_vad", "gpytorch", "pyro"))],
)
def test_package(job, prefer):
    run(warm_python(), JOBS, job, prefer)
