"""A layer that differs slightly from a stock one keeps its difference, whatever its name."""

import io
import linecache
import os
import random
import re
import zipfile

import pytest
import torch
import torch.nn.functional as F
from support import archive_of, scripted, stock
from torch import nn

import torchshim
from torchshim.migrate.decompile.ir_reader import read_program
from torchshim.migrate.decompile.pipeline import PASSES, run_passes
from torchshim.migrate.decompile.stock.layers import recognise_layers

SEED = int(os.environ.get("TORCHSHIM_CHANGED_LAYERS_SEED", "0"))

# Each stock layer, a copy of its `forward`, and the shape of its input without the batch.
LAYERS = {
    "Linear(3, 3)": ("F.linear(input, self.weight, self.bias)", (3,)),
    "Conv1d(2, 2, 3, padding=1)": ("self._conv_forward(input, self.weight, self.bias)", (2, 5)),
    "ReLU()": ("F.relu(input, inplace=self.inplace)", (3,)),
    "LeakyReLU(0.2)": ("F.leaky_relu(input, self.negative_slope, self.inplace)", (3,)),
    "GELU('tanh')": ("F.gelu(input, approximate=self.approximate)", (3,)),
    "Softmax(1)": ("F.softmax(input, self.dim, _stacklevel=5)", (3,)),
    "Softsign()": ("F.softsign(input)", (3,)),
    "Sigmoid()": ("torch.sigmoid(input)", (3,)),
    "Identity()": ("input", (3,)),
    "Flatten()": ("input.flatten(self.start_dim, self.end_dim)", (2, 2)),
    "Dropout(0.5)": ("F.dropout(input, self.p, self.training, self.inplace)", (3,)),
    "ReflectionPad1d(1)": ("F.pad(input, self.padding, 'reflect')", (2, 5)),
    "AdaptiveAvgPool1d(2)": ("F.adaptive_avg_pool1d(input, self.output_size)", (2, 5)),
    "LayerNorm(3)": (
        "F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)",
        (3,),
    ),
}
# `{}` stands for the stock expression. Most of these change nothing on small, ordinary inputs.
CHANGES = [
    "return ({})[:100]",
    "return ({}).nan_to_num()",
    "return ({}).detach()",
    "return ({}) * 1.0000001",
    "input = input[-150:]; return {}",
    "input = input.nan_to_num(); return {}",
    "input = input.detach(); return {}",
    "input.clamp_(min=-1e4); return {}",
    "input.nan_to_num_(); return {}",
]
SCRIPTED_CHANGES = [
    "assert input.size(0) < 100; return {}",
    "assert not bool(input.isnan().any()); return {}",
    "return input * 2 if input.size(0) == 200 else {}",
    "return input * 2 if input.dtype == torch.float64 else {}",
    "return {} if input.requires_grad else input * 2",
    "torch.manual_seed(3); return {}",
    "return ({}).float()",
]
PARTICULAR_CHANGES = [
    ("Identity()", "return input * 1.0"),
    ("Identity()", "return input.clone()"),
    ("ReLU()", "return F.relu(input, inplace=True)"),
    ("Softmax(1)", "return F.softmax(input, 1, 5, torch.float32)"),
    ("Softmax(1)", "return input.softmax(1, dtype=torch.float32)"),
    ("Softsign()", "return input / (input.abs() + 1.0000001)"),
    ("GELU('tanh')", "return F.gelu(input)"),
    ("LeakyReLU(0.2)", "return F.leaky_relu(input, 0.2000001, self.inplace)"),
    ("LayerNorm(3)", "return F.layer_norm(input, [3], self.weight, self.bias, 1.1e-5)"),
    ("LayerNorm(3)", "return F.layer_norm(input, [3], self.bias, self.weight, self.eps)"),
    ("Linear(3, 3)", "return F.linear(input, self.weight.detach(), self.bias)"),
    ("Dropout(0.5)", "return F.dropout(input, self.p, self.training, True)"),
    ("ReflectionPad1d(1)", "return F.pad(input, self.padding, 'replicate')"),
    ("Conv1d(2, 2, 3, padding=1)", "return F.conv1d(input, self.weight, None, 1, 1)"),
]


def defined(source, name):
    """TorchScript's compiler needs the function's source."""
    file = f"<changed layer {len(linecache.cache)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"torch": torch, "F": F, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def with_forward(text, body, under_torchs_name):
    layer = eval(text, dict(vars(nn)))
    base = type(layer)
    forward = defined(f"def forward(self, input):\n    {body}\n", "forward")
    home = base.__module__ if under_torchs_name else __name__
    layer.__class__ = type(base.__name__, (base,), {"__module__": home, "forward": forward})
    return layer


