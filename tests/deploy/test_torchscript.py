"""From a decompiled folder, edited or not, back to a TorchScript archive."""

import copy
import enum
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from decompiling import assert_same, assert_same_archive, imported, rescripted, round_trip
from support import FIXTURES, archive_of, run, stock
from torch import Tensor, nn

import torchshim as ts
from torchshim._native.compiler import find_compiler
from torchshim.deploy.folder import open_folder
from torchshim.deploy.torchscript import NotScriptable, scripted, write_torchscript
from torchshim.migrate.export.refusal import NotExportable
from torchshim.tracing.arguments import Arguments

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.ones(1, 2)
EXTRA_FILES = {"config.json": b"{}", "../odd.bin": b"\x00\xff\x00", "a/empty": b""}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x) * 2

    @torch.jit.export
    def width(self) -> int:
        return self.linear.weight.size(0)


class Served(nn.Module):
    last: Tensor | None
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.head, self.twin = Head(), nn.Linear(2, 2)
        self.twin.weight = self.head.linear.weight
        self.r_max, self.calls, self.last, self.seen = 4.5, 0, None, []
        self.offset = torch.ones(2)

    def forward(self, x):
        self.calls += 1
        last = self.last
        y = self.head(x) + self.offset
        if last is not None:
            y = y + last
        self.last = y.detach()
        return y

    @torch.jit.export
    def reset(self) -> None:
        self.calls, self.last = 0, None

    @torch.jit.export
    def scaled(self, count: int = 2, factor: float = 1.0) -> float:
        return self.r_max * factor / count


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "plain"
    ts.decompile(archive_of(stock("script")(Served()), _extra_files=EXTRA_FILES), folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "plain")


def edit(folder, old, new):
    """Returns the number of the line at which the new text starts."""
    source = (folder / "model.py").read_text()
    (folder / "model.py").write_text(source.replace(old, new, 1))
    return source[: source.index(old)].count("\n") + 1


def add_method(folder, text):
    marker = "    @exported\n    def reset"
    return edit(folder, marker, textwrap.indent(textwrap.dedent(text), "    ") + "\n\n" + marker)


def test_a_cpp_program_serves_an_edited_and_tuned_folder(folder, tmp_path):
    add_method(folder, "def added(self, n: int) -> int:\n    return n + self.calls")
    edit(folder, "self.linear(x) * 2", "self.linear(x).tanh()")
    code = imported(folder)
    model = code.load()
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.reset()
    code.save(model)
    assert ts.export(folder, tmp_path / "new.pt") is not None

    root, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
    options = ["-std=c++20", "-O0", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{root}/include"]
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    source, program = Path(__file__).with_name("serve.cpp"), tmp_path / "serve"
    run(*find_compiler(), *options, source, "-o", program, *libraries)
    *numbers, config, size = run(program, tmp_path / "new.pt").stdout.split()

    first, second = model(X).sum().item(), model(X).sum().item()
    expected = [first, second, 2, first, 6.75, 2, 5, 4.5]
    assert list(map(float, numbers)) == pytest.approx(expected, rel=1e-4)
    assert (config, size) == ("{}", "3")


def test_names_types_ties_modes_and_extra_files_stay(folder):
    opened = open_folder(folder)
    opened.model.head.eval()
    module = scripted(opened)
    assert opened.methods == ["forward", "reset", "scaled"]
    assert module.extra_files == EXTRA_FILES
    assert module.type.name.endswith(".Served") and module["head"].type.name.endswith(".Head")
    assert module.training and not module["head"].training
    declared = {each.name: (each.type, each.is_buffer) for each in module.type.attributes}
    assert declared["last"] == ("Optional[Tensor]", False)
    assert (declared["seen"], declared["offset"]) == (("List[int]", False), ("Tensor", False))
    tied = [module.read(f"{path}.weight", as_torch=True) for path in ("twin", "head.linear")]
    assert tied[0].data_ptr() == tied[1].data_ptr() != opened.model.twin.weight.data_ptr()


def test_a_layer_in_two_places_keeps_one_state(folder):
    edit(folder, "self.twin = ", "self.again = self.head\n        self.twin = ")
    edit(folder, "self.linear = ", "self.count = 0\n        self.linear = ")
    edit(
        folder,
        "        return self.linear(x)",
        "        self.count += 1\n        return self.linear(x)",
    )
    again = rescripted(folder)
    again(X)
    assert again.again.count == again.head.count == 1


def test_what_stays_behind_is_named(folder, tmp_path):
    line = add_method(folder, "def fit(self, *batches):\n    pass\n\ndef ok(self):\n    return 1")
    add_method(folder, "@torch.jit.ignore\ndef plot(self):\n    pass")
    edit(folder, "self.r_max = ", "self.labels = {1, 2}\n        self.r_max = ")
    notes = write_torchscript(opened := open_folder(folder), tmp_path / "new.pt", None)
    by_name = dict(note.split(" is not in the archive: ") for note in notes)
    assert by_name.keys() == {"Served.fit", "Served.plot", "Served.labels"}
    assert f"model.py:{line + 1}: Compiled functions can't take" in by_name["Served.fit"]
    assert ts.load(tmp_path / "new.pt").call("ok") == 1
    with pytest.raises(NotScriptable, match=f"model.py:{line + 1}: "):
        scripted(opened, "fit")


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("sizes = []; sizes.append(1)", r"as in `items: list\[int\] = \[\]`"),
        ("x = torch.from_numpy(x.numpy())", "numpy"),
        ("x = (lambda: x)()", "Lambda aren't supported"),
        ("x = self.last.abs()", "`assert` that this `is not None`"),
    ],
)
def test_an_error_is_one_line_that_names_the_users(folder, tmp_path, statement, reason):
    line = edit(folder, "self.calls += 1", statement)
    (out := tmp_path / "new.pt").write_text("old")
    with pytest.raises(NotScriptable, match=rf"^cannot script \S+/model.py:{line}: .*{reason}.*$"):
        write_torchscript(open_folder(folder), out, None)
    assert out.read_text() == "old"


