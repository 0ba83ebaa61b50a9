"""AOTInductor packages, beside eager torch. Each compile takes long, so a model has many cases."""

import pytest
import torch
from support import scripted
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim.cli import main


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.total = torch.zeros(2)

    def forward(self, x, weights, gain: int):
        if x.size(0) % 4 == 3:
            return x
        if bool((weights < 0).any()):
            raise ValueError('a "weight" is {negative} \\')
        y = self.layer(x) * weights[:, None] * gain
        self.total = self.total + y.sum(0)
        return y + self.total


@pytest.mark.slow
@pytest.mark.isolated
def test_a_package_keeps_its_state_and_rejects_what_it_would_misread(tmp_path):
    model, path = Filter().eval(), str(tmp_path / "m.pt2")
    module = scripted(model)
    module.extra_files = {"labels.txt": b"cat"}
    example, free = (torch.ones(1, 3), torch.ones(1), 2), [{0: "n"}, {0: "n"}, None]
    notes = " ".join(ts.export(module, path, example, dynamic_shapes=free, compile=True))
    assert "has state (total)" in notes and "gain is always 2" in notes

    package = torch._inductor.aoti_load_package(path)
    assert package.get_metadata()["labels.txt"] == "cat"
    for x, weights in [
        (torch.ones(4, 2), torch.ones(4)),
        (torch.ones(4, 3), torch.ones(2)),
        (torch.ones(7, 3), torch.ones(7)),
        (torch.ones(4, 3).double(), torch.ones(4)),
        (torch.ones(3, 4).t(), torch.ones(4)),
        (torch.ones(3), torch.ones(3)),
        (torch.ones(4, 3), -torch.ones(4)),
    ]:
        with pytest.raises(RuntimeError):
            package(x, weights, 2)
    for n in (1, 6, 40, 1):
        args = torch.randn(n, 3), torch.rand(n), 2
        assert_close(package(*args), model(*args))


class Rounding(nn.Module):
    def forward(self, x):
        chosen = x % 0.7 if x.sum() > 0 else x // 0.1
        floors = x // 0.3, torch.div(x, 0.3, rounding_mode="floor"), x.clone().floor_divide_(0.3)
        return floors, chosen, x % -0.3, x.clone().remainder_(0.3), x.long() % 0.3, x.expm1() * 1e8


@pytest.mark.slow
@pytest.mark.isolated
def test_a_package_rounds_as_torch_does(tmp_path):
    path = str(tmp_path / "m.pt2")
    ts.export(scripted(Rounding().eval()), path, torch.tensor([0.25, 1.25, 2.05]), compile=True)
    package = torch._inductor.aoti_load_package(path)
    for x in torch.tensor([[3, 6, 9], [-54321.1, -3, 1], [1e-8, -1e-6, 1e-4]]):
        assert_close(package(x), Rounding()(x))


def test_only_a_pt2_file_is_compiled(tmp_path, capsys):
    assert main(["export", "m.pt", str(tmp_path / "m.onnx"), "--compile"]) == 2
    assert "only a .pt2 file can be compiled" in capsys.readouterr().err
