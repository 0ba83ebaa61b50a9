"""`install`, and the functions that leave code to run eagerly."""

import copy
import importlib
import inspect
import io
import pickle
import re
import sys

import pytest
import torch
from support import stock
from torch import nn
from torch.testing import assert_close

from torchshim import compat

NAMES = sorted(set(compat.__all__) - {"install"})


def torchs(name):
    homes = ("_script", "_trace", "_serialization", "_freeze", "_async", "_fuser")
    modules = (importlib.import_module(f"torch.jit.{home}") for home in homes)
    return next(vars(module)[name] for module in modules if name in vars(module))


@pytest.fixture
def without_names(monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(torch.jit, name, None, raising=False)
        delattr(torch.jit, name)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_torchs(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.name == "_compilation_unit" or p.default)
            for p in inspect.signature(function).parameters.values()
        ]
        for function in (getattr(compat, name), torchs(name))
    )
    assert len(NAMES) == 12 and ours == theirs


def test_install_adds_only_what_is_missing(without_names):
    torch.jit.load = print
    assert sorted(compat.install("torchshim")) == [name for name in NAMES if name != "load"]
    assert compat.install("torchshim") == [] and torch.jit.fork is compat.fork
    assert len(compat.install()) == 11 and torch.jit.load is print
    with pytest.raises(ValueError, match="prefer"):
        compat.install(prefer="ours")


def test_install_takes_the_copies_that_torch_has(without_names, monkeypatch):
    expected = {name: torchs(name) for name in NAMES} | {"freeze": compat.freeze}
    monkeypatch.delattr(torch.jit._freeze, "freeze")
    assert len(compat.install()) == 12 and compat.install() == []
    assert {name: getattr(torch.jit, name) for name in NAMES} == expected
    assert stock("trace")(lambda x: x + 3, torch.ones(1)).graph.findNode("prim::Constant")["value"]
    assert len(compat.install(prefer="torchshim")) == 11 and torch.jit.script is compat.script


class Net(nn.Linear):
    pass


@pytest.mark.isolated
def test_what_ran_eagerly_cannot_be_saved(tmp_path):
    def function(x):
        return x

    class Old(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2)

        @compat.script_method
        def forward(self, x):
            return self.linear(x) + 1

    model, old, path = Net(2, 2), Old(), tmp_path / "m.pt"
    assert compat.script(compiled := stock("script")(model)) is compiled
    assert compat.script(Net) is compat.interface(Net) is Net
    assert compat.freeze(model.eval()) is compat.optimize_for_inference(model) is model
    assert_close(old(torch.ones(2)), old.linear(torch.ones(2)) + 1)
    for eager in (compat.script(model), compat.script(function), old):
        for save in (eager.save, lambda path: compat.save(eager, path)):  # noqa: B023
            with pytest.raises(TypeError, match="eagerly.*trace.*prefer='torch'"):
                save(path)
    assert not path.exists()
    compat.save(compat.trace(copy.deepcopy(old), torch.ones(2)), path)
    assert_close(stock("load")(path)(-torch.ones(2)), old(-torch.ones(2)))


def test_fork_and_wait_eagerly_and_in_a_trace():
    def function(x):
        futures = compat.fork(torch.add, x, other=1), compat.fork(lambda: (x.sin(), "text"))
        return compat.wait(futures[0]) * futures[1].wait()[0]

    x = torch.randn(3)
    assert isinstance(compat.fork(int), torch.jit.Future)
    assert_close(function(x), (x + 1) * x.sin())
    assert_close(
        stock("load")(io.BytesIO(compat.trace(function, -x).save_to_buffer()))(x), function(x)
    )


def test_the_fusion_strategy_is_libtorchs():
    old = compat.set_fusion_strategy([("STATIC", 3), ("DYNAMIC", 4)])
    seen = torch._C._jit_set_fusion_strategy([("STATIC", 1)])
    # Torch names the old stages in its own way, so only the depths are compared.
    assert [depth for _, depth in seen] == [3, 4]
    assert compat.set_fusion_strategy(old) == [("STATIC", 1)]
    with pytest.raises(ValueError, match="'FAST'"):
        compat.set_fusion_strategy([("FAST", 1)])


@pytest.mark.isolated
def test_the_product_needs_none_of_torchs_python_jit():
    for name, module in list(sys.modules.items()):
        for removed in NAMES if name.startswith("torch.jit") else ():
            vars(module).pop(removed, None)
    private = "import_ir|_create_function|_set_tracing|parse_ir|_jit_(?!get_)|_freeze|fork|wait"
    for name in filter(re.compile(private).match, dir(torch._C)):
        delattr(torch._C, name)
    assert sorted(compat.install()) == NAMES
    jit, model, x = torch.jit, nn.Sequential(nn.Linear(2, 2)).eval(), torch.ones(2)
    jit.set_fusion_strategy([("DYNAMIC", 1)])
    frozen = jit.optimize_for_inference(jit.trace_module(jit.script(model), {"forward": x}))
    assert_close(jit.wait(jit.fork(pickle.loads(pickle.dumps(frozen)), x)), model(x))
