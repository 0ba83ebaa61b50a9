"""Operators on numbers, strings and containers do what libtorch's do, on awkward values too."""

import ast
import copy
import itertools
import math
import re
import warnings

import pytest
import torch
from decompiling import decompiled, round_trip
from support import archive_of, stock

import torchshim

NAN = math.nan
ERROR = "an error"
# The first letter of a variable in a case gives its type, and the values that it takes.
VARIABLES = {
    "i": ("int", [0, 1, -1, 2, -7, 5, 16777217]),
    "n": ("int", [1, -1, 3, -4]),
    "k": ("int", [0, 1, 2, 5]),
    "f": (
        "float",
        [0.0, -0.0, 0.1, 1.0, -1.5, 2.5, 800.0, -1e200, 1e200, math.inf, -math.inf, NAN],
    ),
    "g": ("float", [0.0, 0.1, -0.5, 2.5, -3.0, 1e15]),
    "b": ("bool", [True, False]),
    "c": ("complex", [0j, 1 + 2j, -0.5j]),
    "s": (
        "str",
        [
            "",
            "a",
            "Ab c",
            " \ra\x1fb\t",
            "Éa é",
            "a€b",
            "-12",
            "٣",
            "a,b,,a",
            "It Is",
            " \t",
            "\x1c",
        ],
    ),
    "w": ("str", ["a", ",", "é", "b c"]),
    "l": ("List[int]", [[], [1], [2, 3], [3, 1, 2, 1]]),
    "r": ("List[float]", [[], [0.1, 0.2, 0.3], [NAN, 1.0], [1e16, 1.0, -1e16]]),
    "v": (
        "List[Tensor]",
        [[], [torch.tensor(2.0), torch.tensor(NAN)], [torch.ones(1), torch.ones(2)]],
    ),
    "d": ("Dict[str, int]", [{}, {"b": 1, "a": 2}]),
    "o": ("Optional[int]", [None, 0, 2]),
    "x": ("Tensor", [torch.ones(2, 3), torch.zeros(0, 3, 1, dtype=torch.int64)]),
    "t": ("Tensor", [torch.tensor(3), torch.tensor(-2), torch.tensor(0.3), torch.tensor(-2.5)]),
    "u": ("Union[int, bool, str, List[int], None]", [1, True, "a", [1], None]),
    "a": ("Any", [1, True, 0.5, "a", [1], ["a"], (1, "a"), (1, None), {"a": 1}, None]),
}
VARIABLE = re.compile(r"\b[a-z]\d\b")


def each(text, words):
    return [text.replace("?", word) for word in words.split()]


