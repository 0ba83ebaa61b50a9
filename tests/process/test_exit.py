"""Python exits cleanly, whatever is still open or running, and exit functions can use torchshim."""

import textwrap

import pytest
from support import run_python
from warm import warm_python


def run_warm(code, *arguments):
    """The warm Python freezes torch's objects, but a real exit collects them."""
    thawed = f"import gc; gc.unfreeze()\n{textwrap.dedent(code)}"
    return run_python(thawed, *arguments, python=warm_python())


@pytest.mark.parametrize("before", ["", "epoch()", "kept = iter(loader()); next(kept)"])
def test_an_exit_function_from_before_the_import_can_use_torchshim(before):
    code = """
        import atexit, sys
        atexit.register(lambda: print(epoch(), ts.trace(torch.neg, torch.ones(1))(torch.ones(1))))
        import torch, torchshim as ts
        def loader():
            return ts.make_data_loader(list(range(10)), 2, workers=2)
        def epoch():
            return sum(int(batch.sum()) for batch in loader())
        exec(sys.argv[1])
    """
    result = run_python(code, before)
    assert (result.stdout, result.stderr) == ("45 tensor([-1.])\n", "")


def test_workers_that_an_exit_function_leaves_busy_are_stopped():
    code = """
        import atexit, torch, torchshim as ts
        class Slow:
            def __len__(self):
                return 1000
            def __getitem__(self, row):
                return sum((torch.ones(200, 200) @ torch.ones(200, 200)).sum() for _ in range(50))
        @atexit.register
        def start():
            global batches
            batches = iter(ts.make_data_loader(Slow(), 2, workers=2))
            print(len(next(batches)))
    """
    result = run_warm(code)
    assert (result.stdout, result.stderr) == ("2\n", "")


@pytest.mark.parametrize(
    "work",
    [
        "sum(range(10**6))",
        "torch.rand(300, 300).matrix_exp()",
        "while True: torch.ones(200, 200) @ torch.ones(200, 200)",
        "time.sleep(600)",
    ],
)
def test_exit_while_workers_call_python(work):
    code = """
        import sys, threading, time, torch, torchshim as ts
        from torchshim.data import shutdown
        class Busy:
            def __len__(self):
                return 1000
            def __getitem__(self, row):
                started.set()
                exec(sys.argv[1])
                return row
        started, options = threading.Event(), ts.DataLoaderOptions(workers=2, max_jobs=500)
        sampler = ts.DistributedRandomSampler(1000)
        batches = iter(ts.DistributedRandomTensorDataLoader(Busy(), sampler, options))
        started.wait()
        if "sleep" in sys.argv[1]:  # no wait is long enough for it, so a short one tests the same
            shutdown._EXIT_WAIT_MS //= 30
    """
    assert run_warm(code, work).stderr == ""


@pytest.mark.parametrize(
    "ending",
    [
        "s = ts.TracingSession().__enter__(); y = Custom.apply(s.input(x))",
        "threading.Thread(target=trace_and_wait, daemon=True).start(); tracing.wait()",
        "m = ts.trace(lambda x: Custom.apply(x), x); a = m(x).numpy(); c = a.__dlpack__()",
        "next(i := iter(ts.make_data_loader(ts.TensorDataset(x.repeat(10**6)), 2, workers=3)))",
    ],
)
def test_a_clean_exit(ending):
    code = """
        import sys, threading, time, torch, torchshim as ts
        class Custom(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
        def trace_and_wait():
            with ts.TracingSession():
                tracing.set()
                time.sleep(600)
        x, tracing = torch.ones(2), threading.Event()
        exec(sys.argv[1])
    """
    assert run_warm(code, ending).stderr == ""
