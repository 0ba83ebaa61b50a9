"""Each construct of TorchScript, against torch's own interpreter."""

import enum
import functools
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from decompiling import assert_same_archive, assert_same_calls, round_trip, source_of
from support import archive_of, stock
from torch import Tensor, nn

import torchshim as ts

X = torch.arange(6.0).reshape(2, 3) - 2


def return_inside_loops(rows: list[list[int]], wanted: int) -> tuple[int, int]:
    for i, row in enumerate(rows):
        for j, item in enumerate(row):
            if item < 0:
                break
            if item == wanted:
                return i, j
    return -1, -1


def while_with_exits(n: int) -> list[int]:
    seen: list[int] = []
    while n > 1 and len(seen) < 20:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        if n % 5 == 0:
            continue
        if n == 13:
            break
        seen.append(n)
    return seen


def swaps(n: int) -> tuple[int, int, int]:
    a, b, c = 0, 1, 2
    for _ in range(n):
        a, b, c = b, a + b, a
    return a, b, c


def old_value_outlives_the_new(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    previous = x
    for _ in range(n):
        previous = x
        x = x * 2
    return previous, x


def reads_before_a_write(x: Tensor) -> Tensor:
    view = x[0]
    return (x * 2) + view.add_(1) + (x * 3)


def grows_while_iterating(items: list[int]) -> list[int]:
    for item in items:
        items.append(item + 1)
    return items


def zips(a: list[int], b: list[float]) -> list[float]:
    return [i * x + y for i, (x, y) in enumerate(zip(a, b))]  # noqa: B905


def ranges(n: int) -> list[int]:
    return [i for i in range(n, -3, -2)] + [i for i in range(1, n)]  # noqa: C416


def without_gradients(x: Tensor, early: bool) -> tuple[Tensor, bool]:
    with torch.no_grad():
        y = x * 2
        if early:
            return y, torch.is_grad_enabled()
    return y + x, torch.is_grad_enabled()


def dtypes(x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, int, bool]:
    if dtype is None:
        dtype = torch.float64 if x.is_floating_point() else x.dtype
    return x.to(dtype), dtype, x.dtype in [torch.float32, torch.int8]


def narrows(value: int | str | Tensor | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, int):
        return str(value + 1)
    return value if isinstance(value, str) else str(value.dim())


class Circle:
    def __init__(self, radius: float):
        self.radius = radius


class Square:
    def __init__(self, side: float):
        self.side = side


class Origin:
    def __init__(self):
        self.x = 0


def constructs_without_arguments() -> int:
    return Origin().x


def tells_classes_apart(is_round: bool) -> float:
    shape: Circle | Square = Square(2.0)
    if is_round:
        shape = Circle(3.0)
    return shape.radius if isinstance(shape, Circle) else shape.side


def takes_anything(value: Any) -> int:
    return value if isinstance(value, int) else -1


def sizes_as_tuples(size: list[int], other: list[int] | None) -> tuple[list[int], bool]:
    return size + [1], other is not None and other == [2, 3]  # noqa: RUF005


def float_argument(x: Tensor, scale: float) -> tuple[Tensor, float]:
    return x * scale, scale


class OutOfRange(Exception):
    pass


def raises(n: int) -> int:
    assert n != 1, f"got {n}"
    assert n != 2
    if n == 3:
        raise OutOfRange("three")
    if n == 4:
        raise KeyError
    return n


def calls_torch(x: Tensor) -> list[Tensor]:
    image = x[None, None]
    return [
        F.interpolate(image, scale_factor=1.5, mode="bilinear"),
        F.max_pool2d(image, 2),
        F.max_pool2d(image, 2, return_indices=True)[1],
        F.normalize(x, dim=0),
        F.softmax(x, 1, dtype=torch.float64),
        F.cross_entropy(x, torch.tensor([0, 2]), reduction="none"),
        F.embedding(torch.tensor([1]), x.clone(), max_norm=0.5),
        torch.norm(x, p=1, dim=1),
        torch.unique(x.abs()),
        torch.sparse.mm(x.to_sparse(), x.t()),
        torch.meshgrid(x[0], x[1], indexing="ij")[1],
    ]


class Point(NamedTuple):
    x: float
    y: Tensor


def nested_named_tuples(points: list[Point], origin: Point | None) -> list[Point]:
    return [Point(p.x - (0.0 if origin is None else origin.x), p.y) for p in points]


FUNCTIONS = {
    return_inside_loops: [([[1, -1, 3], [2, 3]], 3), ([[1]], 9), ([], 0)],
    while_with_exits: [(1,), (6,), (7,), (27,)],
    swaps: [(0,), (1,), (7,)],
    old_value_outlives_the_new: [(X, 0), (X, 3)],
    reads_before_a_write: [(X,)],
    grows_while_iterating: [([1, 5],)],
    zips: [([1, 2, 3], [0.5, 1.5, 2.5, 3.5])],
    ranges: [(4,), (-5,)],
    without_gradients: [(X, True), (X, False)],
    dtypes: [(X, None), (X.long(), None), (X, torch.int32), (X, 5)],
    narrows: [(None,), (1,), ("a",), (X,)],
    tells_classes_apart: [(True,), (False,)],
    constructs_without_arguments: [()],
    takes_anything: [(1,), (True,), ("a",)],
    sizes_as_tuples: [((2, 2), X.shape), ([1], None)],
    float_argument: [(X.long(), 2)],
    raises: [(0,), (1,), (2,), (3,), (4,)],
    calls_torch: [(X,)],
    nested_named_tuples: [([(1.0, X)], None), ([(1.0, X)], (0.5, X))],
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_functions(function, tmp_path):
    archive = archive_of(stock("script")(function))
    calls = [("forward", args) for args in FUNCTIONS[function]]
    assert_same_calls(archive, calls)
    assert_same_archive(archive, calls, round_trip(archive, tmp_path))


@pytest.mark.parametrize(
    "function, lines",
    [
        (return_inside_loops, ["for i, row in enumerate(rows):", "return i, j", "break"]),
        (while_with_exits, ["while n > 1 and len(seen) < 20:", "continue", "seen: list[int] = []"]),
        (zips, ["[i * x + y for i, (x, y) in enumerate(zip(a, b))]"]),
        (without_gradients, ["with torch.no_grad():"]),
        (raises, ['assert n != 1, f"got {n}"', "class OutOfRange(Exception):"]),
        (calls_torch, ['F.interpolate(image, scale_factor=1.5, mode="bilinear")']),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_authors_statements_come_back(function, lines):
    source = source_of(archive_of(stock("script")(function)))
    assert [line for line in lines if line not in source] == []


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"


class Counter:
    def __init__(self, start: int):
        self.count = start
        self.history: list[Tensor] = []

    def step(self, x: Tensor) -> int:
        self.count += 1
        self.history.append(x)
        return self.count

    @property
    def doubled(self) -> int:
        return 2 * self.count

    @doubled.setter
    def doubled(self, value: int) -> None:
        self.count = value // 2

    def __enter__(self) -> int:
        self.count += 100
        return self.count

    def __exit__(self, kind: Any, value: Any, traceback: Any) -> None:
        self.count -= 10

    def __len__(self) -> int:
        return len(self.history)


class Objects(nn.Module):
    last: Tensor | None
    point: Point
    table: dict[str, Tensor]

    def __init__(self):
        super().__init__()
        self.counter, self.colour, self.last = Counter(3), Colour.GREEN, None
        self.point, self.table = Point(1.0, torch.ones(3)), {"a": torch.ones(3)}
        self.device, self.dtype = torch.device("cpu"), torch.float64
        self.words = {f"word{i}": i for i in range(300)}

    def forward(self, x):
        local = Counter(self.counter.step(x))
        with self.counter as entered:
            local.step(x)
        local.doubled = local.doubled + 4
        last, self.last = self.last, x
        y = (x if last is None else x + last) + self.point.y + self.table["a"]
        counts = [local.doubled, entered, self.counter.count, len(local), self.words["word7"]]
        return y.to(self.device, self.dtype), counts, self.colour.name, self.colour.value


class Defaults(nn.Module):
    def forward(self, x, scale: float = -0.5, name: str = "a\n'\"", size: tuple[int, int] = (1, 2)):
        return self.helper(x, flag=True), self.helper(x, 3), self.view([1, 2]) * scale, name, size

    def view(self, sizes: list[int]):
        return torch.ones(sizes)

    def helper(self, x, n: int = 1, flag: bool = False):
        return x * n if flag else x + n


class LearnedStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.state = nn.Parameter(torch.ones(3)), torch.zeros(3)

    def forward(self, x, restart: bool):
        self.state = self.start if restart else self.state
        self.state = self.state * x
        return self.state


class NarrowedAttribute(nn.Module):
    bias: Tensor | None

    def __init__(self):
        super().__init__()
        self.bias = None

    def forward(self, x: Tensor | None):
        bias = self.bias
        if bias is not None and x is not None:
            return (bias + x).dim()
        return -1 if bias is None else -2


class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Double(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input * 2


class Interfaces(nn.Module):
    first: Stage

    def __init__(self):
        super().__init__()
        self.first = Double()
        self.stages = nn.ModuleList([nn.Linear(3, 3), Double()])
        self.named = nn.ModuleDict({"relu": nn.ReLU(), "twice": Double()})

    def forward(self, x, index: int, name: str):
        stage: Stage = self.stages[index]
        other: Stage = self.named[name]
        return other.forward(stage.forward(self.first.forward(x)))


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))
        self.norms = nn.ModuleList(nn.LayerNorm(3) for _ in range(5))
        self.gains = nn.ParameterList(torch.randn(3) for _ in range(2))

    def forward(self, x):
        outputs, y = [x], x
        for i, (linear, norm) in enumerate(zip(self.linears, self.norms)):  # noqa: B905
            y = linear(x)
            x = norm(y) * i + x
            outputs.append(x)
        for i, linear in enumerate(self.linears):
            x = linear(x)
            if i < 4:
                x = x.tanh()
        for gain in self.gains:
            x = x * gain
        return x, y, outputs


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, x):
        return self.second(self.first(x) * self.frozen) + self.first(x)


def double_input(module, input: tuple[Tensor]) -> tuple[Tensor]:
    return (input[0] * 2,)


def add_input(module, input: tuple[Tensor], output: Tensor) -> Tensor:
    return output + input[0]


def hooked():
    model = nn.Sequential(nn.Linear(3, 3), Double())
    for layer in (model, *model):
        layer.register_forward_pre_hook(double_input)
        layer.register_forward_hook(add_input)
    return model


@functools.cache
def scripted(make):
    if make is Interfaces:
        torch.jit._script.interface(Stage)
    return archive_of(stock("script")(make()))


MODULES = {
    Objects: [(X,), (X + 1,), (X,)],
    Interfaces: [(X, 0, "relu"), (X, 1, "twice")],
    Defaults: [(X,), (X, 2, "b")],
    LearnedStart: [(X, True), (X, False), (X, True)],
    NarrowedAttribute: [(X,), (None,)],
    Parallel: [(X,)],
    Shared: [(X,), (X * 2,)],
    hooked: [(X,)],
}


@pytest.mark.parametrize("make", MODULES, ids=lambda make: make.__name__)
def test_scripted_modules(make, tmp_path):
    archive, calls = scripted(make), [("forward", args) for args in MODULES[make]]
    assert_same_calls(archive, calls)
    assert_same_archive(archive, calls, round_trip(archive, tmp_path))


@pytest.mark.parametrize("tracer", ["torch", "ours"])
@pytest.mark.parametrize("make", [Parallel, Shared, hooked], ids=lambda make: make.__name__)
def test_traced_modules(make, tracer):
    model = make().eval()
    if make is Parallel:
        model.register_forward_hook(lambda module, input, output: output[:2])
    trace = stock("trace") if tracer == "torch" else ts.trace
    assert_same_calls(archive_of(trace(model, X)), [("forward", (torch.randn(4, 3),))])


def test_an_example_may_give_objects_enums_and_devices(tmp_path):
    def describe(x: Tensor) -> tuple[Circle, Colour, torch.device]:
        return Circle(float(x.sum())), Colour.RED, x.device

    assert ts.decompile(stock("script")(describe), tmp_path / "out", example_inputs=X) == []


def test_unrolled_loops_are_rolled_up():
    source = source_of(scripted(Parallel))
    assert "for i, (linear, norm) in enumerate(zip(self.linears, self.norms)):" in source
    assert "for linear in self.linears[:-1]:" in source


def test_to_reaches_tensors_in_containers_and_objects():
    model = ts.load(scripted(Objects)).to_python()
    model(X)
    model.double()
    held = [model.last, model.point.y, model.table["a"], *model.counter.history]
    assert [tensor.dtype for tensor in held] == [torch.float64] * 4


class Sizes(nn.Module):
    def forward(self, x, size):
        return x.reshape(size * 2, -1), size + 1


class Arithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.linear = Sizes(), nn.Linear(6, 6)

    def forward(self, x, ids):
        rows, columns = x.shape
        columns += 2
        y, more = self.inner(x, rows)
        negative = torch.div(1 - columns, 2, rounding_mode="trunc")
        scaled = self.linear(x) * 0.5 / columns, ids.sum().to(torch.uint8) * rows * 100
        return y[: more // 2, :negative], scaled, ids * 0.5, x.mean() * 0.5, rows**-0.5, rows - 1


class Normalising(nn.Module):
    def forward(self, x):
        return (x / 255.0 - 0.5).permute(1, 0)


def test_floats_on_the_way_to_a_layer_are_plain():
    archive = archive_of(stock("trace")(nn.Sequential(Normalising(), nn.Linear(2, 2)), X))
    assert_same_calls(archive, [("forward", (X,))])
    assert "x / 255.0 - 0.5" in source_of(archive)


def test_a_traces_numbers_keep_their_values_and_dtypes():
    traced = stock("trace")(Arithmetic(), (torch.randn(2, 6), torch.arange(3)))
    archive = archive_of(traced)
    assert_same_calls(archive, [("forward", (torch.randn(5, 6), torch.arange(4)))])
    assert "self.linear(x) * 0.5 / columns" in source_of(archive)
