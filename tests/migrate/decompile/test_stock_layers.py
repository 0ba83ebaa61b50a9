"""Which modules are written as a class of `torch.nn`, and which only look like one."""

import warnings
from typing import Optional

import pytest
import torch
import torch.nn.functional as F
from support import archive_of, run_python, scripted, stock
from torch import nn

import torchshim
from torchshim.migrate.decompile.ir import Layer
from torchshim.migrate.decompile.ir_reader import read_program
from torchshim.migrate.decompile.pipeline import PASSES, run_passes

INDICES = "indices"
# Each constructor call, and the shapes of its inputs.
LAYERS = [
    ("Linear(3, 4)", (2, 3)),
    ("Linear(3, 4, bias=False)", (2, 5, 3)),
    ("Bilinear(3, 3, 2)", (2, 3), (2, 3)),
    ("Conv1d(3, 4, 3, padding='same')", (1, 3, 5)),
    ("Conv1d(3, 4, 3)", (3, 5)),
    ("Conv2d(4, 6, (3, 1), stride=2, padding=(1, 0), groups=2, bias=False)", (1, 4, 6, 6)),
    ("Conv2d(3, 4, 3, padding=(1, 2), padding_mode='reflect')", (1, 3, 6, 6)),
    ("Conv3d(2, 2, 2, dilation=2)", (1, 2, 4, 4, 4)),
    ("ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2)", (1, 4, 3, 3)),
    ("BatchNorm1d(3, eps=0.001, momentum=0.2)", (2, 3)),
    ("BatchNorm2d(3, affine=False)", (2, 3, 2, 2)),
    ("BatchNorm3d(3, track_running_stats=False)", (2, 3, 2, 2, 2)),
    ("InstanceNorm1d(3, affine=True)", (3, 4)),
    ("InstanceNorm2d(3, track_running_stats=True)", (2, 3, 4, 4)),
    ("GroupNorm(2, 4)", (2, 4, 3)),
    ("LayerNorm(4, eps=1e-12)", (2, 4)),
    ("LayerNorm((2, 2), bias=False)", (3, 2, 2)),
    ("LayerNorm(4, elementwise_affine=False)", (2, 4)),
    ("RMSNorm(4)", (2, 4)),
    ("Embedding(9, 3, padding_idx=1)", INDICES),
    ("ReLU(inplace=True)", (3,)),
    ("ReLU6()", (3,)),
    ("LeakyReLU(0.2)", (3,)),
    ("PReLU(num_parameters=3)", (2, 3)),
    ("ELU(alpha=0.5)", (3,)),
    ("GELU(approximate='tanh')", (3,)),
    ("GLU(dim=1)", (2, 4)),
    ("Softsign()", (3,)),
    ("Tanhshrink()", (3,)),
    ("Softmax2d()", (2, 3, 2, 2)),
    ("CosineSimilarity(dim=0)", (2, 3), (2, 3)),
    ("SmoothL1Loss(reduction='sum', beta=0.5)", (2, 3), (2, 3)),
    ("Softplus(beta=2)", (3,)),
    ("Hardtanh(min_val=-2.0, max_val=20.0)", (3,)),
    ("Threshold(0.1, 20.0)", (3,)),
    ("LogSoftmax(dim=1)", (2, 3)),
    ("Dropout(0.2)", (9,)),
    ("Dropout1d()", (4, 3)),
    ("Dropout2d(0.1)", (2, 3, 2, 2)),
    ("MaxPool2d(3, stride=2, padding=1, ceil_mode=True)", (1, 2, 6, 6)),
    ("MaxPool1d(2, return_indices=True)", (1, 2, 4)),
    ("AvgPool2d(3, stride=1, padding=1, count_include_pad=False)", (1, 2, 4, 4)),
    ("AdaptiveAvgPool2d((2, 3))", (1, 2, 4, 4)),
    ("AdaptiveMaxPool2d(1)", (1, 2, 4, 4)),
    ("ZeroPad2d((1, 0, 1, 0))", (1, 2, 4, 4)),
    ("ConstantPad1d(2, 0.5)", (1, 2, 4)),
    ("ReflectionPad2d(3)", (1, 2, 4, 4)),
    ("Flatten(start_dim=0, end_dim=1)", (2, 3, 4)),
    ("Unflatten(1, (2, 2))", (3, 4)),
    ("Upsample(scale_factor=2.0)", (1, 2, 3, 3)),
    ("Upsample(size=(5, 6), mode='bilinear', align_corners=True)", (1, 2, 3, 3)),
    ("UpsamplingBilinear2d(scale_factor=2.0)", (1, 2, 3, 3)),
    ("PixelShuffle(2)", (1, 4, 2, 2)),
    ("Identity()", (3,)),
    ("LSTM(3, 4, num_layers=2, batch_first=True, dropout=0.5, bidirectional=True)", (2, 5, 3)),
    ("GRU(3, 4, bias=False)", (2, 5, 3), (1, 5, 4)),
    ("RNN(3, 4, nonlinearity='relu')", (2, 5, 3)),
    ("LSTMCell(3, 4)", (2, 3)),
    ("GRUCell(3, 4)", (2, 3), (2, 4)),
    ("RNNCell(3, 4, nonlinearity='relu')", (2, 3)),
    ("MultiheadAttention(8, 2, dropout=0.1)", (3, 2, 8), (4, 2, 8), (4, 2, 8)),
]
ONLY_SCRIPTED = [
    "BatchNorm1d(3, momentum=None)",
    "BatchNorm1d(3, momentum=0.0)",
    "InstanceNorm2d(3)",
    "LPPool1d(2.0, 3, stride=3)",
    "LPPool2d(2.0, 3)",
    "PairwiseDistance(p=1.0)",
    "EmbeddingBag(9, 3, mode='sum')",
    "CrossEntropyLoss(label_smoothing=0.1)",
    "TransformerEncoder(TransformerEncoderLayer(8, 2, dim_feedforward=16, activation='gelu', "
    "batch_first=True), 2, norm=LayerNorm(8))",
    "Transformer(d_model=8, nhead=2, num_encoder_layers=1, num_decoder_layers=1, "
    "dim_feedforward=4, batch_first=True)",
]


