"""Proposes the ways in which a person might write a tensor operator, the most usual first.

They are only proposals: `probe` decides which of them is right.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import NOT_CONSTANT, Op
from torchshim.migrate.decompile.operators.tensor_calls import (
    Argument,
    arguments_of,
    arranged,
    in_full,
)


def _signs(names: str, signs: str) -> dict[str, str]:
    return dict(zip(names.split(), signs.split(), strict=True))


_ARITHMETIC = _signs(
    "add sub mul div floor_divide remainder pow bitwise_and bitwise_or bitwise_xor",
    "+ - * / // % ** & | ^",
)
_BITWISE = _signs("and or xor lshift rshift", "& | ^ << >>")
_OTHER_BINARY = _signs("eq ne lt le gt ge matmul", "== != < <= > >= @")
_PROPERTIES = _signs("numpy_T matrix_H mT mH real imag", "T H mT mH real imag")
_SYMBOLS = {
    **{name: f"_0 {sign} _1" for name, sign in (_ARITHMETIC | _OTHER_BINARY).items()},
    # TorchScript lacks the other updates of arithmetic, or gives them another meaning.
    **{f"{name}_": f"_0 {_ARITHMETIC[name]}= _1" for name in ("add", "sub", "mul", "div")},
    **{f"__{name}__": f"_0 {sign} _1" for name, sign in _BITWISE.items()},
    **{f"__i{name}__": f"_0 {sign}= _1" for name, sign in _BITWISE.items()},
    **{name: f"_0.{attribute}" for name, attribute in _PROPERTIES.items()},
    "rsub": "_1 - _0",
    "neg": "-_0",
    "bitwise_not": "~_0",
}
# These are methods too, but read better as functions.
_FUNCTIONS = str.split(
    "sigmoid tanh exp expm1 log log1p log2 log10 sqrt rsqrt sin cos tan atan2 erf where maximum "
    "minimum mm bmm addmm baddbmm outer dot cross lerp isnan isinf isfinite logical_and "
    "logical_or logical_xor equal allclose isclose multinomial bernoulli roll div"
)
# Functions that torch writes in Python may branch on what a probe cannot vary, such as shapes. The
# ones listed here only check their arguments and pass them on.
_FUNCTIONAL = str.split(
    "relu relu6 elu selu celu leaky_relu rrelu silu mish glu hardtanh hardswish hardsigmoid "
    "threshold dropout alpha_dropout feature_alpha_dropout batch_norm instance_norm layer_norm "
    "group_norm rms_norm embedding pad max_pool1d max_pool2d max_pool3d max_pool1d_with_indices "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_avg_pool2d adaptive_avg_pool3d "
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss "
    "binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss "
    "margin_ranking_loss multilabel_margin_loss multi_margin_loss triplet_margin_loss"
)
_WRAPPERS = {
    **{name: f"F.{name}" for name in _FUNCTIONAL},
    **{f"adaptive_max_pool{n}d": f"F.adaptive_max_pool{n}d_with_indices" for n in (1, 2, 3)},
    "grid_sampler": "F.grid_sample",
    "im2col": "F.unfold",
    "col2im": "F.fold",
    "cross_entropy_loss": "F.cross_entropy",
    "nll_loss_nd": "F.nll_loss",
    "stft": "torch.stft",
    "cdist": "torch.cdist",
}
_WRAPPER_METHODS = {"split", "unflatten"}
_WRAPPER_NAMES = {
    "self": "input",
    "indices": "input",
    "train": "training",
    "interpolation_mode": "mode",
}
# What the wrappers take in the place of an operator's numbers.
_WRAPPER_VALUES: dict[str, dict[int | None, Any]] = {
    "reduction": {0: "none", 1: "mean", 2: "sum"},
    "interpolation_mode": {0: "bilinear", 1: "nearest", 2: "bicubic"},
    "padding_mode": {0: "zeros", 1: "border", 2: "reflection"},
    "padding_idx": {-1: None},
    "compute_mode": {
        None: "use_mm_for_euclid_dist_if_necessary",
        1: "use_mm_for_euclid_dist",
        2: "donot_use_mm_for_euclid_dist",
    },
}
_OTHER_NAMES = {"log_sigmoid": "logsigmoid", "split_with_sizes": "split"}
_SUBMODULES = ("linalg", "fft", "special")


def _shortened(argument: Argument, length: int | None) -> Argument:
    """Writes `2` for `[2, 2]` where the schema lets one number stand for `length` of them."""
    value = argument.value
    if isinstance(value, list) and len(value) == length and len(set(value)) == 1:
        return argument._replace(node=syntax.literal(value[0]))
    return argument


def _resolved(path: str) -> Any:
    root, *names = path.split(".")
    found: Any = {"torch": torch, "F": torch.nn.functional, "_0": torch.Tensor}[root]
    for name in names:
        # torch's own __getattr__ would import submodules.
        found = inspect.getattr_static(found, name, None)
    return found


def _translated(argument: Argument) -> Argument:
    values = _WRAPPER_VALUES.get(argument.name, {})
    if isinstance(argument.value, list) or argument.value not in values:
        return argument
    value = values[argument.value]
    return argument._replace(node=syntax.literal(value), value=value)


def _as_parameter(argument: Argument, parameter: inspect.Parameter) -> Argument:
    default = NOT_CONSTANT if parameter.default is parameter.empty else parameter.default
    if parameter.name == "p" and default == 0.5:
        default = NOT_CONSTANT  # A dropout's rate is worth seeing.
    # An operator's `[1, 1]` corresponds to Python's 1, and its empty list to None.
    is_filled = isinstance(argument.value, list) and set(argument.value or [None]) == {default}
    return argument._replace(
        name=parameter.name,
        value=default if is_filled else argument.value,
        default=default,
        keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
    )


def _wrapper_call(name: str, arguments: list[Argument]) -> ast.expr | None:
    """A call of torch's Python wrapper, which has its own parameter names, order and defaults."""
    path = _WRAPPERS.get(name.removesuffix("_"))
    if path is None or (function := _resolved(path)) is None:
        return None
    parameters = inspect.signature(function).parameters
    if "kwargs" in parameters:
        return arranged(syntax.template(path), arguments)
    given = {_WRAPPER_NAMES.get(each.name, each.name): _translated(each) for each in arguments}
    for flag, value in ("inplace", name.endswith("_")), ("center", False):
        given[flag] = Argument(flag, ast.Constant(value), value, type="bool")
    ordered = [
        _as_parameter(given.get(key, Argument(key, ast.Constant(None), each.default)), each)
        for key, each in parameters.items()
    ]
    return arranged(syntax.template(path), ordered)


