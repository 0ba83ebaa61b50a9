"""Lets a traced or frozen model be cast, without lowering a precision that its author asked for.

The archive has float32 both for `x.float()` and for `x.to(y.dtype)`. So each such constant becomes
"at least float32", and a value is rounded only on its way into an operator that needs it rounded.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.precision import (
    Operand,
    Precision,
    alike_operands,
    dtype_giver,
    is_layer,
    may_not_be_floating,
)
from torchshim.migrate.decompile.ir import (
    TENSOR,
    Class,
    Function,
    Op,
    Program,
    Type,
    Var,
    constant,
    leaves,
    pure_call,
)
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite, users
from torchshim.migrate.decompile.ir_reader import new_op
from torchshim.migrate.decompile.rewrites.placement import (
    is_baked,
    module_methods,
    own_tensor,
    weights,
)

_DTYPE = Type("ScalarType")
_EXACT_WHEN_ROUNDED_FIRST = traits.kinds("to zeros ones new_zeros new_ones")


def keep_plain_tensors_precise(program: Program) -> None:
    """As in the source, casts must not round tensors that are neither parameters nor buffers."""
    reassigned = {op.name for op in program.ops if op.kind == "prim::SetAttr"}
    for cls in program.classes if not program.is_frozen else ():
        for module in cls.instances[:1] if cls.is_module else ():
            for name in module.fields.keys() - reassigned - {*module.handle.non_persistent_buffers}:
                if cls.members[name].role == "attribute":
                    cls.keep_precision(name)


def _is_plain_tensor(program: Program, var: Var) -> bool:
    """Whether it is a float32 tensor with dimensions that a cast of the model leaves alone."""
    if isinstance(tensor := var.constant, torch.Tensor):
        is_plain = not program.is_frozen or id(tensor) in program.precise_constants
        return is_plain and tensor.dtype in (torch.float32, torch.complex64) and tensor.dim() > 0
    return var.member is not None and var.member.least_dtype == torch.float32


def _tensor_constants(ops: Iterable[Op]) -> set[int]:
    values = (leaf for op in ops for var in op.inputs for leaf in leaves(var.constant))
    return {id(value) for value in values if isinstance(value, torch.Tensor)}


def _frozen_tables(program: Program) -> set[int]:
    """Freezing folds `table.float()` away, so only a constant that a layer takes may be rounded."""
    layers = [
        op for op in program.ops if op.kind in traits.NEED_ONE_DTYPE or "weight" in op.arguments
    ]
    lists = (
        made for op in layers for var in op.inputs if (made := var.made_by("prim::ListConstruct"))
    )
    return _tensor_constants(program.ops) - _tensor_constants([*layers, *lists])


def _is_activation(var: Var, wide: set[Hashable]) -> bool:
    return var.type == TENSOR and not (var.is_constant or var.path or var in wide)


class _Plan:
    """Decides where to cast. `baked` maps operators to the position of their float32 constant."""

    def __init__(self, program: Program) -> None:
        methods = [method for _, method in module_methods(program)]
        self.baked: dict[Op, int] = {}
        lines: dict[Op, Hashable] = {}
        for method in methods:
            held = (
                (op, position)
                for op in method.body.walk()
                for position, var in enumerate(op.inputs)
                if var.constant is torch.float32 and is_baked(program, method, op, "float")
            )
            for number, (op, position) in enumerate(held):
                self.baked[op] = position
                lines[op] = op.source and (method.qualified_name, number, op.source)
        starts = self._starts(program)
        if program.is_frozen:
            # If a norm's input is wide, the source had widened its weights too, so they stay wide.
            wide = Precision(program).wide(starts)
            norms = (
                op for op in program.ops if op.kind in traits.NORMALISE and op.inputs[0] in wide
            )
            program.precise_constants |= _tensor_constants(norms)
            starts = self._starts(program)
        edited = (m for m in methods if m.is_traced or program.is_frozen) if starts else ()
        self.groups = {
            op: found for m in edited for op in m.body.walk() if (found := alike_operands(op))
        }
        self.narrow: set[Var] = set()
        self.rounded_sums: set[Var] = set()
        self.wide: set[Hashable] = set()
        if starts:
            self._decide(Precision(program), starts, lines)

    def _starts(self, program: Program) -> list[Var]:
        """The values that are wide whatever they are made from."""
        casts = (op for op in program.ops if any(v.constant is torch.float32 for v in op.inputs))
        plain = (var for op in program.ops for var in op.inputs if _is_plain_tensor(program, var))
        return [*(var for op in casts for var in op.outputs), *plain]

    def _decide(self, precision: Precision, starts: list[Var], lines: dict[Op, Hashable]) -> None:
        wide = precision.wide(starts)
        of_layers = [each for op, group in self.groups.items() if is_layer(op) for each in group]
        mixed = (group for group in self.groups.values() if any(o.var not in wide for o in group))
        tolerant = precision.rounded_anyway([*of_layers, *(o for group in mixed for o in group)])
        # Casting a value that is already wide, on its way into a layer, must be the author's cast
        # back to the model's dtype. So is the same line in another module of that class. `to` with
        # a layout only moves a tensor.
        named = (op for op in self.baked if op.kind == "aten::to" and "layout" not in op.arguments)
        casts = [op for op in named if op.inputs[0] in wide]
        back = {lines[op] or op for op in casts if op.outputs[0] in tolerant}
        self.narrow = {op.outputs[0] for op in casts if (lines[op] or op) in back}
        wide = precision.wide(starts, self.narrow)
        # A sum is no more precise than the activation that it includes. Rounding it once saves a
        # cast in each later block, since a residual connection would carry the wide dtype on.
        tolerant = precision.rounded_anyway(of_layers)
        sums = (var.made_by("aten::add") for var in tolerant & wide if isinstance(var, Var))
        mixing = [op for op in sums if op and any(_is_activation(v, wide) for v in op.inputs)]
        self.wide = precision.wide(starts, self.narrow | {op.outputs[0] for op in mixing})
        self.rounded_sums = {op.outputs[0] for op in mixing if not self.wide.isdisjoint(op.inputs)}


class _Method:
    """Carries out the plan in one method."""

    def __init__(self, plan: _Plan, cls: Class, method: Function, home: torch.device) -> None:
        self.plan, self.cls, self.method, self.home = plan, cls, method, home
        self.readers = users(method.body)
        self.preamble: list[Op] = []
        self.casts: dict[Op, list[Op]] = {}

    def dtype(self, *, is_wide: bool = False) -> Var:
        if not self.preamble:
            tensor = own_tensor(self.cls, self.method, self.home)
            self.preamble.append(Op("prim::dtype", [tensor], [Var(_DTYPE, "dtype")]))
        if is_wide and len(self.preamble) == 1:
            both = [*self.preamble[0].outputs, constant(torch.float32, _DTYPE)]
            self.preamble.append(pure_call("promote_types", both, Var(_DTYPE, "wide"), "torch"))
        return self.preamble[is_wide].outputs[0]

    def cast(self, var: Var, like: Var | None, user: Op, result: Var) -> Op:
        """Casts `var` to the dtype of `like`, or to the model's dtype if that is None."""
        # The items of a list are cast where it is made, and there `like` may not exist yet.
        is_packing = user not in self.plan.groups
        if like is not None and (not is_packing or like.is_constant or like in user.inputs):
            return new_op("aten::type_as", [var, like], result, user)
        dtype = self.dtype(is_wide=like in self.plan.wide)
        return Op("py::cast", [var, dtype], [result], source=user.source)

    def convert(self, operand: Operand, like: Var | None) -> None:
        var, user = operand.var, operand.op
        made_here = var.op in self.plan.baked and var.made_by(*_EXACT_WHEN_ROUNDED_FIRST)
        if like is None and made_here and len(self.readers[var]) == 1:
            self.plan.narrow.add(var)
            return
        user.inputs[operand.position] = result = Var(TENSOR)
        cast = self.cast(var, like, user, result)
        if may_not_be_floating(operand):
            cast.kind = "py::cast_if_floating"
        if like is not None and like.is_constant and var in self.plan.wide:
            cast.guess(1, like, "the layer was not float32")
        self.casts.setdefault(user, []).append(cast)

    def reconcile(self, op: Op, group: list[Operand]) -> None:
        """Casts operands to one dtype. The casts are no-ops until the model itself is cast."""
        wide = [operand.var for operand in group if operand.var in self.plan.wide]
        like = None if is_layer(op) else dtype_giver(op) or next(iter(wide), None)
        is_wide = like in wide
        for operand in group if wide else ():
            if (operand.var in wide) != is_wide:
                self.convert(operand, like)

    def rule(self, op: Op, _: Replacements) -> list[Op]:
        ops = [*self.casts.get(op, ()), op]
        if op in self.plan.baked:
            dtype = self.dtype(is_wide=self.plan.narrow.isdisjoint(op.outputs))
            op.guess(self.plan.baked[op], dtype, "was float32")
        if not self.plan.rounded_sums.isdisjoint(op.outputs):
            (result,), op.outputs = op.outputs, [Var(TENSOR, op=op)]
            ops.append(self.cast(op.outputs[0], None, op, result))
        return ops

    def run(self) -> None:
        for op in self.method.body.walk():
            self.reconcile(op, self.plan.groups.get(op, []))
        rewrite(self.method.body, self.rule)
        self.method.body.ops[:0] = self.preamble


def follow_the_dtype(program: Program) -> None:
    tensors = [tensor for tensor in weights(program) if tensor.is_floating_point()]
    # Beside weights of another precision, float32 is a deliberate cast.
    if {tensor.dtype for tensor in tensors} == {torch.float32}:
        program.precise_constants = _frozen_tables(program) if program.is_frozen else set()
        plan = _Plan(program)
        for cls, method in module_methods(program) if plan.wide or plan.baked else ():
            _Method(plan, cls, method, tensors[0].device).run()
