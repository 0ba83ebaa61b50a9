"""TorchScript converts and copies values on their way in and out. The top module does the same."""

from __future__ import annotations

from torchshim.migrate.decompile.editing import Readers, substitute, users
from torchshim.migrate.decompile.effects import executed
from torchshim.migrate.decompile.ir import Effect, Function, Op, Program, Type, Var, expression

_CONTAINERS = ("List", "Dict")
_ON_SEQUENCES = {
    "aten::len",
    "aten::__getitem__",
    "aten::__contains__",
    "aten::__is__",
    "aten::__isnot__",
    "prim::ListUnpack",
}


def _changed_types(program: Program, method: Function) -> set[Type]:
    """The types of the containers that a call may change or keep, apart from its own new ones."""
    found: list[Var] = []
    for op in executed(program, method.body):
        found += [var for var in op.written if not var.path]
        if op.kind == "prim::SetAttr" or any(var.path for var in op.written):
            found.append(op.inputs[-1])
    made_here = ("prim::ListConstruct", "prim::DictConstruct")
    return {
        var.type for var in found if var.type.kind in _CONTAINERS and not var.made_by(*made_here)
    }


def _converted(type: Type, text: str, changed: set[Type], named: list[Var], depth: int = 0) -> str:
    """Code that converts the value `text`. It appends the classes that it mentions to `named`."""

    def inner(item: Type, part: str) -> str:
        return _converted(item, part, changed, named, depth + 1)

    def class_of() -> str:
        named.append(Var(type, constant=type))
        return f"_{len(named)}"

    item, key = f"item{depth or ''}", f"key{depth or ''}"
    if type.kind == "Float" and depth == 0:
        return f"float({text})"
    if type.kind == "DeviceObj":
        return f"torch.device({text})"
    if type.kind == "Enum":
        return f'{class_of()}(getattr({text}, "value", {text}))'
    if type.kind == "Optional":
        present = _converted(type.items[0], text, changed, named, depth)
        return text if present == text else f"None if {text} is None else {present}"
    if type.kind == "Tuple":
        parts = [f"{text}[{index}]" for index in range(len(type.items))]
        items = list(map(inner, type.items, parts))
        if type.fields:
            return f"{class_of()}({f'*{text}' if items == parts else ', '.join(items)})"
        return text if items == parts else f"({', '.join(items)},)"
    if type.kind in _CONTAINERS and (each := inner(type.items[-1], item)) != item:
        if type.kind == "List":
            return f"[{each} for {item} in {text}]"
        return f"{{{key}: {each} for {key}, {item} in {text}.items()}}"
    return f"{type.kind.lower()}({text})" if type in changed else text


def _takes_any_sequence(var: Var, readers: Readers) -> bool:
    """Whether a tuple would serve as well as the list that TorchScript makes of it."""
    return all(
        isinstance(user, Op)
        and (user.kind in _ON_SEQUENCES or any(out.type.kind == "Tensor" for out in user.outputs))
        and (user.operator is not None or user.kind in _ON_SEQUENCES)
        for user in readers[var]
    )


def _convert_arguments(method: Function, changed: set[Type], is_called: bool) -> None:
    body, conversions, replacements = method.body, list[Op](), {}
    readers = users(body)
    for var in body.inputs[1:]:
        present = var.type.items[0] if var.type.kind == "Optional" else var.type
        lists = {present} if present.kind == "List" else set()
        copied = set() if _takes_any_sequence(var, readers) else lists
        # Between methods, a container that may change is shared and not copied.
        copied = copied - changed if is_called else copied | changed
        named: list[Var] = []
        if (template := _converted(var.type, "_0", copied, named)) != "_0":
            replacements[var] = Var(var.type, var.hint)
            conversions.append(expression(template, [var, *named], replacements[var]))
    substitute(body, replacements)
    body.ops[:0] = conversions


def _copy_returned_state(method: Function) -> None:
    """A caller that keeps a returned attribute must not see later calls change it."""
    body = method.body
    packing = body.outputs[0].made_by("prim::TupleConstruct")
    results = packing.inputs if packing and packing in body.ops else body.outputs
    position = body.ops.index(packing) if packing and packing in body.ops else len(body.ops)
    for index, var in enumerate(results):
        if var.type.kind in _CONTAINERS and (var.path or var.made_by("prim::GetAttr")):
            results[index] = Var(var.type)
            template = f"{var.type.kind.lower()}(_0)"
            body.ops.insert(
                position, expression(template, [var], results[index], effect=Effect.READS)
            )


def convert_at_the_boundary(program: Program) -> None:
    ops = (op for function in program.functions for op in function.body.walk())
    called = {callee for op in ops for callee in program.callees(op)}
    hooks = {name for _, name in program.root.cls.hooks}
    for name, method in program.root.cls.methods.items():
        if name in hooks:
            continue
        _convert_arguments(method, _changed_types(program, method), method in called)
        if method not in called:
            _copy_returned_state(method)
