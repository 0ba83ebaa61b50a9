"""The types, expressions and statements that `random_programs` chooses from.

Every tensor is 3 by 3 and indices are kept in range, so a program seldom fails by accident.
"""

ANNOTATIONS = {
    "tensor": "Tensor",
    "int": "int",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "ints": "List[int]",
    "tensors": "List[Tensor]",
    "dict": "Dict[str, int]",
    "optional": "Optional[int]",
    "pair": "Tuple[int, Tensor]",
    "span": "Span",
    "box": "Box",
    "table": "Dict[int, List[int]]",
}
# In these, <kind> stands for an expression of that kind and <$kind> for a variable or attribute.
LITERALS = {
    "tensor": ["torch.ones(3, 3)", "torch.eye(3)", "torch.arange(9.0).view(3, 3)"],
    "int": ["0", "1", "2", "3", "7", "(-1)", "(-4)"],
    "float": ["0.0", "0.1", "1.5", "(-2.0)"],
    "bool": ["True", "False"],
    "str": ["'a'", "'b'", "'Né x'", "''"],
    "ints": ["[1, 2, 3]", "[0]", "[5, -2]"],
    "tensors": ["[torch.zeros(3, 3)]"],
    "dict": ["{'a': 1}", "{'b': 2, '': 0}"],
    "optional": ["torch.jit.annotate(Optional[int], None)", "torch.jit.annotate(Optional[int], 4)"],
    "pair": ["(1, torch.ones(3, 3))"],
    "span": ["Span(1, [2])"],
    "box": ["Box(1, torch.eye(3))"],
    "table": ["{0: [1]}"],
}
EXPRESSIONS = {
    "tensor": [
        *("(<tensor> + <tensor>)", "(<tensor> - <int>)", "(<tensor> * <float>)", "(-<tensor>)"),
        *("<tensor>.t()", "<tensor>[:]", "<tensor>.clone()", "<tensor>.contiguous()"),
        *("<tensor>.relu()", "<$tensor>.add_(1)", "<$tensor>.mul_(0.5)", "<$pair>[1]"),
        *("<$tensors>[0]", "<$tensors>[-1]", "torch.stack(<tensors>).sum(0)"),
        *("(<tensor> + <tensor>[<int> % 3])", "torch.where(<tensor> > 1, <tensor>, <tensor>)"),
        *(
            "<$box>.tensor",
            "<tensor>[None, :, <int> % 3].expand(3, 3)[:, :].clone()",
            "(1 - <tensor>)",
        ),
        *("torch.cat(<tensor>.split(1)[::-1])", "<tensor>.view_as(<tensor>)", "<tensor>.detach()"),
    ],
    "int": [
        *("(<int> + <int>)", "(<int> - <int>)", "(<int> * <int> % 11)", "(<int> // 2)"),
        *("(<int> % -3)", "(-<int>)", "abs(<int>)", "min(<int>, <int>)", "max(<ints>)"),
        *("len(<ints>)", "len(<str>)", "len(<dict>)", "len(<tensors>)", "sum(<ints>)"),
        *("<$ints>[0]", "<$ints>[-1]", "<$dict>.get(<str>, <int>)", "<$dict>.pop(<str>, <int>)"),
        *("<$dict>.setdefault(<str>, <int>)", "<$pair>[0]", "int(<bool>)", "<str>.find('x')"),
        *("<tensor>.size(0)", "int((<tensor> > 0).sum())", "<span>.start", "<$box>.count"),
        *("<box>.bump(1).count", "sum([len(<ints>) for _ in range(2)])"),
    ],
    "float": [
        *("(<float> + <int>)", "(<float> * <float>)", "(<float> / <float>)", "(<int> / <int>)"),
        *("(<float> % 0.7)", "(<float> // 0.3)", "max(<float>, <float>)", "float(<int>)"),
        *("float(<tensor>[1, 2])", "float(<tensor>[0, 0].item())"),
    ],
    "bool": [
        *("(<int> < <int>)", "(<int> == <int>)", "(<float> >= <float>)", "(not <bool>)"),
        *(
            "(<int> % 2 == 0)",
            "(not <float> < <float>)",
            "(<bool> and <bool>)",
            "(<bool> or <bool>)",
        ),
        *("(<str> == <str>)", "(<str> in <dict>)", "(<int> not in <ints>)", "(<ints> == <ints>)"),
        *("(<$optional> is None)", "bool(<tensor>[0, 1] > 1)", "(<tensor>.size() == <ints>)"),
    ],
    "str": [
        *("(<str> + 'c')", "<str>.upper()", "<str>.strip()", "str(<int>)", "str(<ints>)"),
        *("'{}:{}'.format(<int>, <bool>)", "'{}{}'.format(<str>, <optional>)"),
    ],
    "ints": [
        *("[<int>, <int>]", "(<ints> + [<int>])", "<ints>[:2]", "<ints>[::-1]", "list(<ints>)"),
        *("sorted(<ints>)", "<tensor>.size()", "(<tensor>.shape[:1] + [<int>])"),
        *("[item + <int> for item in <ints>[:3]]", "(list(<dict>.values()) + [1])"),
        *("<$span>.items", "<$table>[0]", "<$table>.setdefault(<int> % 3, <ints>)"),
    ],
    "tensors": ["[<tensor>, <tensor>]", "(<tensors> + [<tensor>])", "<tensors>[-2:]"],
    "dict": ["{<str>: <int>}", "<$dict>.copy()"],
    "optional": ["<$dict>.get(<str>)", "torch.jit.annotate(Optional[int], <int>)"],
    "pair": ["(<int>, <tensor>)"],
    "span": ["Span(<int>, <ints>)"],
    "box": ["Box(<int>, <tensor>)", "<$box>.bump(<int>)"],
    "table": ["{0: <ints>, 1: <ints>}"],
}
MUTATIONS = [
    *("<$tensor>.add_(<tensor> * 0.5)", "<$tensor>[<int> % 3] = <float>", "<$tensor>.neg_()"),
    *("<$tensor>[:, 1].mul_(2)", "<$tensor>[0, 1:] += 1", "<$tensors>[0].sub_(<int>)"),
    *("<$ints>.append(<int>)", "<$ints>[0] = <int>", "<$ints>[-1] += <int> % 5", "<$ints>.sort()"),
    *("<$ints>.reverse()", "<$ints>.insert(<int>, <int>)", "<$ints>.extend([<int>])"),
    *("<$tensors>.append(<tensor>)", "<$tensors>[0] = <tensor>", "<$dict>[<str>] = <int>"),
    *("<$dict>.update({<str>: <int>})", "<$dict>.clear()", "<$table>[0].append(<int>)"),
    *("<$table>[<int> % 2] = <ints>", "<$span>.items.append(<int>)", "<$box>.bump(<int>)"),
    *("<$box>.tensor = <tensor>", "<$box>.count += <int> % 5", "<$tensors>[-1] += 1"),
    *("<$tensor>[<tensor> > 1] = <float>", "<$tensor>[<int> % 3] = <tensor>[:, 0] + 1"),
    *("<$tensor>[<int> % 3] += <int>", "<$ints>[0], <$ints>[-1] = <$ints>[-1], <int>"),
]
INCREMENTS = {"tensor": "1", "int": "<int>", "float": "<float>", "str": "'d'", "ints": "[<int>]"}
STATE = {
    "tensor": "torch.full((3, 3), 0.5)",
    "int": "2",
    "float": "0.25",
    "bool": "True",
    "str": "'s'",
    "ints": "[3, 1]",
    "tensors": "[torch.eye(3)]",
    "dict": "{'a': 5}",
    "optional": "None",
}
ERRORS = ("ValueError", "KeyError", "ArithmeticError")
FORWARD_KINDS = ("tensor", "tensor", "int", "float", "bool", "str", "optional")
HEADER = """\
from typing import Dict, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

class Span(NamedTuple):
    start: int
    items: List[int]

class Box:
    def __init__(self, count: int, tensor: Tensor):
        self.count = count
        self.tensor = tensor

    def bump(self, step: int):
        self.count += step % 5
        self.tensor = self.tensor + 1
        return self
"""