def examples(shape):
    """An ordinary input, and those on which the changes show."""
    ordinary, large = torch.randn(2, *shape), torch.randn(200, *shape)
    extreme = torch.randn(4, *shape)
    extreme[0], extreme[1], extreme[2] = float("nan"), float("inf"), -1e6
    return [ordinary, large, extreme, large.double()]


def observed(model, example, needs_gradient):
    """The result, and all else that a caller can see of the call."""
    torch.manual_seed(SEED)
    model.to(example.dtype).zero_grad()
    leaf = example.clone().requires_grad_(needs_gradient)
    given = leaf.clone()
    try:
        result = model(given)
    except (AssertionError, RuntimeError, torch.jit.Error):
        return {"raises": True}
    seen = {"result": result.detach().clone(), "input": given.detach().clone()}
    seen |= {"is a view": result.data_ptr() == given.data_ptr(), "next number": torch.rand(1)}
    if needs_gradient and result.requires_grad:
        result.sum().backward()
    seen["gradient"] = leaf.grad
    return seen | {name: each.grad is None for name, each in model.named_parameters()}


def behaviour(model, inputs):
    return [observed(model, each, flag) for each in inputs for flag in (True, False)]


def is_same(first, second):
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


COMPILERS = {
    "script": lambda model, _: scripted(model),
    "trace": lambda model, x: torchshim.load(
        archive_of(stock("trace")(model, x, check_trace=False))
    ),
    "our trace": torchshim.trace,
}


def cases():
    generator = random.Random(SEED)
    changes = [(text, body, True) for text, body in PARTICULAR_CHANGES]
    for text, (expression, _) in LAYERS.items():
        changes.append((text, generator.choice(CHANGES).format(expression), True))
        changes.append((text, generator.choice(SCRIPTED_CHANGES).format(expression), False))
    for text, body, can_be_traced in changes:
        for how in ["script", generator.choice(["trace", "our trace"])][: 1 + can_be_traced]:
            yield how, text, body, generator.random() < 0.5


@pytest.mark.parametrize("how", COMPILERS)
def test_unchanged_copies_are_recognised(how):
    class Copies(nn.Module):
        def forward(self, inputs: list[torch.Tensor]):
            results = [layer(inputs[index]) for index, layer in enumerate(self.layers)]
            return torch.cat([each.flatten() for each in results])

    model = Copies()
    model.layers = nn.ModuleList(
        with_forward(text, f"return {expression}", True) for text, (expression, _) in LAYERS.items()
    )
    inputs = [torch.randn(2, *shape) for _, shape in LAYERS.values()]
    decompiled = COMPILERS[how](model, (inputs,)).to_python()
    assert [type(each) for each in decompiled.layers.children()] == [
        type(each).__base__ for each in model.layers
    ]


@pytest.mark.parametrize(("how", "text", "body", "under_torchs_name"), list(cases()))
def test_a_change_survives(how, text, body, under_torchs_name):
    torch.manual_seed(SEED)
    model = nn.Sequential(with_forward(text, body, under_torchs_name))
    inputs = examples(LAYERS[text][1])
    decompiled = COMPILERS[how](model, inputs[0].clone()).to_python()
    torch.manual_seed(SEED)
    unchanged = nn.Sequential(eval(text, dict(vars(nn))))
    expected = behaviour(model, inputs)
    assert not is_same(expected, behaviour(unchanged, inputs)), "no input shows the change"
    assert is_same(expected, behaviour(decompiled, inputs))


def rewritten(archive, edit):
    """The archive after `edit` has changed the dict that holds the text of its code files."""
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        code = {name: old.read(name).decode() for name in old.namelist() if name.endswith(".py")}
        edit(code)
        for name in (name for name in old.namelist() if not name.endswith(".debug_pkl")):
            new.writestr(name, code[name] if name in code else old.read(name))
    file.seek(0)
    return file


def test_an_edited_function_of_torch_keeps_its_edit():
    def edit(code):
        (name,) = (name for name in code if name.endswith("nn/functional.py"))
        code[name] = code[name].replace("torch.pow(", "torch.mul(")

    model, x = nn.Sequential(nn.LocalResponseNorm(2)), torch.randn(2, 3, 4)
    edited = torchshim.load(rewritten(archive_of(stock("script")(model)), edit)).to_python()
    expected = stock("load")(rewritten(archive_of(stock("script")(model)), edit))(x)
    assert not torch.allclose(expected, model(x))
    torch.testing.assert_close(edited(x), expected)


