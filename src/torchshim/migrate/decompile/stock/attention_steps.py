"""Checks that a trace computes multi-head attention, however it arranges the tensors on the way.

Each release of torch uses other views. So each tensor is labelled with its stage in the computation
and its layout, and each operator must lead from one stage to the next.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchshim.migrate.decompile.stock.attention_layouts import (
    BATCH,
    KEYS,
    QUERIES,
    Axis,
    Factor,
    Layout,
    at,
    axis,
    broadcast,
    length,
    viewed,
)
from torchshim.migrate.decompile.stock.terms import Argument, Mismatch, Own, Term, operands, require

ROLES = ("query", "key", "value")
_FLOATING_DTYPES = (5, 6, 7, 15)


class Held(NamedTuple):
    """What a tensor holds. `parts` names the projections or the masks that went into it."""

    stage: str
    layout: Layout
    parts: tuple[str, ...] = ()


class Mask(NamedTuple):
    """One way to read an argument: as the mask `name` of `nn.MultiheadAttention.forward`."""

    name: str
    is_per_head: bool = False
    is_boolean: bool = False


def projected_roles(value: Any, kind: str) -> tuple[str, ...]:
    """The projections that these rows of the layer's "weight" or "bias" are for."""
    if value == Own(f"in_proj_{kind}"):
        return ROLES
    if isinstance(value, Own):
        return tuple(role for role in ROLES if value.name == f"{role[0]}_proj_{kind}")
    whole = (operands(value, "item") or [None])[0]
    if operands(whole, "chunk") == [Own(f"in_proj_{kind}"), 3, 0]:
        return (ROLES[value.index],)
    if (cut := operands(whole, "split_with_sizes")) and cut[::2] == [Own(f"in_proj_{kind}"), 0]:
        return ROLES[1:] if value.index else ROLES[:1]
    return ()


