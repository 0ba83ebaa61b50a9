"""Recognises traces of `nn.MultiheadAttention`, and of the fused `nn.TransformerEncoderLayer`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchshim.migrate.decompile.ir import Instance
from torchshim.migrate.decompile.stock.attention_steps import (
    ROLES,
    AttentionSteps,
    Held,
    Mask,
    projected_argument,
    projected_roles,
)
from torchshim.migrate.decompile.stock.calls import StockCall
from torchshim.migrate.decompile.stock.constructors import Settings, build, fitting_layer
from torchshim.migrate.decompile.stock.terms import (
    Argument,
    Expression,
    Mismatch,
    Own,
    Term,
    is_literal,
    operands,
    require,
)
from torchshim.migrate.decompile.stock.traced import Match

_FUSED_ATTENTION, _FUSED_LAYER = "_native_multi_head_attention", "_transformer_encoder_layer_fwd"
_PROJECTIONS = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
_LAYER_WEIGHTS = [
    *(f"self_attn.{name}" for name in _PROJECTIONS),
    *(
        f"{part}.{kind}"
        for part in ("norm1", "norm2", "linear1", "linear2")
        for kind in ("weight", "bias")
    ),
]
_MASKS = [
    Mask(name, is_per_head, is_boolean)
    for name, is_per_head in [
        ("key_padding_mask", False),
        ("attn_mask", False),
        ("attn_mask", True),
    ]
    for is_boolean in (False, True)
]
LOST_DROPOUT = "no dropout in training"


def _named(expression: Expression, *names: str) -> list[Term]:
    return [term for term in expression.terms if term.name in names]


def _mask_choices(expression: Expression, *sequences: Argument) -> Iterator[dict[Argument, Mask]]:
    """Each way in which the other arguments may be masks."""
    given = map(Argument, range(len(expression.method.body.inputs) - 1))
    others = [each for each in given if each not in sequences]
    for masks in itertools.permutations(_MASKS, len(others)):
        if len({mask.name for mask in masks}) == len(masks):
            yield dict(zip(others, masks, strict=True))


def _arguments(stock: nn.Module, given: dict[str, Any]) -> tuple[Any, ...]:
    declared = inspect.signature(stock.forward).parameters
    count = max(index for index, name in enumerate(declared) if name in given) + 1
    return tuple(given.get(name, each.default) for name, each in declared.items())[:count]


def _fused_masks(attention: nn.Module, expression: Expression, kernel: Term) -> dict[str, Any]:
    """The arguments from which a fused kernel's mask is made, by their parameters' names."""
    source, mask, kind = kernel.operands[0], kernel.arguments["mask"], kernel.arguments["mask_type"]
    require(isinstance(source, Argument))
    for masks in _mask_choices(expression, source):
        with contextlib.suppress(Mismatch):
            steps = AttentionSteps(attention, dict.fromkeys(ROLES, source), masks)
            if mask is None or kind == 2:
                steps.require_merged(mask, "mask", "flags")
            else:
                _, layout, names = steps.of(mask, "mask", "flags")
                rows = steps.scores[0 if kind == 1 else 2]
                require(
                    kind in (0, 1) and (layout, names) == ([rows, steps.scores[3]], steps.masks)
                )
            return {each.name: argument for argument, each in masks.items()}
    raise Mismatch


def _weights(kernel: Term) -> list[str]:
    return [each.name for each in kernel.operands if isinstance(each, Own)]


def match_encoder_layer(name: str, instance: Instance, expression: Expression) -> Match:
    kernel = expression.result
    require(operands(kernel, _FUSED_LAYER) and not expression.effects)
    require(_weights(kernel) == _LAYER_WEIGHTS)
    given = kernel.arguments
    settings = {
        "d_model": given["embed_dim"],
        "nhead": given["num_heads"],
        "dim_feedforward": len(instance.children["linear1"].fields["weight"]),
        "dropout": 0.0,
        "layer_norm_eps": given["eps"],
        "batch_first": True,
        "norm_first": given["norm_first"],
    } | ({"activation": "gelu"} if given["use_gelu"] else {})
    require(is_literal([given["use_gelu"], *settings.values()]))
    stock: Any = build(fitting_layer(name, instance, settings))
    masks = _fused_masks(stock.self_attn, expression, kernel)
    arguments = {"src_" + key.removeprefix("attn_"): each for key, each in masks.items()}
    call = StockCall(_arguments(stock, {"src": kernel.operands[0], **arguments}))
    return Match(settings, call, guess=LOST_DROPOUT)


def _settings(instance: Instance, expression: Expression) -> tuple[Settings, bool]:
    """The layer's settings, assuming that it is a stock one, and whether its dropout is on."""
    fields = instance.fields
    widths = {
        key: fields[name].shape[-1]
        for key, name in [
            ("embed_dim", "in_proj_weight"),
            ("embed_dim", "q_proj_weight"),
            ("kdim", "k_proj_weight"),
            ("vdim", "v_proj_weight"),
        ]
        if isinstance(fields.get(name), Tensor) and fields[name].dim() == 2
    }
    fused = _named(expression, _FUSED_ATTENTION)
    heads = [term.arguments["num_head"] for term in fused]
    heads += [term.operands[1] for term in _named(expression, "floordiv")]
    rates = [(term.arguments.get("dropout_p"), True) for term in expression.terms]
    rates += [(term.operands[1], term.operands[2]) for term in _named(expression, "dropout")]
    rate, is_training = next((pair for pair in rates if pair[0]), (0.0, False))
    require(heads and is_literal([heads[0], rate, is_training]))
    turned = (operands(term.operands[0], "transpose") for term in _named(expression, "linear"))
    return widths | {
        "num_heads": heads[0],
        "dropout": rate,
        "bias": fields.get("in_proj_bias") is not None,
        "batch_first": bool(fused)
        or any(each and isinstance(each[0], Argument) for each in turned),
    }, is_training