CASES = {
    "arithmetic": [
        *each("i1 ? i2", "+ - * / ** & | ^ == <"),
        *each("f1 ? f2", "+ - * / // % ** != <="),
        *each("(i1 ? f1, f1 ? i1)", "+ / // % >"),
        *each("t1.item() ? t2.item()", "+ * / // % <"),
        *each("i1 ? n1", "// %"),
        *each("(b1 ? b2)", "& | ^ == !="),
        *each("c1 ? c2", "+ - * =="),
        *each("(?(i1, i2), ?(f1, f2))", "min max"),
        *each("(?(i1, f1), ?(f1, 1), ?(t1.item(), i1))", "min max"),
        *each("i1 ** ?", "2 3 0.5 -0.5 -1"),
        *each("f1 ** ?", "2 1 0.5 -1"),
        *("f1 ** i1", "2 ** i1", "i1 / 4", "f1 / -2.0", "k1 / len(l1)", "x1.size(0) ** 0.5"),
        *("divmod(i1, n1)", "divmod(g1, 0.3)", "(i1 << k1, i1 >> k1)", "not b1", "hash(i1)"),
        *("(-i1, -f1, abs(i1), abs(f1), abs(c1), abs(t1.item()))", "(round(f1), round(i1))"),
    ],
    "math": [
        *each("(math.?(f1), math.?(i1))", "sqrt log exp sin cos tan asin acos atan tanh asinh"),
        *each("(math.?(f1), math.?(i1))", "acosh atanh sinh cosh erf erfc fabs degrees radians"),
        *each("(math.?(f1), math.?(i1))", "log10 log1p expm1 gamma lgamma"),
        *each("math.?(f1)", "isnan isinf isfinite modf frexp"),
        *each("(math.?(g1), math.?(i1), math.?(t1.item()))", "floor ceil"),
        *each("math.?(f1, f2)", "atan2 copysign fmod remainder log pow"),
        *("math.gcd(i1, i2)", "math.factorial(k1 * 6)", "math.sqrt(x1.size(0))", "math.log(2)"),
    ],
    "conversions": [
        *each("(?(i1), ?(g1), ?(t1))", "int float bool"),
        *("(int(b1), float(b1), int(t1.item()), float(t1.item()))", "(int('-12'), float('0.1'))"),
        *each("torch.tensor(?)", "i1 g1 b1 c1 l1 r1 [l1,l1] [i1,i2] [b1] x1.size()"),
        *each("torch.tensor(?, dtype=torch.float64)", "i1 g1 l1 r1"),
        *each("torch.as_tensor(?, dtype=torch.uint8)", "i1 l1 t1"),
        "torch.tensor(g1, dtype=x1.dtype)",
        "torch.tensor(g1, dtype=torch.float64, requires_grad=b1).requires_grad",
        *each("torch.ops.prim.NumToTensor(?)", "i1 f1 t1.item()"),
        *(
            "torch.jit.annotate(List[int], torch.arange(k1).tolist())",
            "torch.full([2], t1)",
            "torch.nn.init.constant_(x1, 2.0)",
            "torch.manual_seed(k1); torch.nn.init.normal_(torch.ones(2), 1.0, 3.0)",
            "torch.rand(2, generator=torch.Generator(seed=k1))",
        ),
        *(
            "complex(i1, g1)",
            "x1.device.index",
            "torch.device(x1.device.type)",
        ),
    ],
    "properties": [
        *each("x1.?", "dim() numel() element_size() stride() stride(0) size(-1) size() data cpu()"),
        *each("x1.?", "is_cuda is_cpu is_sparse requires_grad device itemsize storage_offset()"),
        *("len(x1)", "x1.dtype == t1.dtype", "x1.device != t1.device", "torch.is_grad_enabled()"),
        *(
            "x1.shape == l1",
            "x1.shape != [2, 3]",
            "x1.shape[:2] == [k1, 3]",
            "x1.shape == x2.shape",
        ),
        *("x1.shape[1:]", "x1.shape[:-1] + [i1]", "l1 + x1.shape", "x1.shape * 2", "str(x1.shape)"),
        *("3 in x1.shape", "torch.zeros(x1.shape[1:] + [1])", "[x1.shape, x1.shape[1:][:1]]"),
        *("size = x1.size(); size[0] = 4; size", "rows, columns = x1.shape[:2]; rows - columns"),
        *("size = x1.shape[1:]; size.append(1); size", "l1.extend(x1.shape); l1"),
        "other = [2, 2]; other[1] = 3; x1.shape == other",
    ],
    "strings": [
        *each("s1.?()", "lower upper swapcase capitalize title strip lstrip rstrip splitlines"),
        *each("s1.?()", "isdigit isdecimal isnumeric isspace isalnum isalpha isupper islower"),
        *each("s1.?()", "istitle isprintable rsplit"),
        *each("s1.?(w1)", "find rfind index rindex count startswith endswith split rsplit"),
        *each("s1.?(w1)", "partition rpartition"),
        *each("s1.?(w1, k1, n1)", "find count"),
        *each("s1.?(s2)", "find rfind startswith endswith"),
        *each("s1.?(',')", "partition rpartition strip"),
        *each("(s1.?(k1 + 2), s1.?(7, '*'))", "ljust rjust center"),
        *each("s1 ? s2", "+ == < >= in"),
        *("len(s1)", "s1.zfill(k1)", "s1.replace(w1, s2)", "s1.replace('a', '', k1)", "ord(w1)"),
        *("s1.split(',', k1)", "s1.join([w1, w2])", "(hex(i1), oct(i1), bin(i1))"),
    ],
    "cut characters": [
        *("s1[:k1] + s1[k1:]", "''.join(list(s1))", "'{}{}'.format(s1[:k1], s1[k1:]) == s1"),
        *("[ord(piece) for piece in s1]", "len(s1[::-1])", "s1[::-1][::-1]", "ord(s1[n1])"),
        *("[len(word) for word in s1.split()]", "len(s1.strip(w1))", "chr(195) + chr(k1 + 160)"),
        *(
            "s1.startswith(w1[0])",
            "s1.count(w1[-1])",
            "w1[0] in s1",
            "len(s1.split(w1[0]))",
            "s1 < w1[:1]",
        ),
        *("len(s1.replace(w1[0], ''))", "len(s1[1:].upper())", "'%c%c' % (195, 169)"),
    ],
    "formatting": [
        *each("(str(?), '<{}>'.format(?))", "i1 f1 b1 s1 l1 r1 d1 o1 u1 a1 (i1,) (s1,f1) [s1]"),
        *each("str(?)", "x1.dtype x1.device t1.item() 1e20 9223372036854775808.0"),
        *("'{0} {{}} {}'.format(i1, b1)", "(w1 + '{}').format(f1)"),
        *(
            "'%d%% %s %i' % (i1, f1, g1 % 9)",
            "'%f %e %E' % (g1, i1, g1)",
            "'%s' % l1",
        ),
        "'\\'{}\"\\n{}\\\\'.format(s1 + '\\n', d1.get('\\'\"'))",
    ],
    "lists": [
        *("l1[n1]", "l1[n1:k1]", "l1[::n1]", "l1[0::-1]", "l1[o1:o2]", "l1 + l2", "l1 * k1"),
        *("k1 * l1", "l1 == l2", "k1 in l1", "l1.index(k1)", "l1.count(k1)", "l1.pop(n1), l1"),
        *each("?(l1)", "len sum min max sorted list any all"),
        *each("?(r1)", "sum min max any all"),
        *each("l1.?; l1", "append(i1) extend(l1) insert(n1,9) remove(k1) reverse() clear() pop()"),
        *("l1.sort(reverse=b1); l1", "del l1[n1]; l1", "l1[n1] = 4; l1", "max(l1, l2)"),
        *("other = l1; l1 += l2; other", "other = l1; l1 *= k1; other", "l1.copy() is l1"),
        *("r1 == r1", "r1 != r2", "f1 in r1", "r1.count(f1)", "r1.index(f1)", "0.1 in r1"),
        *("r1.remove(f1); r1", "v1 == v1", "v1.index(v1[k1])", "v1.count(v1[-1])"),
        *("v1.remove(v1[k1]); v1", "sorted([t1, t2])", "sorted([(k1, w1), (k2, w2)])"),
        *("[index for index in range(n1, k1, n2)]", "[index for index in range(n1, k1)]"),
    ],
    "dicts": [
        *each("d1.?, d1", "keys() values() items() copy() popitem() get(w1) get(w1,3) pop(w1)"),
        *each("d1.?, d1", "pop(w1,3) setdefault(w1,3)"),
        *(
            "d1[w1]",
            "w1 in d1",
            "len(d1)",
            "del d1[w1]; d1",
            "d1.update(d2); d1",
            "dict(d1)",
            "new = {'z': 0}; for key, item in d1.items(): new[key] = item; new",
            "list(d1.values())",
            "for key in d1.keys(): d1[key + key] = 1; d1",
        ),
        *("keys = d1.keys(); d1['c'] = 1; keys", "dict([(k1, w1), (k2, w2)])", "d1.clear(); d1"),
    ],
    "errors": ["'{} {}'.format(i1)", "'%d' % (1, i1)", "'%.2f' % f1", "torch.tensor(v1)"],
    "types": [
        *each("isinstance(u1, ?)", "int bool str List[int] list (int,str) Optional[int]"),
        *each("isinstance(a1, ?)", "int float List[int] List[str] tuple Dict[str,int] Tensor"),
        *each("isinstance(a1, ?)", "Tuple[int,str] Tuple[int,Optional[str]] (int,List[str])"),
        *("o1 is None", "a1 is not None", "x1.contiguous() is x1", "b1 is b2", "i1 is i2"),
    ],
}
OVERFLOWS = {
    "hash": "for _ in range(40): i1 = i1 * 31 + 7",
    "generator": "for _ in range(4): i1 = (i1 * 6364136223846793005 + 1) % 1000003",
    "masked": "for _ in range(9): i1 = (i1 * 6364136223846793005 + 1) & 4294967295",
    "fibonacci": "for _ in range(99): i1, i2 = i2, i1 + i2",
    "shift": "i1 = (i1 << (k1 + 58)) + 9223372036854775807",
    "xorshift": "for _ in range(9): i1 = i1 ^ (i1 << 13) ^ (i1 >> 7)",
}