class AttentionSteps:
    """Gives each term its `Held`, on the assumption that the arguments have these roles."""

    def __init__(self, stock: Any, sources: dict[str, Argument], masks: dict[Argument, Mask]):
        self.stock, self.sources = stock, sources
        self.masks = tuple(sorted(mask.name for mask in masks.values()))
        self.batch, self.head = Factor("batch", BATCH), Factor("head", stock.num_heads)
        self.depth = Factor("depth", stock.head_dim)
        is_self = sources["query"] in (sources["key"], sources["value"])
        keys = Factor("key", QUERIES if is_self else KEYS)
        self.steps = {"query": Factor("query", QUERIES), "key": keys, "value": keys}
        self.scores: Layout = [(self.batch,), axis(self.head), (self.steps["query"],), (keys,)]
        self.drops = bool(stock.dropout) and stock.training
        self._held: dict[int, Held] = {}
        self._arguments = {argument: self._mask(mask) for argument, mask in masks.items()}
        widths = stock.embed_dim, stock.kdim, stock.vdim
        for role, width in zip(ROLES, widths, strict=True):
            steps = Factor("step", self.steps[role].size)
            self._arguments[sources[role]] = Held("input", self.sequence(steps, "input", width))

    def sequence(self, steps: Factor, name: str, width: int) -> Layout:
        leading: Layout = [(self.batch,), (steps,)]
        return [*leading[:: 1 if self.stock.batch_first else -1], axis(Factor(name, width))]

    def _mask(self, mask: Mask) -> Held:
        batch, head, queries, keys = self.scores
        layout = [batch + head] * mask.is_per_head + [queries, keys]
        layout = [batch, keys] if mask.name == "key_padding_mask" else layout
        return Held("flags" if mask.is_boolean else "mask", layout, (mask.name,))

    def size(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.size(each) for each in value]
        if not isinstance(value, Term):
            require(value is None or isinstance(value, int))
            return value
        if value.name == "size" and len(value.operands) == 2:
            layout = self.of(value.operands[0]).layout
            return length(layout[at(layout, value.operands[1])])
        first, second = self.size(operands(value, "mul", "floordiv") or [None, None])
        require(first and second and (value.name == "mul" or first % second == 0))
        return first * second if value.name == "mul" else first // second

    def of(self, value: Any, *stages: str) -> Held:
        if isinstance(value, Term) and id(value) not in self._held:
            self._held[id(value)] = self._step(value)
        held = self._arguments[value] if isinstance(value, Argument) else self._held.get(id(value))
        if held is None or (stages and held.stage not in stages):
            raise Mismatch
        return held

    def _step(self, term: Term) -> Held:
        require(not term.in_place or term.name in ("add", "masked_fill"))
        if step := getattr(self, f"_after_{term.name}", None):
            held: Held = step(term, *term.operands)
            return held
        require(term.operands)
        source = self.of(term.operands[0])
        # The strides of a result decide which views of it a caller may take.
        require(source.stage != "output" or term.name in ("view", "transpose"))
        if (layout := viewed(term, source.layout, self.size(term.operands[1:]))) is None:
            raise Mismatch
        return source._replace(layout=layout)

    def _projections(self, layout: Layout, roles: tuple[str, ...]) -> Held:
        if len(roles) > 1:
            return Held("projections", layout, roles)
        steps = self.steps[roles[0]]
        return Held(roles[0], [tuple(steps if f.name == "step" else f for f in a) for a in layout])

    def _after_linear(self, term: Term, given: Any, weight: Any, bias: Any) -> Held:
        has_bias, source = self.stock.in_proj_bias is not None, self.of(given, "input", "attended")
        *leading, features = source.layout or [()]
        if source.stage == "attended":
            require(
                [weight, bias]
                == [Own("out_proj.weight"), Own("out_proj.bias") if has_bias else None]
            )
            require(features == axis(self.head, self.depth))
            require(sum(leading, ()) == (self.steps["query"], self.batch))
            return Held("output", [*leading, axis(Factor("output", self.stock.embed_dim))])
        roles = projected_roles(weight, "weight")
        require(roles and (projected_roles(bias, "bias") == roles if has_bias else bias is None))
        for whole in (each.operands[0] for each in (weight, bias) if isinstance(each, Term)):
            width = self.stock.embed_dim
            require(whole.name == "chunk" or self.size(whole.operands[1]) == [width, 2 * width])
        require(all(self.sources[role] == projected_argument(given) for role in roles))
        require(features == self._arguments[self.sources[roles[0]]].layout[-1])
        layout = [*leading, axis(Factor("part", len(roles)), self.head, self.depth)]
        return self._projections(layout, roles)

    def _after_select(self, term: Term, given: Any, dim: Any, index: Any) -> Held:
        _, (*layout,), roles = self.of(given, "projections")
        require(layout.pop(at(layout, dim)) == (Factor("part", len(roles)),))
        require(index in range(len(roles)))
        return self._projections(layout, (roles[index],))

    def _after_item(self, term: Term, chunks: Any) -> Held:
        given, count, dim = operands(chunks, "chunk") or [None] * 3
        _, (*leading, features), roles = self.of(given, "projections")
        require((count, dim) == (len(roles), -1) and features[:1] == (Factor("part", count),))
        return self._projections([*leading, features[1:]], (roles[term.index],))

    def _after_mul(self, term: Term, given: Any, factor: Any) -> Held:
        require(factor in (math.sqrt(1.0 / self.depth.size), self.depth.size**-0.5))
        return self.of(given, "query")._replace(stage="scaled query")

    def _after_div(self, term: Term, given: Any, divisor: Any, mode: Any = None) -> Held:
        source = self.of(given, "query", "sum")
        is_query = source.stage == "query"
        require(
            mode is None and divisor == (math.sqrt(self.depth.size) if is_query else self.head.size)
        )
        return source._replace(stage="scaled query" if is_query else "mean")

    def _after_masked_fill(self, term: Term, given: Any, flags: Any, value: Any) -> Held:
        mask = self.of(flags, "flags")._replace(stage="mask")
        require(value == -math.inf)
        if not (like := operands(given, "zeros_like")):
            return self._masked(self.of(given, "scores"), mask)
        require(like[0] is flags and like[1] in _FLOATING_DTYPES)
        return mask

    def _masked(self, source: Held, mask: Held) -> Held:
        layout = broadcast(source.layout, mask.layout)
        return Held(source.stage, layout, tuple(sorted(source.parts + mask.parts)))

    def _after_add(self, term: Term, given: Any, mask: Any, alpha: Any = 1) -> Held:
        source = self.of(given, "scores", "mask")
        require(alpha == 1 and (source.stage == "scores" or not term.in_place))
        return self._masked(source, self.of(mask, "mask"))

    def _matrices(self, rows: Axis, columns: Axis) -> Layout:
        return [axis(self.batch, self.head), rows, columns]

    def _after_bmm(self, term: Term, left: Any, right: Any, dtype: Any = None) -> Held:
        require(dtype is None)
        (*_, queries, keys), depth = self.scores, axis(self.depth)
        if self.of(left) == Held("weights", self._matrices(queries, keys)):
            require(self.of(right) == Held("value", self._matrices(keys, depth)))
            return Held("attended", self._matrices(queries, depth))
        require(self.of(left) == Held("scaled query", self._matrices(queries, depth)))
        require(self.of(right) == Held("key", self._matrices(depth, keys)))
        return Held("scores", self._matrices(queries, keys))

    def _after_baddbmm(self, term: Term, mask: Any, left: Any, right: Any, *scales: Any) -> Held:
        scores = self._after_bmm(term, left, right)
        require(scales == (1, 1) and scores.stage == "scores")
        return self._masked(scores, self.of(mask, "mask"))

    def _after_softmax(self, term: Term, given: Any, dim: Any, dtype: Any) -> Held:
        _, layout, masks = self.of(given, "scores")
        require(layout[at(layout, dim)] == self.scores[-1] and dtype is None)
        require(masks == self.masks)
        return Held("undropped weights" if self.drops else "weights", layout)

    def _after_dropout(self, term: Term, given: Any, rate: Any, is_training: Any) -> Held:
        require(rate == self.stock.dropout and (not rate or is_training is self.drops))
        source = self.of(given, "undropped weights" if self.drops else "weights")
        return source._replace(stage="weights")

    def _after_mean(self, term: Term, given: Any, *options: Any) -> Held:
        require(self.of(given) == Held("weights", self.scores) and options == ([1], False, None))
        return Held(term.name, [self.scores[0], *self.scores[2:]])

    _after_sum = _after_mean

    def require_merged(self, mask: Any, *stages: str) -> None:
        """The one mask that a kernel takes must hold all that the layer is given."""
        held = Held("mask", []) if mask is None else self.of(mask, *stages)
        require(held.parts == self.masks and broadcast(self.scores, held.layout) == self.scores)

    def _after_scaled_dot_product_attention(self, term: Term, *given: Any) -> Held:
        for role, value in zip(ROLES, given, strict=False):
            layout = [*self.scores[:2], (self.steps[role],), axis(self.depth)]
            require(self.of(value) == Held(role, layout))
        mask, rate, *options = given[3:]
        self.require_merged(mask, "mask")
        require(rate == self.stock.dropout * self.drops and options == [False, None, False])
        return Held("attended", [*self.scores[:3], axis(self.depth)])


def projected_argument(value: Any) -> Any:
    """Looks through the transpose that a `batch_first` layer applies before its projections."""
    return (operands(value, "transpose") or [value])[0]
