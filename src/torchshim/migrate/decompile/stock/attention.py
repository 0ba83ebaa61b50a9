"""Recognises traces of `nn.MultiheadAttention`, and of the fused `nn.TransformerEncoderLayer`.

Each version of torch takes attention apart in another way. So this reads only the settings from
the code, and finds out which argument is which by running it. Code without branches that is made
of the operators below cannot agree on random inputs of several sizes, and differ on others.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchshim.migrate.decompile.ir import Function, Instance
from torchshim.migrate.decompile.stock.calls import StockCall
from torchshim.migrate.decompile.stock.comparing import Twins, are_close, outcome, plain_session
from torchshim.migrate.decompile.stock.constructors import Settings, build, fitting_layer
from torchshim.migrate.decompile.stock.probes import Draw
from torchshim.migrate.decompile.stock.terms import (
    Argument,
    Expression,
    Mismatch,
    Term,
    is_literal,
    operands,
    require,
)
from torchshim.migrate.decompile.stock.traced import Match

_FUSED_ATTENTION, _FUSED_LAYER = "_native_multi_head_attention", "_transformer_encoder_layer_fwd"
_ALLOWED = re.compile(
    "linear|bmm|baddbmm|softmax|dropout|scaled_dot_product_attention|mean|add|mul|div|floordiv|"
    "floor_divide|size|view|reshape|transpose|permute|contiguous|unflatten|squeeze|unsqueeze|"
    "select|expand|chunk|split_with_sizes|item|zeros_like|masked_fill|"
    f"{_FUSED_ATTENTION}|{_FUSED_LAYER}"
)
_SEQUENCES = ("query", "key", "value", "src")
# A fused kernel adds in another order than its parts do.
_TOLERANCE = 1e-5
# The batch, and the lengths of the query and of the key.
_SIZES = [(2, 3, 4), (5, 2, 7), (1, 4, 3)]


class _Role(NamedTuple):
    """The parameters of `forward` that one argument is given for, and for a mask its kind."""

    names: tuple[str, ...]
    is_boolean: bool = False
    is_per_head: bool = False


def _named(expression: Expression, *names: str) -> list[Term]:
    return [term for term in expression.terms if term.name in names]


def _layer_settings(instance: Instance, expression: Expression) -> Settings:
    require(operands(expression.result, _FUSED_LAYER) and "linear1" in instance.children)
    given = expression.result.arguments
    weight = instance.children["linear1"].fields.get("weight")
    return {
        "d_model": given["embed_dim"],
        "nhead": given["num_heads"],
        "dim_feedforward": None if weight is None else len(weight),
        "dropout": 0.0,
        "layer_norm_eps": given["eps"],
        "batch_first": True,
        "norm_first": given["norm_first"],
    } | ({"activation": "gelu"} if given["use_gelu"] else {})


def _attention_settings(instance: Instance, expression: Expression) -> Settings:
    fields = instance.fields
    widths = {
        key: fields[name].shape[-1]
        for key, name in [
            ("embed_dim", "in_proj_weight"),
            ("embed_dim", "q_proj_weight"),
            ("kdim", "k_proj_weight"),
            ("vdim", "v_proj_weight"),
        ]
        if isinstance(fields.get(name), Tensor)
    }
    fused = _named(expression, _FUSED_ATTENTION)
    divisions = _named(expression, "div", "floordiv", "floor_divide")
    heads = [term.arguments["num_head"] for term in fused]
    heads += [term.operands[1] for term in divisions if operands(term.operands[0], "size")]
    rates = [term.arguments.get("dropout_p") for term in expression.terms]
    rates += [term.arguments["p"] for term in _named(expression, "dropout") if term.operands[2]]
    require(heads)
    turned = (operands(term.operands[0], "transpose") for term in _named(expression, "linear"))
    return widths | {
        "num_heads": heads[0],
        "dropout": next(filter(None, rates), 0.0),
        "bias": fields.get("in_proj_bias") is not None,
        "batch_first": bool(fused)
        or any(each and isinstance(each[0], Argument) for each in turned),
    }


def _sequences(expression: Expression) -> list[int]:
    """The positions of the arguments that are projected. The others can only be masks."""
    given = [term.operands[0] for term in _named(expression, "linear", _FUSED_LAYER)]
    given += [value for term in _named(expression, _FUSED_ATTENTION) for value in term.operands[:3]]
    sources = ((operands(value, "transpose") or [value])[0] for value in given)
    return sorted({source.position for source in sources if isinstance(source, Argument)})


def _assignments(names: list[str], sequences: list[int], count: int) -> Iterator[dict[int, _Role]]:
    """Each way in which the method's arguments may be those of `forward`."""
    wanted = [name for name in names if name in _SEQUENCES]
    masks = [position for position in range(count) if position not in sequences]
    kinds = [
        _Role((name,), is_boolean, is_per_head)
        for name in names
        if name.endswith("_mask")
        for is_per_head in ([False] if "padding" in name else [False, True])
        for is_boolean in (False, True)
    ]
    for chosen in itertools.product(sequences, repeat=len(wanted)):
        pairs = list(zip(wanted, chosen, strict=True))
        roles = {each: _Role(tuple(n for n, at in pairs if at == each)) for each in chosen}
        for picked in itertools.permutations(kinds, len(masks)) if len(masks) <= 2 else ():
            if len(roles) == len(sequences) and len({kind.names for kind in picked}) == len(masks):
                yield roles | dict(zip(masks, picked, strict=True))