class Holder(nn.Module):
    """Scripts a layer without calling it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer


class Caller(Holder):
    def __init__(self, layer, call=lambda layer, *inputs: layer(*inputs)):
        super().__init__(layer)
        self.call = call

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


def built(text):
    return eval(text, dict(vars(nn)))


def traced(model, *inputs):
    return torchshim.load(archive_of(stock("trace")(model, inputs, check_trace=False)))


def traced_by_us(model, *inputs):
    return torchshim.trace(model, inputs)


either_tracer = pytest.mark.parametrize("traced", [traced, traced_by_us])


def recognised(module):
    program = read_program(module)
    run_passes(program, PASSES)
    return program


def spelled(value):
    if not isinstance(value, Layer):
        return repr(value)
    arguments = [
        ("" if index < value.positional else f"{name}=") + spelled(argument)
        for index, (name, argument) in enumerate(value.arguments.items())
    ]
    return f"{value.name}({', '.join(arguments)})"


def constructor(module):
    layer = recognised(module).root.fields["layer"].layer
    return layer and spelled(layer)


def disguised(cls):
    """Gives a subclass the full name of its base."""
    (base,) = cls.__bases__
    return type(base.__name__, (base,), {"__module__": base.__module__, "forward": cls.forward})


def assert_same_results(model, module, *inputs):
    """Compares results and gradients, on the same random numbers."""
    outcomes = []
    for each in (model, module.to_python()):
        torch.manual_seed(1)
        results = each(*(value.clone() for value in inputs))
        total = sum(leaf.square().sum() for leaf in tensors_in(results))
        if total.requires_grad:
            total.backward()
        gradients = {name: value.grad for name, value in each.named_parameters()}
        outcomes.append((results, gradients, dict(each.state_dict())))
    torch.testing.assert_close(*outcomes)


def tensors_in(value):
    return [value] if torch.is_tensor(value) else [t for item in value for t in tensors_in(item)]


@pytest.mark.parametrize("text", [row[0] for row in LAYERS] + ONLY_SCRIPTED)
def test_scripted_layer_is_recognised(text):
    assert constructor(scripted(Holder(built(text)))) == text


@either_tracer
@pytest.mark.parametrize("row", LAYERS, ids=lambda row: row[0])
def test_traced_layer_is_recognised_and_computes_the_same(row, traced):
    text, *shapes = row
    inputs = [torch.tensor([[1, 2]]) if each == INDICES else torch.randn(each) for each in shapes]
    model = Caller(built(text))
    module = traced(model, *inputs)
    assert constructor(module) == text
    assert_same_results(model, module, *inputs)


def attend(layer, memory, padding, query, mask):
    return layer(query, memory, memory, padding, attn_mask=mask, need_weights=False)[0]


@pytest.mark.parametrize(
    ("text", "call", "inputs"),
    [
        ("Linear(3, 3)", lambda layer, x: layer(layer(x).relu()), [(2, 3)]),
        ("LSTM(3, 4, proj_size=2)", lambda layer, x: layer(x)[1][::-1], [(2, 5, 3)]),
        ("LSTM(4, 4)", lambda layer, c, x, h: layer(x, (h, c))[0], [(1, 2, 4)] * 3),
        ("LSTMCell(3, 4)", lambda layer, x: layer(-x, layer(x))[1], [(2, 3)]),
        ("AdaptiveAvgPool2d((1, None))", lambda layer, x: layer(x), [(1, 2, 3, 4)]),
        (
            "MultiheadAttention(8, 2, batch_first=True)",
            attend,
            [(2, 4, 8), (2, 4), (2, 3, 8), (3, 4)],
        ),
        (
            "MultiheadAttention(8, 2, bias=False, kdim=4, vdim=4)",
            lambda layer, q, k: layer(q, k, k, average_attn_weights=False)[::-1],
            [(3, 2, 8), (5, 2, 4)],
        ),
    ],
)
@either_tracer
def test_traced_calls_get_the_stock_signature(text, call, inputs, traced):
    model, inputs = Caller(built(text), call), [torch.randn(shape) for shape in inputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LSTM with projections")
        module = traced(model, *inputs)
        assert constructor(module) == text
        assert_same_results(model, module, *inputs)


@either_tracer
def test_fused_encoder_layer_becomes_one_that_has_gradients(traced):
    text = "TransformerEncoderLayer(8, 2, dim_feedforward=4, dropout=0.0, batch_first=True)"
    model = Caller(built(text), lambda layer, x, mask: layer(x, src_key_padding_mask=mask)).eval()
    inputs = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        module = traced(model, *inputs)
    assert constructor(module) == text
    assert "no dropout rate for the layer 'layer'" in recognised(module).notes[0]
    assert_same_results(model, module, *inputs)


@either_tracer
def test_tied_weight_that_a_trace_passes_around(traced):
    layers = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    layers[1].weight = layers[0].weight
    indices = torch.tensor([1, 2])
    module = traced(layers, indices)
    found = [spelled(each.layer) for each in recognised(module).root.children.values()]
    assert found == ["Embedding(5, 3)", "Linear(3, 5, bias=False)"]
    assert_same_results(layers, module, indices)


def test_flat_trace_gets_its_layers_back():
    model = nn.Sequential(nn.Conv1d(3, 4, 3, stride=2), nn.BatchNorm1d(4, eps=0.1)).eval()
    x = torch.randn(2, 3, 7)
    with torchshim.TracingSession(model) as session:
        session.output(model[1].forward(model[0].forward(session.input(x))))
    module = session.module
    assert module["0"].methods == []
    found = [spelled(each.layer) for each in recognised(module).root.children.values()]
    assert found == ["Conv1d(3, 4, 3, stride=2)", "BatchNorm1d(4, eps=0.1)"]
    assert_same_results(model, module, x)


def test_mode_that_a_trace_fixed_is_kept_and_reported():
    module = traced(Caller(nn.Dropout()).eval(), torch.ones(3)).train()
    program = recognised(module)
    assert not program.root.fields["layer"].training
    assert "fixed the layer 'layer' in evaluation mode" in program.notes[0]


@either_tracer
def test_layer_that_drops_in_evaluation_keeps_its_class(traced):
    assert constructor(traced(Caller(AlwaysDrops()).eval(), torch.ones(3))) is None


@either_tracer
def test_batch_norm_without_a_momentum_trains_as_its_source(traced):
    model, x = Caller(nn.BatchNorm1d(3, momentum=None)).eval(), torch.randn(8, 3) + 5
    module = traced(model, x)
    assert constructor(module) == "BatchNorm1d(3, momentum=None)"
    assert "None or 0.0" in recognised(module).root.fields["layer"].layer.guess
    decompiled = module.to_python()
    for each in (model, decompiled):
        each.train()(x)
        each(x * 2)
    torch.testing.assert_close(decompiled.state_dict(), model.state_dict())


@pytest.mark.parametrize(("momentum", "is_guessed"), [(None, True), (0.1, False), (0.0, False)])
def test_momentum_of_a_trace_in_training_is_kept(momentum, is_guessed):
    module = traced(Caller(nn.BatchNorm1d(3, momentum=momentum)), torch.randn(8, 3))
    layer = recognised(module).root.fields["layer"].layer
    assert layer.arguments.get("momentum", 0.1) == (1.0 if momentum is None else momentum)
    assert bool(layer.guess) == is_guessed


def test_layer_that_a_trace_never_called_is_a_guess():
    module = traced(Caller(nn.Linear(3, 3), lambda _, x: -x), torch.ones(3))
    assert "never called" in recognised(module).root.fields["layer"].layer.guess


@disguised
class Doubled(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight, self.bias) * 2


@disguised
class Clamped(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight, self.bias).clamp(max=1e30)


@disguised
class ForgetsItsBias(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight)


@disguised
class Detached(nn.Linear):
    def forward(self, input):
        return F.linear(input.detach(), self.weight, self.bias)


@disguised
class OddForLargeBatches(nn.BatchNorm1d):
    def forward(self, input):
        if input.size(0) > 100:
            return input
        if self.training:
            self.num_batches_tracked.add_(1)
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(input, mean, variance, self.weight, self.bias, self.training)


@disguised
class OddForOneValue(nn.ReLU):
    def forward(self, input):
        return input if bool(input.sum() == 42) else F.relu(input)


@disguised
class AlwaysDrops(nn.Dropout):
    def forward(self, input):
        return torch.dropout(input, self.p, True)


@disguised
class LearnsItsPadding(nn.Embedding):
    def forward(self, input):
        return F.embedding(input, self.weight)


@disguised
class IgnoresItsState(nn.GRUCell):
    def forward(self, input, hx: Optional[torch.Tensor] = None):  # noqa: UP045
        state = torch.zeros(input.size(0), self.hidden_size)
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return torch.gru_cell(input, state, *weights)


class Renamed(nn.Linear):
    pass


def without_bias_values(layer):
    nn.init.zeros_(layer.bias)
    return layer


def with_hook(layer):
    layer.register_forward_hook(halve)
    return layer


def with_plain_bias(layer):
    del layer.bias
    layer.bias = torch.ones(3)
    return layer


def with_other_weights(layer):
    layer._flat_weights = [each.detach() * 2 for each in layer._flat_weights]
    return layer


def with_other_padding(layer):
    layer._reversed_padding_repeated_twice = [2, 0]
    return layer


class ReLU(nn.ReLU):
    __module__ = nn.ReLU.__module__

    @torch.jit.export
    def extra_repr(self) -> str:
        return "mine"


def halve(module, inputs: tuple[torch.Tensor], output):
    return output / 2


def without_counter(layer):
    layer.num_batches_tracked = None
    return layer.eval()


LIARS = {
    "doubled": lambda: Doubled(3, 3),
    "clamped": lambda: Clamped(3, 3),
    "forgets its bias": lambda: without_bias_values(ForgetsItsBias(3, 3)),
    "detached": lambda: Detached(3, 3),
    "renamed": lambda: Renamed(3, 3),
    "no counter": lambda: without_counter(nn.BatchNorm1d(3)),
}
SCRIPTED_LIARS = {
    "large batches": lambda: OddForLargeBatches(3),
    "one value": OddForOneValue,
    "always drops": AlwaysDrops,
    "learns its padding": lambda: LearnsItsPadding(5, 3, padding_idx=2),
    "ignores its state": lambda: IgnoresItsState(3, 3),
    "plain bias": lambda: with_plain_bias(nn.Linear(3, 3)),
    "other weights": lambda: with_other_weights(nn.GRU(3, 3)),
    "other padding": lambda: with_other_padding(nn.Conv1d(3, 3, 3, 1, 1, padding_mode="reflect")),
    "one more method": ReLU,
    "max_norm": lambda: nn.Embedding(5, 3, max_norm=1.0),
}


@pytest.mark.parametrize("name", LIARS | SCRIPTED_LIARS)
def test_scripted_liar_is_not_recognised(name):
    assert constructor(scripted(Holder((LIARS | SCRIPTED_LIARS)[name]()))) is None


@pytest.mark.parametrize("name", LIARS)
def test_traced_liar_is_not_recognised(name):
    assert constructor(traced(Caller(LIARS[name]()), torch.randn(2, 3))) is None


@pytest.mark.parametrize("compile", [traced, lambda model, _: scripted(model)])
def test_hook_on_a_layer_still_acts(compile):
    model, x = nn.Sequential(with_hook(nn.Linear(3, 3))), torch.randn(2, 3)
    assert_same_results(model, compile(model, x), x)


def test_root_with_a_hook_is_not_stock():
    assert recognised(scripted(with_hook(nn.Linear(3, 3)))).root.layer is None


def test_changed_part_keeps_its_transformer_layer_from_being_stock():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    layer.norm2.eps = 1.00001e-5
    found = recognised(scripted(Holder(layer))).root.fields["layer"]
    assert found.layer is None
    assert spelled(found.fields["norm2"].layer) == "LayerNorm(4, eps=1.00001e-05)"


class ReadsGain(Holder):
    def forward(self, x):
        return self.layer(x) * self.layer.gain


class SetsWeight(Holder):
    def forward(self, x):
        self.layer.weight = x
        return self.layer(x)


class ReadsWeight(Holder):
    def forward(self, x):
        return self.layer(x) @ self.layer.weight


@pytest.mark.parametrize(
    ("parent", "expected"), [(ReadsGain, None), (SetsWeight, None), (ReadsWeight, "Linear(3, 3)")]
)
def test_stock_layer_must_serve_its_parent(parent, expected):
    layer = nn.Linear(3, 3)
    layer.gain = 2.0
    assert constructor(scripted(parent(layer))) == expected


def test_root_is_stock_only_with_the_stock_interface():
    layer = nn.Linear(3, 3)
    assert spelled(recognised(scripted(layer)).root.layer) == "Linear(3, 3)"
    layer.gain = 2.0
    assert recognised(scripted(layer)).root.layer is None


def test_recognising_leaves_the_module_and_the_generator_alone():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Embedding(3, 3))
    module, state = scripted(model), torch.get_rng_state()
    with torch.inference_mode():
        assert all(each.layer for each in recognised(module).root.children.values())
    assert torch.equal(torch.get_rng_state(), state)
    assert module.training
    for name, value in model.state_dict().items():
        assert torch.equal(module.read(name, as_torch=True), value)


def test_recognising_does_not_import_the_compiler(tmp_path):
    model = nn.ModuleList([nn.Embedding(3, 4), nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)])
    scripted(model).save(tmp_path / "model.pt")
    code = """
        import sys, torchshim
        from torchshim.migrate.decompile.pipeline import PASSES, run_passes
        from torchshim.migrate.decompile.ir_reader import read_program

        program = read_program(torchshim.load(sys.argv[1]))
        run_passes(program, PASSES)
        assert all(each.layer for each in program.root.children.values())
        assert "torch._dynamo" not in sys.modules
    """
    run_python(code, tmp_path / "model.pt")
