"""On a GPU, `verify` lets no bad index reach a kernel. Here the CPU plays the GPU."""

import traceback

import pytest
import torch
from support import line_of, on_thread
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torchshim as ts
from torchshim.tracing.verify import device_asserts

pytestmark = pytest.mark.filterwarnings("ignore")


class Device(TorchDispatchMode):
    """Notes the operators that fail other than in a trial on the CPU."""

    def __init__(self):
        super().__init__()
        self.failed = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            if not any(frame.name == "_try_on_cpu" for frame in traceback.extract_stack()):
                self.failed.add(func)
            raise


table = torch.randn(4, 4)


def positions(x):
    return F.embedding(torch.arange(x.size(0)), table)


def fixed_index(x):
    return x[torch.tensor([3])]


def index_from_values(x):
    return table.gather(0, x.long()[:, None])


def fixed_in_the_trace(x):
    return x[torch.arange(len(x))]


def scatter_in_place(x):
    return torch.zeros(4).index_add_(0, x.long(), x)


def classes(x):
    return F.cross_entropy(table[:1], x.long()[:1]) + F.one_hot(x.long(), 4)


def probabilities(x):
    return F.binary_cross_entropy(x, x.detach().sigmoid())


def sampling(x):
    return x.multinomial(2, replacement=True) + torch.rand(2)


@pytest.mark.parametrize(
    "function",
    [
        *(positions, fixed_index, index_from_values, fixed_in_the_trace),
        *(scatter_in_place, classes, probabilities, sampling),
    ],
)
def test_no_variant_fails_on_the_device(monkeypatch, function):
    x = torch.tensor([0.1, 0.9, 0.4, 0.6])
    module = ts.trace(function, x)
    with Device() as unguarded:
        expected = ts.verify(module, function, x)
    monkeypatch.setattr(device_asserts, "is_on_accelerator", lambda tensor: True)
    with Device() as guarded:
        findings = ts.verify(module, function, x)
    assert unguarded.failed and not guarded.failed
    assert [(each.kind, each.line) for each in findings] == [(e.kind, e.line) for e in expected]


def test_a_number_that_the_trace_fixed_is_still_located(monkeypatch):
    def mean_row(x):
        return x.sum(0) / len(x)

    monkeypatch.setattr(device_asserts, "is_on_accelerator", lambda tensor: True)
    (finding,) = ts.verify(ts.trace(mean_row, table), mean_row, table)
    assert (finding.kind, finding.line) == ("output_differs", line_of(mean_row, "len(x)"))


def test_the_cpus_random_numbers_still_come_from_a_private_generator(monkeypatch):
    def noisy(x):
        return x + torch.randn(x.shape)

    monkeypatch.setattr(device_asserts, "is_on_accelerator", lambda tensor: True)
    module = ts.trace(noisy, table)
    before = torch.get_rng_state()
    # On a second thread, `verify` may not rewind the global generator.
    assert on_thread(lambda: ts.verify(module, noisy, table)) == []
    assert torch.equal(torch.get_rng_state(), before)


def test_variants_are_drawn_on_the_cpu_whatever_the_default_device():
    module = ts.trace(torch.relu, table)
    with torch.device("meta"):
        assert ts.verify(module, torch.relu, table) == []