def _fused_call(
    stock: Any, expression: Expression, results: list[Any]
) -> tuple[Settings, list[str]]:
    """The arguments of `forward` by name, and which of its results each of `results` is."""
    (kernel, *others), given = results, results[0].arguments
    require(all(operands(each, _FUSED_ATTENTION) and each.arguments is given for each in others))
    require(kernel.operands[:4] == [kernel.operands[0]] * 3 + [stock.embed_dim])
    require(_weights(kernel) == _PROJECTIONS)
    flags = {key: given[key] for key in ("need_weights", "average_attn_weights")}
    require(is_literal(list(flags.values())))
    require(flags["need_weights"] or not any(each.index for each in results))
    arguments = dict.fromkeys(ROLES, kernel.operands[0]) | _fused_masks(stock, expression, kernel)
    arguments |= {key: False for key, flag in flags.items() if not flag}
    return arguments, [("output", "weights")[each.index] for each in results]


def _plain_call(
    stock: Any, expression: Expression, results: list[Any]
) -> tuple[Settings, list[str]]:
    """As `_fused_call`."""
    sources = {
        role: projected_argument(term.operands[0])
        for term in _named(expression, "linear")
        for role in projected_roles(term.operands[1], "weight")
    }
    require({"query", "key"} <= set(sources))
    require(all(isinstance(each, Argument) for each in sources.values()))
    # Where only the weights are used, a trace may lack the values.
    require("value" in sources or stock.kdim == stock.vdim)
    sources.setdefault("value", sources["key"])
    require(len(_named(expression, "softmax", "scaled_dot_product_attention")) == 1)
    require(len(_named(expression, "dropout")) <= 1)
    for masks in _mask_choices(expression, *sources.values()):
        with contextlib.suppress(Mismatch):
            steps = AttentionSteps(stock, sources, masks)
            output = steps.sequence(steps.steps["query"], "output", stock.embed_dim)
            mean = [steps.scores[0], *steps.scores[2:]]
            known = [Held("output", output), Held("mean", mean), Held("weights", steps.scores)]
            found = [steps.of(each) for each in results]
            require(all(each in known for each in found))
            require(known[1] not in found or known[2] not in found)
            arguments: Settings = sources | {each.name: at for at, each in masks.items()}
            if known[2] in found:
                arguments["average_attn_weights"] = False
            if not _named(expression, "softmax"):
                arguments["need_weights"] = False
                # The class would now use its fused kernel, which gives NaN for a row that is all
                # masked, where this trace gives numbers.
                may_fuse = stock.batch_first and len(set(sources.values())) == 1
                require(not (may_fuse and any(each.is_boolean for each in masks.values())))
            return arguments, ["output" if each == known[0] else "weights" for each in found]
    raise Mismatch


def match_attention(name: str, instance: Instance, expression: Expression) -> Match:
    settings, drops = _settings(instance, expression)
    stock = build(fitting_layer(name, instance, settings)).train(drops)
    returned = expression.result if isinstance(expression.result, tuple) else (expression.result,)
    results = [each for each in returned if each is not None]
    require(results and not expression.effects)
    is_fused = operands(results[0], _FUSED_ATTENTION)
    arguments, names = (_fused_call if is_fused else _plain_call)(stock, expression, results)
    # One tensor that is returned twice stays one, and two stay two.
    require(len(set(names)) == len(set(map(id, results))))
    picked = tuple(None if each is None else names.pop(0) for each in returned)
    wanted = picked if isinstance(expression.result, tuple) else picked[0]
    call = StockCall(_arguments(stock, arguments), ("output", "weights"), wanted)
    if settings["dropout"]:
        return Match(settings, call, drops)
    return Match(settings, call, guess="" if instance.training else LOST_DROPOUT)
