"""Recognises the traces of `nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchshim.migrate.decompile.ir import Instance
from torchshim.migrate.decompile.stock.calls import StockCall
from torchshim.migrate.decompile.stock.constructors import Settings, own_tensors
from torchshim.migrate.decompile.stock.terms import (
    Argument,
    Expression,
    Mismatch,
    Own,
    Part,
    Term,
    is_literal,
    operands,
    require,
)
from torchshim.migrate.decompile.stock.traced import Match

_OPERATORS = {"LSTM": ("lstm",), "GRU": ("gru",), "RNN": ("rnn_tanh", "rnn_relu")}

_STATE_NAMES = ("hidden", "cell")
_LONGEST_CELL = 32


def _sizes(instance: Instance, suffix: str, gates: int) -> Settings:
    weight = instance.fields.get(f"weight_ih{suffix}")
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise Mismatch
    has_bias = instance.fields.get(f"bias_ih{suffix}") is not None
    return {"input_size": weight.shape[1], "hidden_size": len(weight) // gates, "bias": has_bias}


def _gates(name: str) -> int:
    return {"LSTM": 4, "GRU": 3, "RNN": 1}[name.removesuffix("Cell")]


def _is_zeros(value: Any, leading: list[Any]) -> bool:
    """Whether it is the state that the layer makes for itself. The operator checks its width."""
    if not (made := operands(value, "zeros")) or not isinstance(made[0], list) or not made[0]:
        return False
    *sizes, width = made[0]
    return isinstance(width, int) and [operands(each, "size") or each for each in sizes] == leading


def _given_state(states: list[Any], leading: list[Any]) -> tuple[Any, ...]:
    """The argument of `forward` that holds the initial state, if there is one.

    `leading` lists the state's sizes but the last. The batch size is given as `[tensor, dim]`.
    """
    if all(_is_zeros(state, leading) for state in states):
        # A cell of a wider dtype would widen the results.
        require(all(each.operands[1:] == states[0].operands[1:] for each in states))
        return ()
    if isinstance(states[0], Part) and states == [Part(states[0].whole, i) for i in (0, 1)]:
        return (states[0].whole,)
    require(all(isinstance(state, Argument) for state in states))
    return (tuple(states) if len(states) > 1 else states[0],)


def _tensors_of(result: Any) -> list[Any]:
    if isinstance(result, tuple):
        return [tensor for item in result for tensor in _tensors_of(item)]
    return [result]


def _returned(result: Any, names: list[str]) -> Any:
    """Arranges the names into the result's nested tuples, popping them from `names`."""
    if isinstance(result, tuple):
        return tuple(_returned(item, names) for item in result)
    return names.pop(0)


def match_recurrent(name: str, instance: Instance, expression: Expression) -> Match:
    result = expression.result
    results = _tensors_of(result)
    require(results and not expression.effects)
    require(all(operands(each, *_OPERATORS[name]) for each in results))
    given = results[0].arguments
    require(all(each.arguments is given for each in results))
    require(isinstance(given.get("input"), Argument))
    require(given["params"] == [Own(key) for key in own_tensors(instance, "parameter")])
    settings = _sizes(instance, "_l0", _gates(name))
    require(given["has_biases"] == settings["bias"])
    settings |= {
        key: given[key] for key in ("num_layers", "batch_first", "dropout", "bidirectional")
    }
    if (projection := instance.fields.get("weight_hr_l0")) is not None:
        settings["proj_size"] = len(projection)
    if name == "RNN":
        settings["nonlinearity"] = results[0].name.removeprefix("rnn_")
    require(is_literal([given["train"], *settings.values()]))
    states = given["hx"] if name == "LSTM" else [given["hx"]]
    require(isinstance(states, list))
    batch = [given["input"], 0 if given["batch_first"] else 1]
    state = _given_state(states, [given["num_layers"] * (1 + given["bidirectional"]), batch])
    names = [("output", *_STATE_NAMES)[each.index] for each in results]
    gives = ("output", _STATE_NAMES if name == "LSTM" else "hidden")
    call = StockCall((given["input"], *state), gives, _returned(result, names))
    return Match(settings, call, given["train"] if given["dropout"] else None)


