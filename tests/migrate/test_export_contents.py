"""What a program keeps of the archive: state, structure, methods and files."""

import math
from typing import NamedTuple

import pytest
import torch
from models import Convolutional
from support import scripted
from torch import Tensor, nn
from torch.testing import assert_close

import torchshim as ts


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.tensor([10.0]))
        self.b = torch.tensor([20.0])

    def forward(self, x):
        before = self.a[:]
        self.a, self.b = self.b, self.a + self.b + x
        return before


def test_state_that_is_rebound_is_read_before_it_is_replaced():
    model, x = Rebinding(), torch.tensor([10.0])
    exported = scripted(model).export(x).module()
    assert [exported(x).item() for _ in range(5)] == [10, 20, 40, 70, 120]


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [1]

    def forward(self, x):
        self.seen.append(1)
        return x * (len(self.seen) // 100)


class Clocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.clocks = [torch.zeros(2)]

    def forward(self, x):
        return x * self.clocks[0].add_(1)


def test_a_tensor_in_a_list_is_not_changed_by_exporting():
    exported = scripted(Clocks()).export(torch.ones(2)).module()
    assert [exported(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [2, 2]]


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = self.total = torch.zeros(2)

    def forward(self, x):
        self.total = self.total + x
        return self.start


@pytest.mark.parametrize(
    "cls, message",
    [
        (History, r"self.seen.append\(1\): the model changes 'seen'"),
        (Twins, "sets 'total', whose tensor is also 'start'"),
    ],
)
def test_state_that_a_program_cannot_hold_is_refused_though_no_result_shows_it(cls, message):
    with pytest.raises(ts.TorchError, match=message):
        scripted(cls()).export(torch.zeros(2))


def test_a_view_exports_with_the_parameters_and_state_of_the_outer_model():
    torch.manual_seed(0)
    x, eager = torch.ones(1), nn.Sequential(Peak(), nn.Linear(1, 1))
    outer = nn.Sequential(scripted(eager).to_torch())
    exported = torch.export.export(outer, (x,)).module()
    assert exported.state_dict().keys() == outer.state_dict().keys()
    for each in (exported.get_parameter("0.1.weight"), eager[1].weight):
        each.data.fill_(3)
    for value in (1.0, -2.0, 5.0):
        assert_close(exported(x * value), eager(x * value))


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(1))

    def forward(self, x):
        before = self.peak
        self.peak = x if x.sum() > before.sum() else before
        return before + x


class Sizes(nn.Module):
    def forward(self, x):
        order = [2, 0, 1]
        order.sort()
        n = x.size(0)
        return x[:, order] / math.sqrt(n) + float(n) + max(n, 4) + int(n / 2) + n**-0.5


def test_lists_are_sorted_and_sizes_stay_symbolic():
    batch = torch.export.Dim("batch", max=64)
    exported = scripted(Sizes()).export(torch.ones(2, 3), dynamic_shapes=[{0: batch}]).module()
    x = torch.arange(21.0).view(7, 3)
    assert_close(exported(x), Sizes()(x))


def test_unflatten_gives_the_layers():
    model, image = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    unflattened = torch.export.unflatten(scripted(model).export(image))
    assert dict(unflattened.named_modules()).keys() == dict(model.named_modules()).keys()
    name, layer = next(each for each in model.named_modules() if isinstance(each[1], nn.Conv2d))
    assert_close(unflattened.get_submodule(name)(image), layer(image))
    assert_close(unflattened(image), model(image))


class Range(NamedTuple):
    low: Tensor
    high: Tensor


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(0)

    def forward(self, x):
        return x + 1

    @torch.jit.export
    def bounds(self, parts: dict[str, Tensor]) -> Range:
        x = self.forward(parts["x"])
        if self.previous.numel() == 0:
            self.previous = torch.zeros_like(x)
        self.previous = self.previous + x
        return Range(torch.minimum(x, self.previous), torch.maximum(x, self.previous))


def test_another_method_exports_with_its_fields_and_says_what_is_left_out():
    module, example = scripted(Codec()), ({"x": torch.ones(2)},)
    module.extra_files = {"labels.txt": b"cat"}
    module.call("bounds", example)
    with pytest.warns(UserWarning) as caught:
        result = module.export(example, method="bounds").module()(*example)
    assert_close((result.low, result.high), (torch.full((2,), 2.0), torch.full((2,), 4.0)))
    said = " ".join(str(each.message) for each in caught)
    assert "leaves out forward" in said and "labels.txt" in said
    with pytest.raises(ValueError, match="no method 'decode'.*bounds"):
        module.export(example, method="decode")