def _paths(name: str, arguments: list[Argument]) -> Iterator[str]:
    """Where torch may keep the function that it generates for an operator."""
    submodule, _, rest = name.partition("_")
    if submodule in _SUBMODULES:
        yield f"torch.{submodule}.{rest}"
    other = _OTHER_NAMES.get(name, name)
    yield f"F.{other}"
    has_receiver = [(each.name, each.type) for each in arguments[:1]] == [("self", "Tensor")]
    is_binary = name in ("max", "min") and arguments[-1].name == "other"
    if has_receiver and name not in _FUNCTIONS and not is_binary:
        yield f"_0.{other}"
    yield f"torch.{name}"


def _with_out(arguments: list[Argument], schema: Any) -> list[Argument]:
    """Python takes all the tensors that receive results as one argument, `out`."""
    outs = [
        each for each, declared in zip(arguments, schema.arguments, strict=True) if declared.is_out
    ]
    if not outs:
        return arguments
    nodes = [each.node for each in outs]
    node = nodes[0] if len(nodes) == 1 else ast.Tuple(nodes, ast.Load())
    others = [each for each in arguments if each not in outs]
    return [*others, Argument("out", node, NOT_CONSTANT, keyword_only=True)]


def candidates(op: Op, schema: Any) -> Iterator[ast.expr | ast.stmt]:
    """Spellings in which `_0` stands for the first input."""
    name = op.kind.removeprefix("aten::")
    if name in _SYMBOLS:
        symbolic = syntax.statement(_SYMBOLS[name])
        yield symbolic.value if isinstance(symbolic, ast.Expr) else symbolic
    full = arguments_of(op, schema)
    short = [
        _shortened(each, declared.N) for each, declared in zip(full, schema.arguments, strict=True)
    ]
    forms = [_with_out(each, schema) for each in ([short] if short == full else [short, full])]
    for arguments in forms:
        if (call := _wrapper_call(name, arguments)) is not None:
            yield call
    for path in _paths(name, full):
        function, is_method = _resolved(path), path.startswith("_0")
        is_generated = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
        if not (is_generated or (is_method and path[3:] in _WRAPPER_METHODS)):
            continue
        for arguments in forms:
            yield arranged(syntax.template(path), arguments, name, is_method=is_method)
        yield in_full(syntax.template(path), forms[-1][is_method:])
