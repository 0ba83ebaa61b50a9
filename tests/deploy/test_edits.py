"""An edit of a folder means in the archive what it means in Python, or the export refuses it."""

import shutil
import textwrap

import pytest
import torch
from decompiling import assert_same, imported, rescripted, round_trip
from support import archive_of, stock
from torch import Tensor, nn

import torchshim as ts
from torchshim.deploy.folder import open_folder
from torchshim.deploy.torchscript import NotScriptable, scripted
from torchshim.migrate.export.refusal import NotExportable

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.tensor([[1.0, -2.0], [0.5, 3.0], [2.0, 1.0]])
TOP, HEAD, RETURN = "class Net(", "self.head = nn.Linear(2, 2)", "return self.head(x)"
FORWARD, END = "    def forward(", "    return model\n"
TWICE = """import functools
def twice(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) * 2
    return wrapper"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.cutoff, self.labels = nn.Linear(2, 2), 4.5, ["a", "b"]

    def forward(self, x):
        return self.head(x)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net") / "plain"
    ts.decompile(archive_of(stock("script")(Net().eval())), folder)
    return folder


@pytest.fixture
def edited(pristine, tmp_path):
    def edit(top="", init=HEAD, decorator="", body=RETURN, construct=""):
        folder = shutil.copytree(pristine, tmp_path / "plain")
        source = (folder / "model.py").read_text().replace(") -> Tensor:\n", "):\n")
        for old, new in {
            FORWARD: f"    {decorator}\n{FORWARD}",
            HEAD: textwrap.indent(init, " " * 8).lstrip(),
            RETURN: textwrap.indent(body, " " * 8).lstrip(),
            END: f"    {construct}\n{END}",
            TOP: f"{top}\n{TOP}",
        }.items():
            assert old in source
            source = source.replace(old, new, 1)
        (folder / "model.py").write_text(source)
        return folder

    return edit


def subclass(method):
    top = f"class Head(nn.Linear):\n    gain = 3.0\n    {method}"
    return {"top": top, "init": "self.head = Head(2, 2)"}


KEPT = {
    "no_grad": {
        "top": "SCALE = 2",
        "decorator": "@torch.no_grad()",
        "body": "if x.dim() > 2:\n    return x\nreturn self.head(x) * SCALE",
    },
    "inference_mode": {"decorator": "@torch.inference_mode()"},
    "decorated_function": {
        "top": "@torch.no_grad\ndef double(x):\n    return x.bool() * x * 2",
        "body": "return double(self.head(x))",
    },
    "super": subclass("def forward(self, x):\n        return super().forward(x) * self.gain"),
    "operands": {
        "init": f"{HEAD}\nself.none, self.zero = None, 0",
        "body": "n = x.size(0)\ntable = {'a': 2}\n"
        "return (self.cutoff or 1.0, self.zero or n or 7, n and 5, self.none or 2,\n"
        "    table.get('a') or 4, table.get('b') or 4, n > 1 and n < 3, self.labels or ['z'])",
    },
    "powers": {
        "body": "n = x.size(0)\nm = n\nm **= 2\n"
        "return 2 ** x.size(0), n**2, 2**-1, 2**n, 2**-n, pow(n, 3), m, 2.0**n, x**n, x * 10**n"
    },
    "text": {
        "body": "n = x.size(0)\n"
        "return f'{n} {self.labels[0]} {[[n]]} {(n, True)}', '%s %d' % (n, n), '{}'.format(n)"
    },
    "read_globals": {
        "top": "SIZES, TABLE = [2, 3], {'a': [1]}\n"
        "def first(items: list[int]):\n    return items[0]",
        "body": "own = list(SIZES)\nown.append(first(SIZES))\n"
        "return x.view(SIZES), own, TABLE['a'][0]",
    },
    "unused_for_python": {
        "top": "@torch.jit.unused\ndef log(x):\n    return x",
        "body": "if self.training:\n    x = log(x)\n"
        "if not torch.jit.is_scripting():\n    log(x)\nreturn x",
    },
}


@pytest.mark.parametrize("name", KEPT)
def test_an_edit_keeps_its_meaning(edited, name):
    folder = edited(**KEPT[name])
    again, expected = rescripted(folder), open_folder(folder).model(X)
    for _ in range(3):
        assert_same(actual := again(X), expected)
    if isinstance(expected, tuple):
        assert list(map(type, actual)) == list(map(type, expected))
    else:
        assert actual.requires_grad == expected.requires_grad
    assert torch.is_grad_enabled()


def changed(body):
    top = "SEEN, TABLE = [1], {'a': [1]}\ndef grow(items: list[int]):\n    items.append(1)"
    return "global list or dict may be changed", {"top": top, "body": f"{body}  # here\nreturn x"}


def text(value, reason):
    return reason, {"body": f"return {value}  # here"}


REFUSED = {
    "wraps": ("has a decorator", {"top": TWICE, "decorator": "@twice  # here"}),
    "wraps_function": (
        "has a decorator",
        {"top": f"{TWICE}\n@twice  # here\ndef same(x):\n    return x", "body": "return same(x)"},
    ),
    "autocast": ("has a decorator", {"decorator": "@torch.autocast('cpu')  # here"}),
    "patched": (
        "forward is replaced on one Linear",
        {"construct": "model.head.forward = (lambda self, x: -x).__get__(model.head)  # here"},
    ),
    "call": ("never runs Head.__call__", subclass("def __call__(self, x): return -x  # here")),
    "append": changed("SEEN.append(1)"),
    "item": changed("TABLE['a'][0] += 1"),
    "alias": changed("seen = SEEN  # here\nseen.append(1)"),
    "callee": changed("grow(SEEN)"),
    "strings": text("f'{self.labels}'", r"write a List\[str\]"),
    "float": text("str(1 / 3)", "write a float"),
    "tensor": text("f'{x.sum()}'", "write a Tensor"),
    "percent": text("'%f' % self.cutoff", "rounds a number"),
    "format": text("'{:>4}'.format(1)", "only a plain"),
    "unused": (
        "log is marked @torch.jit.unused",
        {"top": "@torch.jit.unused\ndef log(x):\n    return x", "body": "return log(x)  # here"},
    ),
    "numpy": ("NumPy", {"top": "import numpy as np", "body": "return x * np.sqrt(2)  # here"}),
    "global_tensor": ("Make it a buffer", {"top": "T = torch.ones(2)", "body": "return T  # here"}),
    "checkpoint": (
        "variable number of arguments",
        {
            "top": "from torch.utils.checkpoint import checkpoint",
            "body": "return checkpoint(self.head, x)  # here",
        },
    ),
    "parametrized": (
        "remove_parametrizations",
        {
            "init": f"{HEAD}\nself.norm = nn.utils.weight_norm(nn.LayerNorm(2))  # here".replace(
                "utils.", "utils.parametrizations."
            )
        },
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_edit_is_refused_at_its_line(edited, name):
    reason, edit = REFUSED[name]
    folder = edited(**edit)
    line = (folder / "model.py").read_text().partition("# here")[0].count("\n") + 1
    with pytest.raises(NotScriptable, match=f"model.py:{line}: .*{reason}"):
        scripted(open_folder(folder))


@pytest.mark.parametrize("edit", [REFUSED[name][1] for name in ("wraps", "patched", "call")])
def test_a_program_follows_the_python_that_is_refused(edited, edit, tmp_path):
    ts.export(folder := edited(**edit), tmp_path / "m.pt2", X)
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(X), open_folder(folder).model(X))


def test_a_program_has_powers_of_ints(edited, tmp_path):
    body = "for i in range(3):\n    x = x * 2 ** (i - 1) + (x.size(0) ** 2 or 1)\nreturn x"
    ts.export(folder := edited(body=body), tmp_path / "m.pt2", X)
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(X), open_folder(folder).model(X))


def test_random_weights_must_be_saved_first(edited, tmp_path):
    init = f"{HEAD}\nself.extra = nn.Linear(2, 2)\nself.register_buffer('shift', torch.ones(2))"
    folder = edited(init=init, body="return self.extra(self.head(x))")
    with pytest.raises(NotExportable, match=r"for extra.weight, extra.bias, which .*save\(model\)"):
        ts.export(folder, tmp_path / "m.pt")
    code = imported(folder)
    code.save(model := code.load())
    assert_same(rescripted(folder)(X), model(X))


def test_constant_additions_need_no_saving(edited):
    init = f"{HEAD}\nself.shift = nn.Parameter(torch.ones(2))\nself.none = torch.zeros(0)"
    assert torch.equal(rescripted(edited(init=init, body="return x + self.shift"))(X), X + 1)


def test_a_resized_layer_gets_a_hint(edited):
    with pytest.raises(NotExportable, match=r"load\(strict=False\) and then save\(model\)"):
        open_folder(edited(init="self.head = nn.Linear(2, 5)"))


class Masked(nn.Module):
    def mask(self) -> Tensor | None:
        return None

    def forward(self, x):
        mask = self.mask()
        return x if mask is None else x * mask


def test_a_result_keeps_its_declared_type(tmp_path):
    again = round_trip(archive_of(stock("script")(Masked())), tmp_path)
    assert str(again.mask.schema).endswith("-> Tensor?")
