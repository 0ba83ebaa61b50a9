import gc
import multiprocessing
import os
import threading

import hypothesis
import pytest
import torch

import torchshim
from torchshim._native.library import ensure_built

ISOLATED_TIMEOUT = 300

os.environ["TORCHSHIM_VERIFY_IR"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_children = multiprocessing.get_context("forkserver")
_children.set_forkserver_preload(["torch", "torch._dynamo", "numpy", "pytest", "torchshim"])


def pytest_sessionstart():
    ensure_built()  # so that no child's timeout has to cover the compiler


def pytest_collection_finish():
    gc.freeze()  # torch's own objects would make every collection slow


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks at exit


def wait_for_loader_threads():
    """A dropped loader's thread holds its queued task, and so some handles, until it next runs."""
    for thread in threading.enumerate():
        if thread.name.startswith("torchshim-loader"):
            thread.join(60)
    gc.collect()


@pytest.fixture(autouse=True)
def same_handles_afterwards():
    torch.manual_seed(0)
    gc.collect()
    before = torchshim.live_handles()
    yield
    gc.collect()
    if torchshim.live_handles() != before:
        wait_for_loader_threads()
    assert torchshim.live_handles() == before
    assert torchshim.TracingState.current() is None
    gc.freeze()  # and so would those of each library that a test imports


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test marked `isolated` in a child process, where a crash or hang fails it alone."""
    if not pyfuncitem.get_closest_marker("isolated"):
        return None
    from support import run_isolated

    names = pyfuncitem._fixtureinfo.argnames
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    reader, writer = _children.Pipe(duplex=False)
    test = (str(pyfuncitem.path), pyfuncitem.originalname, arguments, writer)
    child = _children.Process(target=run_isolated, args=test)
    child.start()
    writer.close()
    try:
        failure = reader.recv() if reader.poll(ISOLATED_TIMEOUT) else "it hung"
    except EOFError:
        failure = "it crashed"
    child.join(60)
    child.kill()
    child.join()
    if failure or child.exitcode:
        pytest.fail(f"{failure} (exit code {child.exitcode})", pytrace=False)
    return True