def test_a_call_into_python_is_refused_at_its_line(folder):
    add_method(folder, "@torch.jit.ignore\ndef plot(self) -> None:\n    pass")
    line = edit(folder, "self.calls += 1", "self.plot()")
    with pytest.raises(NotScriptable, match=f"model.py:{line}: Could not export Python"):
        scripted(open_folder(folder))


def test_a_torch_without_a_compiler_says_so(folder, monkeypatch):
    opened = open_folder(folder)
    monkeypatch.setitem(sys.modules, "torch.jit._recursive", None)
    with pytest.raises(NotScriptable, match="has no TorchScript compiler"):
        scripted(opened)


def test_an_example_finds_a_difference_in_a_later_call(folder, tmp_path):
    example, out = Arguments((X,), {}), tmp_path / "new.pt"
    assert write_torchscript(opened := open_folder(folder), out, example) == []
    assert opened.model.calls == ts.load(out)["calls"] == 0
    assert write_torchscript(ts.load(out), tmp_path / "copy.pt", example) == []
    edit(
        folder,
        "self.calls += 1",
        "x = x + self.calls * int(torch.jit.is_scripting()); self.calls += 1",
    )
    with pytest.raises(NotExportable, match="wrong in call 2"):
        write_torchscript(open_folder(folder), tmp_path / "wrong.pt", example)
    assert not (tmp_path / "wrong.pt").exists()


EDITS = """\
def edits(self, x: Tensor, n: int):
    n %= 3
    n //= -2
    whole = (x * 7).long()
    view = whole[0]
    whole |= 8
    exact = torch.tensor([0.1], dtype=torch.float64)
    lowest = torch.finfo(x.dtype).min
    if n > 5:
        return n, view, x, x, x, exact, lowest, "", [n]
    with torch.no_grad():
        x = F.leaky_relu(x, 1) * SCALE
    sizes = [*x.shape, round(2.5)]
    return n, view, 30 // whole, 1.0 - whole.byte(), x.bool(), exact, lowest, f"{{}}{n}", sizes
"""


def test_ordinary_python_keeps_its_meaning(folder):
    add_method(folder, EDITS)
    edit(folder, "class Head", "import torch.nn.functional as F\nSCALE = 2.5\nclass Head")
    actual, expected = rescripted(folder).edits(X, -4), open_folder(folder).model.edits(X, -4)
    assert_same(actual, expected)
    assert actual[5].item() == 0.1


def test_forces_by_autograd_and_an_undeclared_history(folder):
    edit(folder, "self.r_max = ", "self.history = []\n        self.r_max = ")
    steps = "y = x * x; self.history.append(y); ones = torch.ones_like(y)"
    grad = "torch.autograd.grad(y, x, grad_outputs=ones)[0], len(self.history)"
    add_method(folder, f"def forces(self, x):\n    {steps}\n    return {grad}")
    assert_same(rescripted(folder).forces(X.clone().requires_grad_()), (2 * X, 1))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(5))
        self.unused = nn.Sequential(nn.Bilinear(2, 2, 2))

    def forward(self, x):
        for layer in self.layers[1:]:
            x = layer(x).tanh()
        return x, torch.stack([layer(x) for layer in self.layers[:-1]])


