"""`load` and `save` in a `model.py` that is edited, trained, cast and stored again."""

import enum
import resource
import shutil
import signal
from typing import NamedTuple

import pytest
import torch
import zoo
from decompiling import imported
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(quantiz|TypedStorage)"
)

X = torch.linspace(-1, 1, 12).reshape(3, 4)
HEAD = "self.head = nn.Linear(4, 2)"


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))
        self.mix = nn.Parameter(torch.rand(4, 4))

    def forward(self, x):
        return (x @ self.mix) * self.weight + self.bias


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm, self.drop, self.head = Norm(), nn.Dropout(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.second(self.first(x)))))


class Phase(enum.Enum):
    COLD = 1
    WARM = 2


class Span(NamedTuple):
    low: torch.Tensor
    count: int


class Tally:
    def __init__(self, total: torch.Tensor):
        self.total = total
        self.calls = 0


class Stateful(nn.Module):
    last: torch.Tensor | None
    span: Span

    def __init__(self):
        super().__init__()
        self.packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
        self.rnn = nn.GRU(4, 4)
        self.register_buffer("history", torch.zeros(0, 4))
        self.scale = torch.rand(4)
        self.vocabulary = {"__class__": 0} | {f"word{n}": n for n in range(200)}
        self.tally, self.same_tally = Tally(torch.zeros(4)), Tally(torch.zeros(4))
        self.span, self.phase, self.last, self.steps = Span(torch.rand(4), 1), Phase.COLD, None, 0

    def forward(self, x):
        y, last = self.rnn(self.packed(x))[0] * self.scale, self.last
        self.history = torch.cat([self.history, y])
        self.tally.total += x.sum(0)
        self.tally.calls += 1
        self.vocabulary["__class__"] += 1
        if last is not None and self.phase == Phase.WARM:
            y = y + last
        self.span = Span(self.span.low + y[0], self.span.count + 1)
        self.last, self.phase, self.steps = y, Phase.WARM, self.steps + 1
        counts = self.steps + self.same_tally.calls + self.span.count + self.vocabulary["__class__"]
        self.same_tally = self.tally
        return y + self.history.sum() + self.same_tally.total + self.span.low + counts


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Each eager model and its folder."""
    folder = tmp_path_factory.mktemp("originals")
    models = {kind: kind().eval() for kind in (Net, Stateful)}
    for kind, model in models.items():
        ts.decompile(archive_of(stock("script")(model)), folder / kind.__name__)
    return {kind: (model, folder / kind.__name__) for kind, model in models.items()}


@pytest.fixture
def eager(originals):
    return originals[Net][0]


@pytest.fixture
def edit(originals, tmp_path):
    """Imports `model.py` after replacing one text by another. Edits add up, over one weights.pt."""

    def edited(old="", new="", kind=Net):
        if not (file := tmp_path / "model.py").exists():
            shutil.copytree(originals[kind][1], tmp_path, dirs_exist_ok=True)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new.replace("\n", "\n        "), 1))
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        return imported(tmp_path)

    return edited


def test_an_unedited_model_makes_no_initial_weights(edit, eager, monkeypatch):
    code, state = edit(), torch.get_rng_state()
    monkeypatch.delattr(code, "construct_like")
    assert_close(code.load()(X), eager(X))
    code.save(code.load())
    assert_close(code.load()(X), eager(X))
    assert torch.equal(state, torch.get_rng_state())


ADDITIONS = {
    "nested": "self.new = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.LSTM(3, 3))",
    "initialised": "self.new = nn.Linear(4, 3)\nnn.init.constant_(self.new.weight, 7)",
    "read": "self.new = nn.Linear(4, int(torch.tensor(3).item()))",
    "own": "self.new = nn.Module()\nself.new.gain = nn.Parameter(torch.rand(2))\n"
    "self.new.register_buffer('ids', torch.arange(3), persistent=False)",
    "tied": "self.new = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))\n"
    "self.new[1].weight = self.new[0].weight",
}


def tensors_of(module):
    return dict([*module.named_parameters(), *module.named_buffers()])


@pytest.mark.parametrize("addition", ADDITIONS)
def test_an_added_layer_keeps_its_initial_weights(edit, eager, addition):
    code = edit(HEAD, f"{HEAD}\n{ADDITIONS[addition]}")
    torch.manual_seed(1)
    expected = code.construct().new
    models = [code.load() for _ in range(2)]
    assert tensors_of(models[0].new).keys() == tensors_of(expected).keys()
    for name, tensor in tensors_of(models[0].new).items():
        # What is not random is what the constructor gives, and the rest has its range.
        is_fixed = torch.equal(tensor, tensors_of(models[1].new)[name])
        assert torch.equal(tensor, tensors_of(expected)[name]) == is_fixed
        assert is_fixed or 0 < tensor.abs().max() <= 1
    assert_close(models[0](X), eager(X))
    assert not models[0].new.training
    code.save(models[0])
    assert_close(tensors_of(code.load()), tensors_of(models[0]))


@pytest.mark.parametrize(
    "holder",
    [
        "ones = torch.ones(2)\nself.get = lambda: ones",
        "self.table = {'a': [torch.ones(2)]}\nself.get = lambda: self.table['a'][0]",
        "self.normal = torch.distributions.Normal(torch.ones(2), 1, validate_args=False)\n"
        "self.get = lambda: self.normal.loc",
    ],
)
def test_an_added_tensor_is_found_wherever_it_is_kept(edit, holder):
    assert edit(HEAD, f"{HEAD}\n{holder}").load().get().tolist() == [1, 1]


def test_an_added_layer_may_use_stored_weights(edit, eager):
    tie = "self.new = nn.Linear(4, 2)\nself.new.weight = self.head.weight"
    model = edit(HEAD, f"{HEAD}\n{tie}\nself.some = [self.head.bias]").load()
    assert model.new.weight is model.head.weight and model.some[0] is model.head.bias
    assert_close(model(X), eager(X))


def test_an_added_layer_follows_the_device_and_dtype(edit):
    code = edit()
    code.save(code.load().bfloat16())
    code = edit(HEAD, f"{HEAD}\n{ADDITIONS['own']}\nself.mask = torch.ones(2)")
    model = code.load("meta")
    assert (model.new.gain.dtype, model.new.ids.dtype) == (torch.bfloat16, torch.int64)
    assert all(tensor.is_meta for tensor in [model.mask, *tensors_of(model).values()])


def test_a_generated_class_starts_with_weights_that_train(edit):
    layer = edit(HEAD, f"{HEAD}\nself.new = Norm()").load().new
    assert layer.weight.tolist() == [1] * 4 and layer.bias.tolist() == [0] * 4
    assert 0 < layer.mix.abs().min() < layer.mix.abs().max() < 1


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        (HEAD, "self.head = nn.Linear(4, 5)", "head.weight"),
        (HEAD, "self.head = nn.Linear(9, 2)", "head.bias"),
        (HEAD, "self.head = nn.Linear(4, 2, bias=False)", "head.bias"),
        (HEAD, "self.top = nn.Linear(4, 2)", "head.weight"),
        (HEAD, "pass", "head.bias"),
        (HEAD, f"{HEAD}\nself.second.bias = self.first.bias", "second.bias"),
        ("torch.empty(4, 4)", "torch.empty(5, 4)", "norm.mix"),
    ],
)
def test_what_does_not_fit_is_named(edit, eager, old, new, name):
    code = edit(old, new)
    with pytest.raises(RuntimeError, match=name):
        code.load()
    with pytest.warns(UserWarning, match=name):
        model = code.load(strict=False)
    shapes = [{k: v.shape for k, v in tensors_of(m).items()} for m in (model, code.construct())]
    assert shapes[0] == shapes[1]
    assert all(tensor.abs().max() <= 1 for tensor in model.parameters())
    assert_close([model.first.weight, model.norm.weight], [eager.first.weight, eager.norm.weight])


def test_freezing_and_untying_in_a_constructor_count(edit, eager):
    model = edit("self.second.weight = self.first.weight", "self.head.requires_grad_(False)").load()
    assert_close(model(X), eager(X))
    assert model.first.weight.data_ptr() != model.second.weight.data_ptr()
    assert not model.head.weight.requires_grad and model.first.weight.requires_grad


def test_a_tuned_model_comes_back(edit):
    code = edit()
    model = code.load().double().train()
    model(X.double()).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.norm.eval().requires_grad_(False)
    model.second.bias, model.drop.p, model.epoch = model.first.bias, 0.0, 3
    code.save(model)
    again = code.load()
    assert_close(again(X.double()), model(X.double()), rtol=0, atol=0)
    assert again.epoch == 3 and again.second.bias is again.first.bias
    for look in (
        lambda each: [layer.training for layer in each.modules()],
        lambda each: [(name, p.requires_grad) for name, p in each.named_parameters()],
    ):
        assert look(again) == look(model)


def test_a_setting_can_be_edited_after_saving(edit):
    code = edit()
    code.save(code.load())
    assert edit("nn.Dropout()", "nn.Dropout(0.25)").load().drop.p == 0.25


def test_all_state_comes_back(edit, originals, tmp_path):
    code = edit(kind=Stateful)
    original = stock("load")(archive_of(stock("script")(originals[Stateful][0])))
    for _ in range(3):
        model = code.load()
        assert_close(model(X), original(X))
        code.save(model)
    assert sorted(path.name for path in tmp_path.glob("[!_]*")) == ["model.py", "weights.pt"]


def test_a_state_dict_loads_if_it_holds_all(edit, tmp_path):
    code, tuned = edit(), Net().eval()
    torch.save(tuned.state_dict(), tmp_path / "weights.pt")
    model = code.load()
    assert_close(model(X), tuned(X))
    assert model.second.weight is model.first.weight and model.head.bias.requires_grad
    torch.save({"head.bias": torch.ones(2)}, tmp_path / "weights.pt")
    with pytest.raises(RuntimeError, match="first.weight is missing.*norm.mix is missing"):
        code.load()


def test_what_a_state_dict_leaves_out_is_named(edit, tmp_path):
    code = edit(kind=Stateful)
    torch.save(code.load().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(RuntimeError) as raised:
        code.load()
    for name in ("scale", "vocabulary", "tally", "span", "_packed_params"):
        assert f"{name} is missing" in str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model, "head", nn.Linear(4, 5)), "head.weight"),
        (lambda model: setattr(model, "drop", nn.ReLU()), "drop"),
        (lambda model: setattr(model, "new", nn.Parameter(X)), "new"),
        (lambda model: setattr(model, "rows", X.numpy()), "numpy"),
        (lambda model: model.to("meta"), "meta"),
    ],
)
def test_a_model_that_would_not_come_back_is_not_saved(edit, eager, change, cause):
    code = edit()
    change(model := code.load())
    with pytest.raises(Exception, match=cause):
        code.save(model)
    assert_close(code.load()(X), eager(X))


def test_a_replaced_function_is_not_lost(tmp_path):
    eager = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8)).eval()
    ts.decompile(archive_of(stock("script")(eager)), tmp_path)
    code = imported(tmp_path)
    model = code.load()
    model.on_step = print  # no constructor sets it, so it is no part of the model
    code.save(model)
    model[0].activation = nn.functional.gelu
    with pytest.raises(RuntimeError, match="function 0.activation"):
        code.save(model)
    assert_close(code.load()(X), eager(X))


@pytest.mark.isolated
def test_a_full_disk_leaves_the_old_weights(tmp_path):
    ts.decompile(ts.trace(eager := nn.Sequential(nn.Linear(4, 9999)), X), tmp_path)
    code = imported(tmp_path)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    with pytest.raises((OSError, RuntimeError)):
        code.save(code.load().double())
    assert_close(code.load()(X), eager(X))
    assert not list(tmp_path.glob(".*"))


def test_a_quantized_layer_is_not_packed_off_the_cpu(tmp_path):
    """Torch's packing reads the weight as host memory, and crashes."""
    ts.decompile(zoo.archive("quantized_dynamic"), tmp_path)
    kind = "__torch__.torch.classes.quantized.LinearPackedParamsBase"
    with pytest.raises(RuntimeError, match="only on the CPU"):
        imported(tmp_path).unpacked({None: (kind, (torch.ones(2, 2, device="meta"), None))}, {})
