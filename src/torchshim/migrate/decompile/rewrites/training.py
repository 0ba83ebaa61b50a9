"""Says where `.train()` cannot reach, because the archive did not keep the choice."""

from __future__ import annotations

from torchshim.migrate.decompile.editing import users
from torchshim.migrate.decompile.ir import Class, Op, Program
from torchshim.migrate.decompile.reading import is_authored

_SHOWN = 4


def _fixed_mode(op: Op) -> str | None:
    """What a trace fixed in this operator that usually follows the training flag."""
    arguments = op.arguments
    if op.kind == "aten::scaled_dot_product_attention":
        return "attention dropout" if arguments["dropout_p"].is_constant else None
    flag = arguments.get("train") or arguments.get("training")
    if flag is None or not flag.is_constant:
        return None
    return op.kind.partition("::")[2].strip("_").replace("_", " ")


def _fixed_in(cls: Class) -> list[str]:
    ops = (op for method in cls.methods.values() if method.is_traced for op in method.body.walk())
    return [mode for op in ops if not is_authored(op.source) and (mode := _fixed_mode(op))]


def _ambiguous_dropouts(cls: Class) -> list[str]:
    """In evaluation mode dropout returns its input, and a trace then cannot tell the two apart."""
    found = []
    for method in (each for each in cls.methods.values() if each.is_traced):
        readers = users(method.body)
        for op in method.body.ops:
            owner = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
            layer = owner.instances[0] if owner and owner.instances else None
            if layer and layer.layer and "Dropout" in layer.layer.name and not layer.training:
                reads = [
                    each
                    for each in readers[op.outputs[0]]
                    if getattr(each, "kind", "") != "aten::size"
                ]
                found += [".".join((cls.name, *op.inputs[0].path))] * (len(reads) > 1)
    return found


def _listed(places: list[str]) -> str:
    unique = list(dict.fromkeys(places))
    rest = [f"{len(unique) - _SHOWN} more"] * (len(unique) > _SHOWN)
    return ", ".join(unique[:_SHOWN] + rest)


def note_fixed_modes(program: Program) -> None:
    if program.is_frozen:
        program.notes.append(
            ".train() changes nothing: freezing removed dropout and the layers' structure, and "
            "made constants of the weights, which are now buffers"
        )
        return
    places = [f"{mode} in {cls.name}" for cls in program.classes for mode in _fixed_in(cls)]
    has_layers = any(cls.is_module and cls is not program.root.cls for cls in program.classes)
    if places or (has_layers and program.was_traced):
        note = ".train() reaches the stock layers, but a trace has lost each `if self.training`"
        program.notes.append(f"{note}, and has fixed {_listed(places)}" if places else note)
    dropouts = [place for cls in program.classes for place in _ambiguous_dropouts(cls)]
    if dropouts and program.was_traced:
        program.notes.append(
            f"before training, check each use of the result of {_listed(dropouts)}: a trace in "
            "evaluation mode shows it also where the source used the value before dropout"
        )
