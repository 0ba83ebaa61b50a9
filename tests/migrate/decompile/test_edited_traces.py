"""A decompiled trace is trained, cast and edited, and does what its eager source then does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from decompiling import assert_same_calls, decompiled, imported, source_of
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-2, 3, 24).reshape(2, 3, 4).sin()
POSITIONS = torch.arange(1000, 1008)


@pytest.fixture(params=["ours", "torch's"])
def trace(request):
    def traced(model, *args):
        model = copy.deepcopy(model)
        if request.param == "ours":
            return archive_of(ts.trace(model, args))
        return archive_of(stock("trace")(model, args, check_trace=False))

    return traced


class Function(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class NormAct(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Instance(nn.InstanceNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(3))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


TRAINED = {
    "dropout": lambda: Function(lambda self, x: F.dropout(x, 0.3, self.training) + 1),
    "in place": lambda: Function(lambda self, x: F.dropout(x * 2, 0.3, self.training, True)),
    "channels": lambda: Function(lambda self, x: F.dropout2d(x[None], 0.5, self.training)),
    "alpha": lambda: Function(lambda self, x: F.alpha_dropout(x, 0.3, self.training) + 1),
    "rrelu": lambda: Function(lambda self, x: F.rrelu(x, training=self.training)),
    "norm": lambda: NormAct(3, momentum=0.3),
    "norm without weights": lambda: NormAct(3, affine=False),
    "norm without statistics": lambda: NormAct(3, track_running_stats=False),
    "instance norm": lambda: Instance(3, affine=True, track_running_stats=True),
    "frozen norm": FrozenNorm,
}
ONLY_FROM_EVALUATION = {
    "average": lambda: NormAct(3, momentum=None),
    "always dropping": lambda: Function(lambda self, x: F.dropout(x, 0.5) + 1),
}
ONLY_FROM_TRAINING = {
    "attention": lambda: Function(
        lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.4 * self.training)
    ),
    "never dropping": lambda: Function(lambda self, x: F.dropout(x, 0.5, False) + 1),
}
CASES = [
    *((name, False) for name in TRAINED | ONLY_FROM_EVALUATION),
    *((name, True) for name in TRAINED | ONLY_FROM_TRAINING),
]


@pytest.mark.parametrize(("name", "traced_in_training"), CASES)
def test_either_mode_is_that_of_the_source(trace, name, traced_in_training):
    layer = (TRAINED | ONLY_FROM_EVALUATION | ONLY_FROM_TRAINING)[name]()
    source = nn.Sequential(nn.Linear(4, 4), layer).train(traced_in_training)
    model = decompiled(trace(source, X))
    source.load_state_dict(model.state_dict())
    for step, mode in enumerate([traced_in_training, True, True, False]):
        results = []
        for each in (model, source):
            torch.manual_seed(step)
            results.append((each.train(mode)(X + step), each.state_dict()))
        assert_close(*results)


def in_place_residual(self, x):
    x = x * 2
    x += self.drop(x).sin()
    return x


RESIDUALS = {
    "layer": lambda self, x: x + self.fc(self.drop(x)),
    "function": lambda self, x: self.fc(F.dropout(x, 0.5, self.training)) + x,
    "channels": lambda self, x: F.dropout1d(x, 0.5, self.training).sin() * x,
    "alpha": lambda self, x: F.alpha_dropout(x, 0.5, self.training) - x,
    "alpha channels": lambda self, x: F.feature_alpha_dropout(x, 0.5, self.training) - x,
    "twice": lambda self, x: self.drop(x) * self.drop(x),
    "both used again": lambda self, x: (y := self.drop(x)) * self.fc(y) + x,
    "weight": lambda self, x: F.linear(x, self.drop(self.fc.weight)) + self.fc(x),
    "in place": in_place_residual,
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_our_trace_tells_dropouts_input_from_its_result(name):
    source = Function(RESIDUALS[name], fc=nn.Linear(4, 4), drop=nn.Dropout()).eval()
    archive = archive_of(ts.trace(source, X))
    assert "its input is not used later" not in source_of(archive)
    model = decompiled(archive)
    for mode in (False, True):
        results = []
        for each in (model, source):
            torch.manual_seed(0)
            results.append(each.train(mode)(X + 1))
        assert_close(*results)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.ones(2))
        self.table, self.out = nn.Embedding(1010, 4), nn.Linear(4, 4)

    def forward(self, positions):
        x = self.table(positions)
        angles = positions[:, None].float() @ self.frequencies[None].float()
        return self.out(x * torch.cat([angles, angles], -1).cos().to(x.dtype) + x)


def weighted(function, **members):
    return Function(function, fc=nn.Linear(1, 4), **members)


def column(positions):
    return positions[:, None].float()


PRECISE = {
    "rotary": Rotary,
    "last": lambda: weighted(lambda self, p: p.float().cos()),
    "stacked": lambda: weighted(lambda self, p: torch.stack([p.float()] * 2).cos().float()),
    "into a layer": lambda: weighted(lambda self, p: self.fc(column(p).sin())),
    "shifted": lambda: weighted(lambda self, p: self.fc(column(p) - 1000)),
    "moved": lambda: weighted(lambda self, p: self.fc(column(p).cpu() + -1000)),
    "into a function": lambda: weighted(lambda self, p: F.linear(column(p).sin(), self.fc.weight)),
    "product": lambda: weighted(lambda self, p: column(p).sin() @ self.fc.weight.t()),
    "from a factory": lambda: weighted(
        lambda self, p: self.fc(torch.arange(1000, 1008, dtype=torch.float32)[:, None].cos()) + p[0]
    ),
    "across modules": lambda: weighted(
        lambda self, p: self.fc(self.wave(column(p))), wave=Function(lambda self, x: x.sin())
    ),
    "plain attribute": lambda: weighted(
        lambda self, p: self.fc((p[:, None] * self.rate).sin()), rate=torch.tensor([1.001])
    ),
    "constant": lambda: weighted(lambda self, p: (p * torch.tensor([1.001])).sin()),
    "complex table": lambda: weighted(
        lambda self, p: self.fc(torch.view_as_real(self.turns * column(p).sin())[..., 1]),
        turns=torch.polar(torch.ones(8, 1), column(POSITIONS)),
    ),
    "masked": lambda: weighted(
        lambda self, p: (
            self.fc(column(p).sin())
            .masked_fill(p[:4] > 1001, torch.finfo(self.fc.weight.dtype).min)
            .masked_fill(p[:4] < 1001, torch.tensor(torch.finfo(self.fc.weight.dtype).min))
            .softmax(-1)
        )
    ),
    "loss": lambda: weighted(
        lambda self, p: F.binary_cross_entropy(
            self.fc(column(p).sin())[:, 0].sigmoid(), (p > 1003).float()
        )
    ),
    "attention mask": lambda: weighted(
        lambda self, p: self.attention(
            *[self.fc(column(p).sin())] * 3, attn_mask=(p[:, None] - p).float()
        )[0],
        attention=nn.MultiheadAttention(4, 2),
    ),
    "stored": lambda: weighted(
        lambda self, p: (self.fc.weight * 1).index_add(0, p[:4] - 1000, column(p[:4]).sin())
    ),
    "state": lambda: Function(
        lambda self, p: self.gru(column(p).sin(), torch.zeros(1, 3, dtype=torch.float32))[0],
        gru=nn.GRU(1, 3),
    ),
}


@pytest.mark.parametrize("name", PRECISE)
def test_a_cast_rounds_nothing_that_may_have_been_meant_as_float32(trace, name):
    source = PRECISE[name]().eval()
    archive, expected = trace(source, POSITIONS), source(POSITIONS)
    assert torch.equal(decompiled(archive)(POSITIONS), expected)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        actual = decompiled(archive).to(dtype)(POSITIONS)
        assert_close(actual.float(), expected, rtol=0.02, atol=0.05)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.scale = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.register_buffer("frequencies", torch.tensor([1.0, 0.5, 0.25, 0.125]))

    def forward(self, positions):
        x = (positions[:, None] * self.frequencies.float()).cos()
        x = F.layer_norm(x.float() * 0.1 + 100, (4,), self.scale.float())
        return self.fc(x.to(self.fc.weight.dtype))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_cast_of_a_frozen_model_rounds_only_its_layers(is_traced):
    source = Tables().eval()
    compiled = stock("trace")(source, POSITIONS) if is_traced else stock("script")(source)
    model = decompiled(archive_of(stock("freeze")(compiled))).bfloat16()
    assert_close(model(POSITIONS).float(), source(POSITIONS), rtol=0.02, atol=0.02)


class Dropout(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, False)


def test_a_namesake_that_fixes_its_mode_is_no_stock_layer(trace):
    assert not isinstance(decompiled(trace(nn.Sequential(Dropout()).eval(), X))[0], nn.Dropout)


def test_a_state_dict_holds_all_that_a_cast_or_a_frozen_layer_needs(trace, tmp_path):
    source = Function(lambda self, x: self.fc(x.float().sin()), fc=nn.Linear(4, 4))
    ts.decompile(trace(source.requires_grad_(False), X), tmp_path / "out")
    torch.save(source.state_dict(), tmp_path / "out" / "weights.pt")
    model = imported(tmp_path / "out").load()
    assert torch.equal(model(X), source(X)) and not model.fc.weight.requires_grad


def test_a_cast_back_before_a_layer_is_found(trace):
    source = Rotary()
    archive = trace(source, POSITIONS)
    assert torch.equal(decompiled(archive).bfloat16()(POSITIONS), source.bfloat16()(POSITIONS))


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.rate = nn.Parameter(torch.ones(1)), torch.tensor([1.001])
        self.rates = [torch.tensor([1.001], dtype=torch.float64)]

    def forward(self, positions):
        return (positions * self.rate).sin() * self.weight, positions * self.rates[0]


def test_a_scripts_plain_tensors_move_but_are_not_rounded():
    model = decompiled(archive_of(stock("script")(Windowed())))
    assert_close(model.double().bfloat16()(POSITIONS), Windowed().bfloat16()(POSITIONS))
    assert model.to("meta").rate.is_meta and model.rates[0].is_meta


def commented(archive):
    lines = [line.split("  # guess: ") for line in source_of(archive).splitlines()]
    return {line[0].strip(): line[1] for line in lines if len(line) == 2}


@pytest.mark.parametrize(
    ("function", "code", "comment"),
    [
        (lambda self, x: self.fc(x).cpu(), "device", "was cpu; was float32"),
        (lambda self, x: self.fc(x).float(), "wide", "was float32"),
        (lambda self, x: F.dropout(x, 0.5, self.training), "self.training", "was False"),
        (lambda self, x: self.norm(x), "training=self.training", "was False"),
        (lambda self, x: self.average(x), "momentum=None", "momentum was None or 0.0"),
        (lambda self, x: self.spectral(x), "dot(", "never updated"),
        (lambda self, x: self.frozen(x), "self.", "frozen on purpose"),
        (lambda self, x: F.scaled_dot_product_attention(x, x, x), "x", "no dropout in training"),
        (lambda self, x: (y := self.drop(x)) + self.fc(y), "drop(", "its input is not used later"),
    ],
)
def test_a_guess_has_a_comment_on_its_line(trace, function, code, comment):
    layers = dict(fc=nn.Linear(4, 4), norm=NormAct(3), frozen=FrozenNorm(), drop=nn.Dropout())
    layers["spectral"] = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    layers["average"] = nn.BatchNorm1d(3, momentum=None)
    layers = {name: layers[name] for name in layers if name in function.__code__.co_names}
    ((line, said),) = commented(trace(Function(function, **layers).eval(), X)).items()
    assert code in line and said == comment


def test_a_trace_without_guesses_has_no_comment(trace):
    assert commented(trace(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), X)) == {}


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), act

    def forward(self, x):
        return self.act(self.fc(x))


SHARING = {
    "blocks": lambda act: nn.Sequential(Block(act), Block(act)),
    "depths": lambda act: nn.Sequential(nn.Sequential(Block(act)), Block(act), Block(act)),
    "one container": lambda act: nn.Sequential(nn.Linear(4, 4), act, nn.Linear(4, 4), act),
    "parent and child": lambda act: Function(
        lambda self, x: self.block(self.act(x)), act=act, block=Block(act)
    ),
}


@pytest.mark.parametrize("layer", [nn.Tanh, nn.PReLU, lambda: Block(nn.ReLU())])
@pytest.mark.parametrize("name", SHARING)
def test_a_shared_layer_can_be_replaced_in_each_holder(trace, name, layer):
    source = SHARING[name](shared := layer())
    archive = trace(source, X)
    assert "nn.Module," not in source_of(archive)
    paths = [p for p, each in source.named_modules(remove_duplicate=False) if each is shared]
    for path in paths:
        model, edited = decompiled(archive), copy.deepcopy(source)
        for each in (model, edited):
            holder, _, attribute = path.rpartition(".")
            setattr(each.get_submodule(holder), attribute, nn.Sigmoid())
        assert_close(model(X), edited(X))


def test_quantized_layers_share_a_class():
    quantization = torch.ao.quantization
    convolutions = [nn.Conv2d(2, 2, size, padding=size // 2) for size in (1, 3, 1, 5)]
    model = nn.Sequential(quantization.QuantStub(), *convolutions, quantization.DeQuantStub())
    model.qconfig, images = quantization.default_qconfig, torch.randn(2, 2, 6, 6)
    observed = quantization.prepare(model.eval())
    observed(images)
    archive = archive_of(stock("trace")(quantization.convert(observed), images))
    assert_same_calls(archive, [("forward", (images,))])
    assert source_of(archive).count("class Conv2d") == 1


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_sequence_of_equal_layers(trace, count):
    source = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
    assert_close(decompiled(trace(source, X))(X), source(X))


@pytest.mark.parametrize("name", ["placement", "constant", "scale", "dtype_", "wide", "device"])
def test_a_member_may_have_a_name_that_the_decompiler_likes(trace, name):
    def forward(self, x):
        moved = torch.ones(4, dtype=x.dtype).cos() * self.factor + torch.tensor([1.0, 2, 3, 4])
        return getattr(self, name)(x.cpu()) + moved

    layers = (Function(forward, factor=n, **{name: nn.Linear(4, 4)}) for n in (2, 3))
    source = nn.Sequential(*layers)
    assert_close(decompiled(trace(source, X))(X), source(X))