def _shape(value: Any) -> Any:
    """A value as nested tuples, ignoring which intermediate results were computed in place."""
    if isinstance(value, Term):
        require(not (value.in_place and isinstance(value.operands[0], (Argument, Part, Own))))
        name = value.name.removeprefix("unsafe_")
        return name, value.index, *map(_shape, value.operands)
    return [_shape(item) for item in value] if isinstance(value, list) else value


def _apply(name: str, *given: Any) -> tuple[Any, ...]:
    return (name, 0, *given, 1) if name in ("add", "sub") else (name, 0, *given)


def _chunks(value: Any, count: int) -> list[Any]:
    return [("item", index, _apply("chunk", value, count, 1)) for index in range(count)]


def _cell_results(kind: str, projected: Any, recurrent: Any, states: list[Any]) -> list[Any]:
    """What ATen's cell computes on the CPU, from its two linear maps."""
    if kind == "LSTMCell":
        enter, forget, fresh, leave = _chunks(_apply("add", recurrent, projected), 4)
        kept = _apply("mul", _apply("sigmoid", forget), states[1])
        cell = _apply("add", kept, _apply("mul", _apply("sigmoid", enter), _apply("tanh", fresh)))
        return [_apply("mul", _apply("sigmoid", leave), _apply("tanh", cell)), cell]
    if kind == "GRUCell":
        inputs, hiddens = _chunks(projected, 3), _chunks(recurrent, 3)
        reset, update = (_apply("sigmoid", _apply("add", hiddens[i], inputs[i])) for i in (0, 1))
        fresh = _apply("tanh", _apply("add", inputs[2], _apply("mul", hiddens[2], reset)))
        return [_apply("add", _apply("mul", _apply("sub", states[0], fresh), update), fresh)]
    return [_apply(kind, _apply("add", recurrent, projected))]


def match_cell(name: str, instance: Instance, expression: Expression) -> Match:
    """Matches the cell's individual operators, since a trace records those and not the cell."""
    require(len(expression.terms) <= _LONGEST_CELL)
    result, settings = expression.result, _sizes(instance, "", _gates(name))
    maps = [term.operands for term in expression.terms if term.name == "linear"]
    mapped = {weight.name: given for given, weight, _ in maps if isinstance(weight, Own)}
    require(set(mapped) == {"weight_ih", "weight_hh"})
    # A gate that nothing reads is still computed, since that happens in place.
    require(
        sum(term.name.endswith("chunk") for term in expression.terms) <= 1 + (name == "GRUCell")
    )
    for effect in expression.effects:
        chunks = operands(effect.operands[0], "item") if effect.name == "sigmoid" else None
        require(name == "LSTMCell" and chunks and effect.operands[0].index == 3)
    source, states = mapped["weight_ih"], [mapped["weight_hh"]]
    require(isinstance(source, Argument))
    if name == "LSTMCell":
        states += [term.operands[1] for term in expression.terms if term.name == "mul"][:1]
    elif name == "RNNCell":
        require(operands(result, "tanh", "relu"))
        settings["nonlinearity"] = result.name
    require(len(states) == 1 + (name == "LSTMCell"))
    projected, recurrent = (
        _apply(
            "linear", given, Own(f"weight_{key}"), Own(f"bias_{key}") if settings["bias"] else None
        )
        for key, given in (("ih", source), ("hh", _shape(states[0])))
    )
    kind = settings.get("nonlinearity", name)
    expected = _cell_results(kind, projected, recurrent, _shape(states))
    results = _shape(_tensors_of(result))
    require(results and all(each in expected for each in results))
    require(len(set(map(expected.index, results))) == len(set(map(id, _tensors_of(result)))))
    call = StockCall((source, *_given_state(states, [[source, 0]])))
    if name == "LSTMCell":
        names = [_STATE_NAMES[expected.index(each)] for each in results]
        return Match(settings, StockCall(call.arguments, _STATE_NAMES, _returned(result, names)))
    require(not isinstance(result, tuple))
    return Match(settings, call)