def variables_of(case):
    return sorted(set(VARIABLE.findall(case)))


def archive_with(cases):
    """A module with a method for each case, which returns what follows the last semicolon."""

    class Empty(torch.nn.Module):
        pass

    module = stock("script")(Empty())
    for index, case in enumerate(cases):
        *steps, result = case.split("; ")
        declared = "".join(f", {name}: {VARIABLES[name[0]][0]}" for name in variables_of(case))
        body = "".join(f"    {step}\n" for step in [*steps, f"return {result}"])
        body = re.sub(r"(?m)^(    for .*?:) ", r"\1\n        ", body)
        module.define(f"def case_{index}(self{declared}):\n{body}")
    return archive_of(module)


def described(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}{value.tolist()}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__}({', '.join(map(described, value))})"
    return repr(value)


def outcome(method, values):
    try:
        with warnings.catch_warnings(), torch.jit.optimized_execution(False):
            warnings.simplefilter("ignore")
            return described(method(*map(copy.deepcopy, values)))
    except (RuntimeError, ArithmeticError, LookupError, ValueError, TypeError):
        return ERROR


def differences(cases, convert=decompiled):
    original = stock("load")(archive_with(cases))
    converted = convert(archive_of(original))
    found = {}
    for index, case in enumerate(cases):
        methods = [getattr(module, f"case_{index}") for module in (original, converted)]
        outcomes = set()
        for values in itertools.product(*(VARIABLES[name[0]][1] for name in variables_of(case))):
            expected, actual = (outcome(method, values) for method in methods)
            outcomes.add(expected)
            if expected != actual:
                found.setdefault(case, (values, expected, actual))
        if outcomes == {ERROR} and case not in CASES["errors"]:
            found[case] = "libtorch never runs it"
    return found


