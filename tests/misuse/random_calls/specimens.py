"""Small models, which all take a vector of two."""

import functools

import torch
from model_files import torchscript
from models import Box, Branching
from support import FIXTURES
from torch import Tensor, nn


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)


class Exporting(Tiny):
    """Its trace has a layer with two calls, a tied weight, and methods that are compiled."""

    def __init__(self):
        super().__init__()
        self.other = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        self.other[0].weight = self.layer.weight
        self.register_buffer("steps", torch.zeros(1))
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.gain, self.history = 2.0, [1]

    def forward(self, x, scale=2):
        return self.layer(self.other(self.layer(x))) * self.scratch * scale

    @torch.jit.export
    def count(self, step: int) -> int:
        return step + len(self.history)

    @torch.jit.export
    def scaled(self, x: Tensor) -> Tensor:
        return x * self.gain


def shifted(x: Tensor, by: int = 1) -> Tensor:
    return x + 6 % by


def before(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] * 2,)


def after(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output - 1


class Scripted(Tiny):
    """Has what no trace has: loops, calls of functions, objects, hooks and a `raise`."""

    history: list[int]
    limit: torch.jit.Final[int]

    def __init__(self):
        super().__init__()
        self.other = Tiny()
        self.register_buffer("steps", torch.zeros(1))
        self.gain, self.history, self.limit, self.box = 0.5, [1], 2, Box(torch.ones(2), 1.0)
        self.register_forward_pre_hook(before)
        self.register_forward_hook(after)

    def forward(self, x: Tensor) -> Tensor:
        for i in range(2):
            x = shifted(self.layer(x), 3) if i == 0 else self.other(x) * self.gain
        return x.transpose(0, -1).softmax(0)

    @torch.jit.export
    def count(self, step: int = 1) -> int:
        if step > self.limit:
            raise ValueError("too large")
        self.history.append(step // 2)
        self.steps += step
        return self.history[0]

    @torch.jit.export
    def scaled(self, x: Tensor) -> Tensor:
        return Box(x, self.gain).weighted() + self.box.weighted()


class Convolving(nn.Module):
    """Freezing folds its layers into one."""

    def __init__(self):
        super().__init__()
        self.layer, self.other = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)

    def forward(self, x):
        return self.other(self.layer(x.view(1, -1, 1, 1).expand(1, -1, 2, 2))).relu().sum((0, 2, 3))


class Remembering(Tiny):
    """Its trace has blocks that set the grad mode, an assignment and a write through `.data`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(1))
        self.scratch = torch.zeros(2)

    def forward(self, x):
        with torch.no_grad():
            self.scratch = self.scratch / 2 + self.layer(x)
        self.steps.data.add_(1)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return self.layer(x) + self.scratch * self.steps


@torch.library.custom_op("random_calls::twice", mutates_args=())
def twice(x: Tensor) -> Tensor:
    return x * 2


def customized(x):
    """libtorch traces an operator outside aten through a kernel of another kind."""
    return twice(x) + 1


def reshaping(x, scale=2):
    return x.view(x.size(0), -1).sum(1) * scale


METHODS = "forward", "forward", "forward1", "count", "scaled", "weighted"
SLOTS = "layer", "other", "other.layer", "layer.weight", "layer.bias", "training", "steps"
SLOTS += "scratch", "gain", "history", "box", "box.content"
OLD_ARCHIVES = sorted(
    path for end in ("*.pt", "*.ptl") for path in (FIXTURES / "old-torch").glob(end)
)


def eager(c):
    if c.chance(0.2):
        return c.choose(reshaping, customized)
    cls = c.choose(Tiny, Exporting, Exporting, Branching, Convolving, Remembering)
    return cls().train(c.chance(0.3))


@functools.cache
def archives():
    return [torchscript(cls().eval()) for cls in (Scripted, Tiny, Branching, Convolving)]


def archive(c):
    return c.random.choices(archives(), (4, 1, 1, 1))[0]


def damaged(c, data):
    start = c.random.randrange(len(data) + 1)
    insertion = c.choose(b"", b"0", b"-", b"9" * 25, b"\n", b'"', b"null", b"\xff")
    return data[:start] + insertion + data[start + c.choose(len(insertion), 1, 30, len(data)) :]