def _sample(role: _Role, attention: Any, sizes: tuple[int, int, int], draw: Draw) -> Tensor:
    (name, *_), (batch, queries, keys) = role.names, sizes
    if name in _SEQUENCES:
        length = queries if name in ("query", "src") else keys
        width = {"key": attention.kdim, "value": attention.vdim}.get(name, attention.embed_dim)
        return draw(batch, length, width) if attention.batch_first else draw(length, batch, width)
    heads = [batch * attention.num_heads] if role.is_per_head else []
    mask = draw(batch, keys) if "padding" in name else draw(*heads, queries, keys)
    # The first key stays visible, since attention to nothing is not a number.
    mask[..., 0], mask[..., -1] = -1, 1
    return mask > 0 if role.is_boolean else mask


def _results(
    twins: Twins, method: Function, roles: dict[int, _Role], flags: dict[str, bool], draw: Draw
) -> tuple[str | None, ...] | None:
    """Which of the stock layer's results the method returns, if it is called in this way."""
    attention = getattr(twins.stock, "self_attn", twins.stock)
    is_self = any(
        role.names[0] in ("src", "query") and role.names != ("query",) for role in roles.values()
    )
    found = set()
    for batch, queries, keys in _SIZES:
        sizes = batch, queries, queries if is_self else keys
        values = [_sample(roles[position], attention, sizes, draw) for position in sorted(roles)]
        given = {name: values[at] for at, role in roles.items() for name in role.names} | flags
        actual = twins.run_archived(method.name, values)
        stock = outcome(lambda: twins.stock(**given))  # noqa: B023
        named = dict(zip(("output", "weights"), _as_tuple(stock), strict=False))
        names = tuple(
            None
            if each is None
            else next((key for key in named if are_close(each, named[key], _TOLERANCE)), "")
            for each in _as_tuple(actual)
        )
        found.add(names)
        if "" in names or len(found) > 1 or not isinstance(named["output"], Tensor):
            return None
    return found.pop()


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _flag_choices(stock: nn.Module, expression: Expression) -> list[dict[str, bool]]:
    if not isinstance(stock, nn.MultiheadAttention):
        return [{}]
    fused = _named(expression, _FUSED_ATTENTION)
    if _named(expression, "softmax") or any(term.arguments["need_weights"] for term in fused):
        return [{}, {"average_attn_weights": False}]
    return [{"need_weights": False}]


def _arguments(
    stock: nn.Module, roles: dict[int, _Role], flags: dict[str, bool]
) -> tuple[Any, ...]:
    declared = inspect.signature(stock.forward).parameters
    given = {name: Argument(at) for at, role in roles.items() for name in role.names} | flags
    count = max(index for index, name in enumerate(declared) if name in given) + 1
    return tuple(given.get(name, each.default) for name, each in declared.items())[:count]


def _would_newly_fuse(
    stock: nn.Module, expression: Expression, roles: dict[int, _Role], flags: dict[str, bool]
) -> bool:
    """The fused kernel gives NaN for a row that is all masked, where the trace's gives numbers."""
    is_masked = any(role.is_boolean for role in roles.values())
    is_self = any(len(role.names) == 3 for role in roles.values())
    may_fuse = is_masked and is_self and getattr(stock, "batch_first", False)
    return may_fuse and "need_weights" in flags and not _named(expression, _FUSED_ATTENTION)


def match_attention(name: str, instance: Instance, expression: Expression) -> Match:
    require(
        all(_ALLOWED.fullmatch(term.name) for term in expression.terms) and not expression.effects
    )
    changed = (term.operands[0] for term in expression.terms if term.in_place)
    require(all(operands(value, "zeros_like", "linear", "bmm") for value in changed))
    is_attention = name == "MultiheadAttention"
    settings = (_attention_settings if is_attention else _layer_settings)(instance, expression)
    require(is_literal(list(settings.values())))
    stock, method, draw = build(fitting_layer(name, instance, settings)), expression.method, Draw()
    names = list(inspect.signature(stock.forward).parameters)
    assignments = _assignments(names, _sequences(expression), len(method.body.inputs) - 1)
    drops = bool(settings["dropout"])
    with plain_session(), contextlib.closing(Twins(instance, stock, draw)) as twins:
        twins.train(drops)
        for roles, flags in itertools.product(assignments, _flag_choices(stock, expression)):
            if returned := _results(twins, method, roles, flags, draw):
                require(not _would_newly_fuse(stock, expression, roles, flags))
                call = StockCall(_arguments(stock, roles, flags))
                if is_attention:
                    picked = returned if isinstance(expression.result, tuple) else returned[0]
                    call = StockCall(call.arguments, ("output", "weights"), picked)
                return Match(settings, call, drops or None)
    raise Mismatch
