"""What torch's own functions give goes into ours, and the other way round."""

import gc
import io
import types

import pytest
import torch
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim import compat

X = torch.ones(2, 3)
TORCHS = types.SimpleNamespace(
    **{name: stock(name) for name in ("script", "trace", "freeze", "save", "load")}
)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def forward(self, x):
        return self.layers(x) if x.sum() > 0 else -x

    @torch.jit.export
    def encode(self, x):
        return self.layers(x).tanh()


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + self.inner.encode(x)


def doubled(module, inputs: tuple[torch.Tensor], output):
    return output * 2


def reloaded(jit, model):
    jit.save(model, file := io.BytesIO())
    return jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("maker", "user"), [(compat, TORCHS), (TORCHS, compat)])
def test_a_loaded_module_keeps_its_branches(maker, user):
    model = Branching().eval()
    loaded = maker.load(archive_of(stock("script")(model)))
    assert user.script(loaded) is loaded and user.trace(loaded, X) is loaded
    made = [(user.freeze(loaded), model), (user.trace(Around(loaded), X), Around(model))]
    made += [(reloaded(user, each), source) for each, source in [(loaded, model), *made]]
    made.append((user.script(Around(loaded)), Around(model)))
    del loaded
    gc.collect()
    for result, source in made:
        assert_close((result(X), result(-X)), (source(X), source(-X)))


def test_torchs_functions_share_a_views_parameters_and_run_its_hooks():
    (model := Branching().eval()).register_forward_hook(doubled)
    view = compat.load(archive_of(stock("script")(model)))
    assert not isinstance(view, torch.jit.ScriptModule)
    for outer in (TORCHS.script(Around(view)), TORCHS.trace(Around(view), X)):
        assert_close(outer(X), Around(model)(X))
        assert list(map(id, outer.parameters())) == list(map(id, view.parameters()))


def test_torchs_save_takes_a_module(tmp_path):
    module, path, files = ts.trace(torch.sin, X), tmp_path / "m.pt", {"note": ""}
    TORCHS.save(module, path, _extra_files={"note": "kept"})
    assert_close(TORCHS.load(path, _extra_files=files)(X), reloaded(TORCHS, module)(X))
    assert files == {"note": b"kept"}
