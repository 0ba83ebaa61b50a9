"""Helpers that several test files share."""

import contextlib
import faulthandler
import gc
import importlib.util
import inspect
import io
import os
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from warm import warm_python

import torchshim

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
DDP_RUNS = FIXTURES / "ddp-runs"
TIMEOUT = 300
SOAK_CALLS = int(os.environ.get("TORCHSHIM_SOAK_CALLS", "0"))

# Unlike `is_available`, counting the devices does not start the driver.
needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def run_isolated(path, name, arguments, pipe):
    faulthandler.enable()
    gc.freeze()
    torch.manual_seed(0)
    try:
        spec = importlib.util.spec_from_file_location(Path(path).stem, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        getattr(module, name)(**arguments)
        with contextlib.suppress(AssertionError):
            wait_until(nothing_is_held)
        assert torchshim.live_handles() == {}, torchshim.live_handles()
    except BaseException:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)


def run(*command, status=0, env=None, cwd=None):
    """Runs a program to its end and checks its exit status."""
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        cwd=cwd,
    )
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def run_python(code, *arguments, python=sys.executable, flags=(), **options):
    return run(python, *flags, "-c", textwrap.dedent(code), *arguments, **options)


def run_cli(*arguments, python=sys.executable, **options):
    return run(python, "-m", "torchshim", *arguments, **options)


def torchrun(ranks, *arguments, python=None, env=None, **options):
    python = python or warm_python()
    launcher = (python, "-m", "torch.distributed.run", "--standalone")
    usual = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, "PYTHON_EXEC": python}
    usual["CUDA_VISIBLE_DEVICES"] = ""  # or Accelerate would want a GPU for each rank
    return run(
        *launcher,
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *arguments,
        env={**usual, **(env or {})},
        **options,
    )


def on_thread(function):
    """Returns what `function` returns or raises on a new thread."""
    outcome = []

    def attempt():
        try:
            outcome.append(function())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return outcome.pop()


def wait_until(condition):
    """For what another thread or process brings about at its own pace."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true within a minute"
        time.sleep(0.01)


def nothing_is_held():
    """A worker that outlives its loader holds parts of it until its batch ends."""
    gc.collect()
    return not torchshim.live_handles()


def stock(name):
    """A function of torch's own Python JIT, from the private module that still has it."""
    homes = {"script": "_script", "trace": "_trace", "trace_module": "_trace", "freeze": "_freeze"}
    home = homes.get(name, "_serialization")
    function = getattr(importlib.import_module(f"torch.jit.{home}"), name)

    def quietly(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args, **kwargs)

    return quietly


def archive_of(compiled, **options):
    file = io.BytesIO()
    (torchshim.compat.save if isinstance(compiled, torchshim.Module) else stock("save"))(
        compiled, file, **options
    )
    file.seek(0)
    return file


def scripted(model):
    """The model, compiled and saved by torch and loaded by us."""
    return torchshim.load(archive_of(stock("script")(model)))


def reloaded(module):
    file = io.BytesIO()
    module.save(file)
    file.seek(0)
    return torchshim.load(file)


def silero_path():
    """The archive that the silero-vad package ships, found without importing it."""
    return Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit"


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def kinds(graph):
    return [node.kind for node in graph.nodes if node.kind != "prim::Constant"]


def small_network():
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers).eval()