def source_of(case, directory):
    """The body of the case's method, as `decompile` writes it."""
    torchshim.decompile(torchshim.load(archive_with([case])), directory / "out")
    tree = ast.parse((directory / "out" / "model.py").read_text())
    methods = (node for node in ast.walk(tree) if getattr(node, "name", "") == "case_0")
    return ast.unparse(next(methods).body)


@pytest.mark.parametrize("topic", CASES)
def test_spellings_agree_with_libtorch(topic):
    assert differences(CASES[topic]) == {}


def test_scripting_them_again_gives_libtorchs_own_operators(tmp_path):
    cases = [
        *("(i1 / i2, f1 // i1, f1 % i1, 2 ** k1)", "(max(f1, f2), min(f1, i1), round(f1))"),
        *("(math.log10(f1), math.exp(f1), math.fmod(f1, 2.0))", "torch.ops.prim.NumToTensor(f1)"),
        *("(len(s1), s1.isspace(), s1[::-1][::-1].upper(), s1.split(w1[0]) == [s1])", "t1.item()"),
        *("'%e {} %s' % (g1, [f1])", "(w1 + '{}').format(f1)", "chr(195) + chr(k1 + 160)"),
        *(
            "(r1.count(f1), sum(r1))",
            "d1.popitem()",
            "other = l1; l1 *= k1; other",
            "str(x1.dtype)",
        ),
        *("isinstance(a1, Tuple[int,Optional[str]])", "(x1.shape[1:] + [1], x1.shape == l1)"),
        f"{OVERFLOWS['generator']}; i1",
    ]
    assert differences(cases, lambda archive: round_trip(archive, tmp_path)) == {}


def test_ints_overflow_as_in_libtorch():
    assert differences([f"{steps}; i1" for steps in OVERFLOWS.values()]) == {}


@pytest.mark.parametrize(
    "expression",
    [
        "x1.shape[0] * x1.shape[1] // 2 + i1",
        "x1.shape[:-1] == (k1, 3)",
        "[*x1.shape[:-1], i1]",
        "math.sqrt(x1.shape[-1]) / 2",
        "f'{i1} of {[k1, 3]}'",
        "w1 + w2",
        "w1 in s1",
        "list(d1.values())",
        "w1 not in 'abc'",
    ],
)
def test_ordinary_code_stays_plain(expression, tmp_path):
    in_script = {
        "x1.shape[:-1] == (k1, 3)": "x1.shape[:-1] == [k1, 3]",
        "[*x1.shape[:-1], i1]": "x1.shape[:-1] + [i1]",
        "f'{i1} of {[k1, 3]}'": "'{} of {}'.format(i1, [k1, 3])",
    }
    assert source_of(in_script.get(expression, expression), tmp_path) == f"return {expression}"


def test_strings_and_floats_do_not_break_a_compiled_graph():
    case = "x1 * (len(s1.lower().split()) + s1.find('é') + x1.size(0) * 0.5 // 2 % 3)"
    method = torchshim.load(archive_with([case])).to_python().case_0
    compiled = torch.compile(method, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled("Éa é", torch.ones(9)), method("Éa é", torch.ones(9)))


def test_a_product_of_sizes_is_not_wrapped(tmp_path):
    assert "wrap" not in source_of("for size in x1.shape: i1 *= size; i1", tmp_path)


def test_print_and_warn_give_the_same_text(capfd):
    original = stock("load")(archive_with(["print(f1, [w1], i1); warnings.warn('odd ' + w1); 0"]))
    seen = []
    for module in (original, torchshim.load(archive_of(original)).to_python()):
        with pytest.warns(UserWarning, match="odd é"):
            module.case_0(0.1, 3, "é")
        seen.append(capfd.readouterr().out)
    assert seen == ["0.10000000000000001 [é] 3\n"] * 2


@pytest.mark.parametrize(
    ("case", "operator"),
    [
        ("s1 is s2", "aten::__is__"),
        ("s1 % i1", "aten::percentFormat"),
        ("str(c1)", "aten::str"),
        ("hash(s1)", "aten::hash"),
    ],
)
def test_what_python_cannot_match_is_refused(case, operator):
    with pytest.raises(ValueError, match=f"cannot decompile {operator} at "):
        torchshim.load(archive_with([case])).to_python()
