"""Lets `.train()` reach the operators whose mode a trace fixed, and says where it cannot."""

from __future__ import annotations

from torchshim.migrate.decompile.ir import (
    BOOL,
    FLOAT,
    TENSOR,
    Block,
    Function,
    Op,
    Program,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Readers, Replacements, reached, rewrite, users
from torchshim.migrate.decompile.ir_reader import is_authored, new_op

_FLAGS = ("train", "training", "use_input_stats")
_COUNTER = "num_batches_tracked"
_SHOWN = 4


def _beside(member: Var, name: str) -> Var:
    """The member `name` of the module that owns `member`."""
    assert member.root is not None
    type = BOOL if name == "training" else TENSOR
    return reached(member.root, (*member.path[:-1], name), type)


def _is_in_mode(flag: Var, is_training: bool) -> bool:
    """Whether each module whose flag this is was saved in that mode."""
    modules = Var(flag.type, root=flag.root, path=flag.path[:-1]).known_values()
    return bool(modules) and all(each and each.training == is_training for each in modules)


def _while_training(flag: Var, ops: list[Op], value: Var | None = None, name: str = "") -> Op:
    """A branch that runs `ops` and gives `value` in training, and gives zero in evaluation."""
    given = [] if value is None else [value]
    blocks = [Block([], ops, given), Block([], [], [constant(0.0) for _ in given])]
    return Op("prim::If", [flag], [Var(FLOAT, name) for _ in given], blocks)


def _is_stale_vector(op: Op) -> bool:
    """Whether it is spectral norm's product with a vector that only training would update."""
    if op.kind not in ("aten::dot", "aten::vdot"):
        return False
    vector = (op.inputs[0].made_by("aten::clone") or op).inputs[0]
    is_spectral = vector.role == "buffer" and vector.path[-1].endswith("_u")
    return is_spectral and _is_in_mode(_beside(vector, "training"), False)


class _Modes:
    """Makes the operators of one traced method follow `self.training`."""

    def __init__(self, method: Function) -> None:
        self.own_flag = reached(method.body.inputs[0], ("training",), BOOL)
        self.readers = users(method.body)
        self.counting = {
            op.inputs[0].path: op
            for op in method.body.ops
            if op.kind == "aten::add_" and op.inputs[0].path[-1:] == (_COUNTER,)
            if op.inputs[1].equals(1) and not self.readers[op.outputs[0]]
        }
        self.moved: set[Op] = set()

    def count_batches(self, op: Op, flag: Var, counter: Var, was_training: bool) -> list[Op]:
        """The operators with which a batch norm updates its batch counter in training."""
        if was_training and counter.path not in self.counting:
            return []
        self.moved.update([self.counting.pop(counter.path)] if was_training else [])
        ops = [new_op("aten::add_", [counter, constant(1), constant(1)], Var(TENSOR), op)]
        if was_training or not op.arguments["momentum"].equals(0.0):
            return [_while_training(flag, ops)]
        # In evaluation, `momentum=None` gives zero. In training, it averages over all batches.
        ops.append(new_op("aten::Float", [counter], count := Var(FLOAT), op))
        ops.append(Op("py::div", [constant(1), count], [momentum := Var(FLOAT)]))
        branch = _while_training(flag, ops, momentum, "momentum")
        op.guess(list(op.arguments).index("momentum"), branch.outputs[0], "was 0.0")
        return [branch]

    def follow_flag(self, op: Op, position: int) -> list[Op]:
        was, mean = op.inputs[position].constant, op.arguments.get("running_mean")
        if mean is not None and mean.equals(None):
            return []  # Without statistics, a norm has only one mode.
        flag = _beside(mean, "training") if mean and mean.role else self.own_flag
        if not _is_in_mode(flag, was):
            return []  # The trace shows that it does not follow the mode.
        counter = _beside(mean, _COUNTER) if mean and mean.role else None
        counter = counter if counter and counter.role else None
        # A norm that was frozen on purpose has buffers for weights, and counts no batches.
        if mean and not (counter or (mean.role and op.arguments["weight"].role == "parameter")):
            op.guess(position, op.inputs[position], "frozen on purpose")
            return []
        op.guess(position, flag, f"was {was}")
        is_counted = op.kind == "aten::batch_norm"
        return self.count_batches(op, flag, counter, was) if counter and is_counted else []

    def follow_rate(self, op: Op, position: int) -> list[Op]:
        """Attention code often passes a rate of zero in evaluation, in the place of a flag."""
        rate = op.inputs[position]
        if not _is_in_mode(self.own_flag, bool(rate.constant)):
            return []
        if not rate.constant:
            op.guess(position, rate, "no dropout in training")
            return []
        branch = _while_training(self.own_flag, [], rate, "dropout_p")
        op.guess(position, branch.outputs[0], f"was {rate.constant}")
        return [branch]

    def rule(self, op: Op, _: Replacements) -> list[Op] | None:
        if _is_stale_vector(op):
            op.guess(0, op.inputs[0], "never updated")
        for position, (name, var) in enumerate(op.arguments.items()):
            if var.is_constant and op.operator and not is_authored(op.source):
                if name in _FLAGS and not op.arguments.get("dropout", var).equals(0.0):
                    return [*self.follow_flag(op, position), op]
                if name == "dropout_p" or (
                    name == "p" and "dropout" in op.kind and var.equals(0.0)
                ):
                    return [*self.follow_rate(op, position), op]
        return None


def _is_idle_dropout(program: Program, op: Op) -> bool:
    """Whether it is dropout that was traced in evaluation, where it returns its input itself."""
    if "dropout" in op.kind:
        arguments = op.arguments
        return (
            "train" in arguments
            and arguments["train"].equals(False)
            and not op.inputs[1].equals(0.0)
        )
    owner = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
    if owner and owner.instances and (layer := owner.instances[0].layer):
        return "Dropout" in layer.name and not owner.instances[0].training
    # A container of nothing but dropout hands its input back as well.
    bodies = [callee.body.ops for callee in program.callees(op)]
    return any(ops and all(_is_idle_dropout(program, inner) for inner in ops) for ops in bodies)


def _is_ambiguous(program: Program, op: Op, readers: Readers) -> bool:
    """Whether some reads of this dropout's result may have read its input in the source."""
    reads = (user for var in op.outputs for user in readers[var])
    is_shared = sum(getattr(user, "kind", "") != "aten::size" for user in reads) > 1
    if not is_shared or is_authored(op.source) or not _is_idle_dropout(program, op):
        return False
    # Where the input is used later, the tracer has told the two apart.
    return all(readers[var][-1:] in ([], [op]) for var in op.inputs if var.type == TENSOR)


def _listed(places: list[str]) -> str:
    unique = list(dict.fromkeys(places))
    rest = [f"{len(unique) - _SHOWN} more"] * (len(unique) > _SHOWN)
    return ", ".join(unique[:_SHOWN] + rest)


def follow_the_mode(program: Program) -> None:
    if program.is_frozen:
        has_layers = any(child.layer for child in program.root.children.values())
        weights = "any weights outside the layers" if has_layers else "the weights"
        program.notes.append(
            ".train() changes nothing: freezing removed dropout and the layers' structure, and "
            f"made constants of {weights}, which are now buffers"
        )
        return
    traced = [f for f in program.functions if f.is_traced and f.owner and f.owner.is_module]
    modes, dropouts = {method: _Modes(method) for method in traced}, []
    for method in traced:
        for op in method.body.ops:
            if _is_ambiguous(program, op, modes[method].readers):
                op.guess(0, op.inputs[0], "its input is not used later")
                owner = method.qualified_name.split(".")[-2]
                dropouts.append(".".join((owner, *(op.inputs[0].path or ["dropout"]))))
    for method, each in modes.items():
        rewrite(method.body, each.rule)
        method.body.ops = [op for op in method.body.ops if op not in each.moved]
    has_layers = any(cls.is_module and cls is not program.root.cls for cls in program.classes)
    if has_layers and program.was_traced:
        program.notes.append(
            ".train() reaches stock layers, dropout and batch norm, but a trace has lost every "
            "other `if self.training`"
        )
    if dropouts:
        program.notes.append(
            f"before training, check each use of the result of {_listed(dropouts)}: a trace in "
            "evaluation mode shows it also where the source used the value before dropout"
        )