def narrowed(rows: list[int] | None, pad: list[int] | int, box: Tensor):
    if isinstance(pad, list):  # noqa: SIM102
        if len(pad) > 2:
            raise ValueError("too long")
    for i in range(2):
        row = rows[i] if rows is not None else None
        if rows is not None and row is not None:
            rows[i] = row + 1
    start = max(box[0], 0)
    return rows, pad, start - box


class Mode(enum.Enum):
    ON = 1


def converted(mode: Mode, device: torch.device, table: dict[str, int]):
    if len(table) == 0:
        raise ValueError()
    return mode == Mode.ON, torch.ones(1, device=device), sorted(table.keys())


@pytest.mark.parametrize("name", ["slices", "narrowed", "converted"])
def test_code_that_the_compiler_would_not_take_as_it_stands(name, tmp_path):
    if name == "slices":
        archive, calls = archive_of(stock("trace")(Stack(), X)), [(X,)]
    elif name == "converted":
        archive = archive_of(stock("script")(converted))
        calls = [(Mode.ON, torch.device("cpu"), table) for table in ({"b": 1, "a": 2}, {})]
    else:
        archive, box = archive_of(stock("script")(narrowed)), torch.arange(1, 4)
        calls = [(None, 1, box), ([1, 2], [1], box), (None, [1, 2, 3], box)]
    again = round_trip(archive, tmp_path)
    assert_same_archive(archive, [("forward", args) for args in calls], again)


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_an_earlier_release(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{version}-decompiled", tmp_path / "old")
    again, model = rescripted(folder), open_folder(folder).model
    for _ in range(2):
        assert_same(again(X), model(X))
    assert list(ts.load(folder / "again.pt").extra_files) == ["note.txt"]
    edit(folder, "self.calls += 1", "sizes = []; sizes.append(1)")
    with pytest.raises(NotScriptable, match="Or decompile the archive again"):
        scripted(open_folder(folder))


def test_opening_again_reads_each_edit_and_leaves_nothing(folder):
    edit(folder, "class Head", "from gains import gain\nfrom .gains import gain as _\nclass Head")
    edit(folder, "self.linear(x) * 2", "gain(x)")
    before = copy.copy(sys.path), copy.copy(sys.meta_path)
    for factor in (3, 4):
        (folder / "gains.py").write_text(f"def gain(x):\n    return x * {factor}\n")
        opened = open_folder(folder)
        assert opened.model.head(X).tolist() == [[factor] * 2]
        assert scripted(opened)["head"](X).tolist() == [[factor] * 2]
    assert (sys.path, sys.meta_path) == before and "gains" not in sys.modules
    assert not list(folder.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.calls += 1", "self.calls +=", "model.py:{}: SyntaxError"),
        ("self.r_max = ", "self.r_max = 1 / 0 + ", "model.py:{}: ZeroDivisionError"),
        ("def load(", "def other(", r"needs a function load\(\)"),
    ],
)
def test_a_folder_whose_code_fails(folder, old, new, message):
    line = edit(folder, old, new)
    with pytest.raises(NotExportable, match=message.format(line)):
        open_folder(folder)


def test_a_folder_of_another_kind(tmp_path):
    with pytest.raises(NotExportable, match="has no model.py"):
        open_folder(tmp_path)


class Caching(nn.Module):
    def forward(self, x, cache: dict[str, torch.Tensor], seen: list[int]):
        cache["k"] = cache["k"] + x
        seen.append(len(seen))
        return cache["k"]


class CallsTwice(nn.Module):
    """Passes its own containers, as a C++ program does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        cache, seen = {"k": x}, [0]
        self.inner(x, cache, seen)
        return self.inner(x, cache, seen), seen


def test_a_round_trip_changes_the_containers_of_a_compiled_caller(tmp_path):
    stock("script")(Caching()).save(tmp_path / "m.pt")
    ts.decompile(tmp_path / "m.pt", tmp_path / "plain")
    ts.export(tmp_path / "plain", tmp_path / "again.pt", (torch.ones(1), {"k": torch.ones(1)}, [0]))
    caller = stock("script")(CallsTwice(stock("load")(tmp_path / "again.pt")))
    assert caller(torch.ones(1)) == CallsTwice(Caching())(torch.ones(1))