class Attends(nn.Module):
    def __init__(self, **flags):
        super().__init__()
        self.layer, self.flags = nn.MultiheadAttention(4, 2, batch_first=True), flags
        nn.init.normal_(self.layer.in_proj_bias)

    def forward(self, query, memory, padding, mask):
        results = self.layer(query, memory, memory, padding, attn_mask=mask, **self.flags)
        return results[: 1 + self.flags.get("need_weights", True)]


class Calls(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def attention_inputs():
    # With equal sizes, an edit that mixes up two dimensions still runs.
    padding = torch.tensor([[False, True], [False, False]])
    return torch.randn(2, 2, 4), torch.randn(2, 2, 4), padding, padding.T.flip(0).triu(1)


EDITED = {
    "attention": lambda: (Attends(), attention_inputs()),
    "attention without weights": lambda: (Attends(need_weights=False), attention_inputs()),
    "GRU": lambda: (Calls(nn.GRU(2, 2, 2)), (torch.randn(2, 2, 2),)),
    "GRUCell": lambda: (Calls(nn.GRUCell(2, 2)), (torch.randn(2, 2),)),
    "LSTMCell": lambda: (Calls(nn.LSTMCell(2, 2)), (torch.randn(2, 2),)),
    "BatchNorm1d": lambda: (Calls(nn.BatchNorm1d(2)), (torch.randn(2, 2, 2),)),
    "ConvTranspose1d": lambda: (Calls(nn.ConvTranspose1d(2, 2, 2)), (torch.randn(2, 2, 2),)),
}
OTHER_WORDS = (
    {"True": "False", "False": "True", "0": "1", "1": "0", "2": "1", "-1": "-2", "-2": "-1"}
    | {"add": "sub", "add_": "sub_", "mul": "add", "eq": "ne", "ne": "eq", "sigmoid_": "tanh_"}
    | {"softmax": "log_softmax", "mean": "sum", "tanh": "relu", "-inf": "-1e9", "gt": "lt"}
)
EDITS = int(os.environ.get("TORCHSHIM_CHANGED_LAYERS_EDITS", "8"))


def edits_of(archive, generator):
    """Copies of the archive, in each of which one word of a statement in torch's code differs."""
    places = []
    rewritten(archive, lambda code: places.extend(editable_places(code)))
    for name, start, word in generator.sample(places, min(EDITS, len(places))):

        def edit(code, name=name, start=start, word=word):
            code[name] = code[name][:start] + OTHER_WORDS[word] + code[name][start + len(word) :]

        yield f"{word} at {start} of {name}", rewritten(archive, edit)


def editable_places(code):
    for name in sorted(name for name in code if "/torch/nn/" in name):
        for statement in re.finditer(r'(?m)^ +(if |[\w, ]+ = )[^"\n]*\([^"\n]*$', code[name]):
            for word in re.finditer(r"-?[\w]+(?![\w.])", statement[0]):
                if word[0] in OTHER_WORDS and statement[0][word.start() - 1] in " .([=":
                    yield name, statement.start() + word.start(), word[0]


def outcome(model, inputs):
    torch.manual_seed(SEED)
    try:
        return model(*inputs), dict(model.state_dict())
    except (RuntimeError, IndexError, torch.jit.Error):
        return None


def is_stock(archive):
    program, runs = read_program(torchshim.load(archive)), [each.run for each in PASSES]
    run_passes(program, PASSES[: runs.index(recognise_layers) + 1])
    archive.seek(0)
    return program.root.children["layer"].layer is not None


@pytest.mark.parametrize("name", [name for name in EDITED if name != "attention without weights"])
def test_an_edited_script_keeps_its_class(name):
    model, _ = EDITED[name]()
    holder = nn.Module()
    holder.layer = model.layer
    archive = archive_of(stock("script")(holder))
    assert is_stock(archive)
    edits = list(edits_of(archive, random.Random(SEED)))
    assert edits and [edit for edit, edited in edits if is_stock(edited)] == []


@pytest.mark.parametrize("name", EDITED)
def test_an_edit_of_a_trace_survives(name):
    """Libtorch runs each edited archive. Some edits only change a setting, or nothing."""
    torch.manual_seed(SEED)
    model, inputs = EDITED[name]()
    archive = archive_of(stock("trace")(model, inputs, check_trace=False))
    assert is_stock(archive)
    original, shown = outcome(stock("load")(archive), inputs), 0
    for edit, edited in edits_of(archive, random.Random(SEED)):
        expected = outcome(stock("load")(edited), inputs)
        if expected is not None and not is_same(expected, original):
            shown += 1
            edited.seek(0)
            actual = outcome(torchshim.load(edited).to_python(), inputs)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=edit)
    assert shown
