import io
import math
import zipfile

import pytest
import torch
from support import archive_of, scripted, stock
from torch import nn

import torchshim as ts

pytestmark = pytest.mark.isolated


class Dividing(nn.Module):
    def forward(self, a: int, b: int):
        return a % b, a // b, divmod(a, b)

    @torch.jit.export
    def forked(self, a: int, b: int):
        return torch.jit._wait(torch.jit._fork(self.forward, a, b))

    @torch.jit.export
    def gcd(self, a: int, b: int):
        return math.gcd(a, b)


def test_it_raises_instead_of_trapping():
    module = scripted(Dividing())
    for divide in (module, module.plan(), module.method("forked")):
        assert divide(-7, 2) == (1, -4, (-4, 1))
        for arguments, message in [((1, 0), "ZeroDivision"), ((-(2**63), -1), "Overflow")]:
            with pytest.raises(ts.TorchError, match=message):
                divide(*arguments)
    for pair in [(-(2**63), -1), (-1, -(2**63)), (12, -18), (0, -1)]:
        assert module.method("gcd")(*pair) == math.gcd(*pair)


class Flooring(nn.Module):
    def forward(self, a: int, b: int):
        return a // b


def test_torchs_own_jit_keeps_its_operator():
    def stock_error():
        with pytest.raises(RuntimeError) as raised:
            stock("load")(archive_of(stock("script")(Flooring())))(1, 0)
        return str(raised.value).splitlines()[-1]

    before = stock_error()
    with pytest.raises(ts.TorchError, match="ZeroDivisionError"):
        scripted(Flooring())(1, 0)
    assert stock_error() == before and "ZeroDivisionError" not in before


class Remainder(nn.Module):
    def forward(self, a: int):
        return a % 12345 if a > 0 else a


def test_a_constant_remainder_by_zero_loads():
    edited = io.BytesIO()
    saved = zipfile.ZipFile(archive_of(stock("script")(Remainder())))
    with zipfile.ZipFile(edited, "w") as archive:
        for name in saved.namelist():
            content = saved.read(name)
            is_code = name.endswith(".py")
            archive.writestr(
                name, content.replace(b"a, 12345", b"1, 0    ") if is_code else content
            )
    edited.seek(0)
    module = ts.load(edited)
    for run in (module, module.plan(optimize=True)):
        assert run(-1) == -1
        with pytest.raises(ts.TorchError, match="ZeroDivision"):
            run(1)
