"""Real packages on a torch without the twelve names. `make packages` runs this file."""

import functools
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from support import ROOT, run

JOBS = Path(__file__).with_name("package_jobs.py")
# The requirements, and then the job in `package_jobs.py`.
CASES = [
    ("torch_geometric==2.8.1", "torch_geometric"),
    ("torch_geometric==2.5.3", "torch_geometric"),
    ("gpytorch==1.15.2", "gpytorch"),
    ("monai==1.6.2", "monai"),
    ("monai==1.6.2", "monai_scripting"),
    ("pyro-ppl==1.9.2", "pyro"),
    ("speechbrain==1.1.2", "speechbrain"),
    ("timm==0.6.13", "timm"),
    ("transformers==4.46.3", "transformers"),
    ("silero-vad==6.3", "silero_vad"),
    ("openai-clip==1.0.1 setuptools<70", "clip"),  # it imports pkg_resources
    ("e3nn==0.4.4", "e3nn"),
]


@functools.cache
def python_with(*requirements):
    """An environment of their own, which also sees this one's torch and torchshim."""
    home = ROOT / "build" / "packages" / f"{requirements[0]}-torch{torch.__version__}"
    venv.create(home)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "shared.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )
    python = home / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


@pytest.mark.parametrize("prefer", ["torch", "torchshim"])
@pytest.mark.parametrize(("requirements", "job"), CASES)
def test_package(requirements, job, prefer):
    assert not hasattr(torch.jit, "script"), "this torch needs no help: use 2.16 or later"
    run(python_with(*requirements.split()), JOBS, job, prefer)
