"""The decompiler's own form of a program, which the passes edit in place.

It is libtorch's IR with two changes. Constants and attributes that never change are `Var`s that
no operator produces, so they may stand anywhere. And it gains operators whose kinds start with
"py::". Those with settings have a class here, and `operators/python.py` lists the others, but for:

    py::loop        inputs [head, *initial], block inputs [*items, *carried], outputs [*carried].
                    It is a `for` if a py::range or py::iterate gives the head. Otherwise it is a
                    `while` whose only item is its condition, first given by the head.
    py::continue    inputs [condition, *carried]
    py::break       inputs [*carried]
    py::return      inputs [result]
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NamedTuple

import torch

from torchshim._common.text import one_line
from torchshim.errors import TorchError
from torchshim.jit.schema import Schema
from torchshim.jit.source import SourceLocation

NOT_CONSTANT: Any = object()
UNDEFINED: Any = object()
"""The constant that stands for a value on a path where that value is never read."""

EXITS = frozenset({"py::return", "py::break", "py::continue", "prim::RaiseException"})


class NotDecompilable(TorchError, ValueError):
    pass


class Effect(enum.IntEnum):
    """An operator's side effects, which limit how far it may be moved."""

    NONE = 0
    READS = 1
    WRITES = 2


class Type(NamedTuple):
    """As `torchshim.TypeInfo`. Ints that stand for a dtype get the kind "ScalarType", and so on."""

    kind: str
    name: str = ""
    items: tuple[Type, ...] = ()
    fields: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    cls: Class | None = None

    def parts(self) -> Iterator[Type]:
        yield self
        for item in self.items:
            yield from item.parts()


TENSOR, INT, FLOAT, BOOL = Type("Tensor"), Type("Int"), Type("Float"), Type("Bool")
STRING, NONE, ANY = Type("String"), Type("None"), Type("Any")


@dataclass(eq=False)
class Var:
    """A value. With a `root`, it is the attribute that `path` leads to from there.

    With an empty path it is the root itself, with a type that a check has narrowed.
    """

    type: Type
    hint: str = ""
    op: Op | None = field(default=None, repr=False)
    constant: Any = NOT_CONSTANT
    root: Var | None = None
    path: tuple[str, ...] = ()
    suggestion: str = ""
    """A name to use if the author's own, in `hint`, is missing."""

    @property
    def is_constant(self) -> bool:
        return self.constant is not NOT_CONSTANT

    def equals(self, constant: object) -> bool:
        """Whether it is this very constant: 1 is neither 1.0 nor True."""
        return type(self.constant) is type(constant) and self.constant == constant

    def owners(self) -> Iterator[tuple[Class | None, str]]:
        """Each name in its path, with the class that it is looked up in."""
        return owners(self.root.type.cls if self.root else None, self.path)

    @property
    def member(self) -> Member | None:
        """The declaration of the attribute that it is."""
        *_, (cls, name) = (None, ""), *self.owners()
        return cls.members.get(name) if cls else None

    @property
    def role(self) -> str | None:
        return self.member.role if self.member else None

    def known_values(self) -> list[Any]:
        """Its constant, or the value in each instance if it is an attribute that no method sets."""
        if self.root is None:
            return [self.constant]
        cls = self.root.type.cls
        values: list[Any] = list(cls.instances) if cls is not None and cls.is_module else []
        for name in self.path:
            values = [v.fields.get(name) if isinstance(v, Instance) else None for v in values]
        return values

    def made_by(self, *kinds: str) -> Op | None:
        return self.op if self.op is not None and self.op.kind in kinds else None


class Operator(NamedTuple):
    """An overload that libtorch registers. `aliased` lists the inputs that a result may view."""

    schema: Schema
    defaults: dict[str, Any]
    aliased: tuple[int, ...]


@dataclass(eq=False)
class Op:
    """One operator. `name` is the attribute, method or function that it refers to, if any.

    `callees` is set if the call's targets cannot be found from the receiver's class.
    """

    kind: str
    inputs: list[Var]
    outputs: list[Var]
    blocks: list[Block] = field(default_factory=list)
    _: KW_ONLY
    operator: Operator | None = None
    source: SourceLocation | None = None
    name: str = ""
    callees: tuple[Function, ...] = ()
    is_only_read: bool = False
    """Nothing changes or keeps the list that it gives, so a tuple or a view of a dict will do."""
    has_whole_characters: bool = False
    """None of its string inputs has been cut in the middle of a UTF-8 character."""
    guesses: tuple[tuple[int, str], ...] = ()
    """The position of each input that was guessed, with the comment for its line."""

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.op = self

    @property
    def arguments(self) -> dict[str, Var]:
        """The inputs by the names that the schema gives them."""
        declared = self.operator.schema.arguments if self.operator else ()
        return {argument.name: var for argument, var in zip(declared, self.inputs, strict=False)}

    @property
    def written(self) -> list[Var]:
        """The inputs that it changes in place."""
        declared = self.operator.schema.arguments if self.operator else ()
        pairs = zip(declared, self.inputs, strict=False)
        return [var for argument, var in pairs if argument.is_written]

    @property
    def settings(self) -> tuple[Any, ...]:
        """The fields that distinguish operators of one kind with the same inputs and callees."""
        own = (getattr(self, each.name) for each in fields(self)[len(fields(Op)) :])
        return self.name, self.is_only_read, self.has_whole_characters, *self.guesses, *own

    @property
    def head(self) -> Op | None:
        """The operator that gives a `for` loop its items. None for any other operator."""
        is_loop = self.kind == "py::loop"
        return self.inputs[0].made_by("py::range", "py::iterate") if is_loop else None

    @property
    def carried(self) -> list[Var]:
        """The loop-carried values: those that a jump passes, or those that a loop's body gets."""
        if self.kind != "py::loop":
            return self.inputs[self.kind == "py::continue" :]
        inputs = self.blocks[0].inputs
        return inputs[len(inputs) - len(self.outputs) :]

    def guess(self, position: int, var: Var, comment: str) -> None:
        self.inputs[position] = var
        self.guesses = (*self.guesses, (position, comment))

    def refusal(self, reason: str) -> NotDecompilable:
        place = f" at {self.source}" if self.source else ""
        return NotDecompilable(one_line(f"cannot decompile {self.kind}{place}: {reason}"))


@dataclass(eq=False, kw_only=True)
class Call(Op):
    """Calls `module.name`. With an empty `module`, it calls a builtin or a copied helper.

    A py::call may do anything, and a py::pure_call has no side effects. `parameters` names the last
    inputs, and all but the first `positional` of those are passed by name.
    """

    module: str = ""
    parameters: tuple[str, ...] = ()
    positional: int = 0

    @property
    def arguments(self) -> dict[str, Var]:
        named = self.inputs[len(self.inputs) - len(self.parameters) :]
        return dict(zip(self.parameters, named, strict=True))

    @property
    def written(self) -> list[Var]:
        return self.inputs[:1] if "inplace" in self.parameters else []


@dataclass(eq=False, kw_only=True)
class Iteration(Op):
    """py::iterate zips its inputs, and enumerates them from `first_index` if that is set.

    `views` has "keys" or "values" for each input, if they are dicts. `span` slices each list.
    """

    views: tuple[str, ...] = ()
    span: slice = field(default_factory=lambda: slice(None))
    first_index: int | None = None


@dataclass(eq=False, kw_only=True)
class Indexing(Op):
    """Subscripts its first input with `items`, in which each int is the position of an input.

    It is py::subscript, py::copy_subscript or py::store. A store's last input is the value. For an
    update such as `+=`, `name` is the in-place operator.
    """

    items: tuple[Any, ...]


@dataclass(eq=False, kw_only=True)
class Conversion(Op):
    """py::convert converts an argument to its declared type, and copies the types in `copied`."""

    copied: frozenset[Type]
    is_changed: bool = False
    """Whether the method may change or keep a container in the argument."""


@dataclass(eq=False, kw_only=True)
class TypeCheck(Op):
    """prim::isinstance. `types` are annotations as libtorch prints them."""

    types: tuple[str, ...]


@dataclass(eq=False, kw_only=True)
class Raise(Op):
    """prim::RaiseException, with the exception's `name` and the message as its only input."""

    is_assert: bool


@dataclass(eq=False)
class Block:
    """A block that ends in one of `EXITS` has only undefined outputs."""

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]

    def walk(self) -> Iterator[Op]:
        """Its operators in order, each followed by those of its own blocks."""
        pending = self.ops[::-1]
        while pending:
            yield (op := pending.pop())
            for block in reversed(op.blocks):
                pending += reversed(block.ops)

    def nested(self) -> Iterator[Block]:
        """The blocks inside it, innermost first, and then itself."""
        found, pending = [], [self]
        while pending:
            found.append(block := pending.pop())
            pending += [inner for op in block.ops for inner in op.blocks]
        return reversed(found)

    @property
    def jumps(self) -> list[Op]:
        """The `break`s and `continue`s of the loop whose body this is."""
        found = [op for op in self.ops if op.kind in ("py::break", "py::continue")]
        branches = (inner for op in self.ops if op.kind == "prim::If" for inner in op.blocks)
        return found + [op for inner in branches for op in inner.jumps]

    @property
    def exits(self) -> bool:
        """Whether control never reaches its end."""
        last = self.ops[-1] if self.ops else None
        if last is not None and last.kind == "prim::If":
            return all(branch.exits for branch in last.blocks)
        return last is not None and last.kind in EXITS


@dataclass(eq=False)
class Function:
    """A function or method. The hints of the body's inputs are its parameters' names.

    `handle` is libtorch's function. `is_stock` is true if its code matches that of the torch
    function with the same name.
    """

    qualified_name: str
    body: Block
    result: Type
    defaults: dict[str, Any]
    keyword_only: tuple[str, ...]
    owner: Class | None
    is_traced: bool
    handle: Any = field(default=None, repr=False)
    is_stock: bool = False

    @property
    def name(self) -> str:
        return self.qualified_name.rpartition(".")[2]


class Member(NamedTuple):
    """An attribute of a class. Its `role` is "parameter", "buffer", "module" or "attribute".

    Casting the module never makes this attribute's tensors narrower than `least_dtype`.
    """

    type: Type
    role: str
    least_dtype: torch.dtype | None = None


@dataclass(eq=False, repr=False)
class Class:
    """A module's class, a script class or, with `is_native`, a class that C++ registers.

    `qualified_name` is without "__torch__" and the numbers that distinguish classes of one name.
    `constants` were compiled into the code. `hooks` pairs "forward_pre_hook" or "forward_hook" with
    the name of a method. `base` is the class of `torch.nn` that a module derives from. If the base
    is a container, `positions` gives the index of each member in it.
    """

    qualified_name: str
    is_native: bool
    is_module: bool = False
    base: str = "Module"
    positions: dict[str, int] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Function] = field(default_factory=dict)
    hooks: list[tuple[str, str]] = field(default_factory=list)
    instances: list[Instance] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    @property
    def child_names(self) -> list[str]:
        role = "parameter" if self.base == "ParameterList" else "module"
        return [name for name, member in self.members.items() if member.role == role]

    @property
    def is_numbered(self) -> bool:
        return all(name == str(index) for index, name in enumerate(self.child_names))

    def add_attribute(self, name: str, type: Type, value: Any) -> None:
        self.members[name] = Member(type, "attribute")
        for instance in self.instances:
            instance.fields[name] = value

    def keep_precision(self, name: str) -> None:
        """Casting the module will not round the floating tensors that this member holds."""
        values = (leaf for each in self.instances for leaf in leaves(each.fields[name]))
        held = (value.dtype for value in values if isinstance(value, torch.Tensor))
        dtypes = [each.to_real() for each in held if each.is_floating_point or each.is_complex]
        if (least := max(dtypes, key=lambda d: d.itemsize, default=None)) and least.itemsize > 2:
            self.members[name] = self.members[name]._replace(least_dtype=least)

    def step(self, name: str) -> str | tuple[int | str]:
        """How Python reaches a member: an attribute's name, or a 1-tuple with a subscript."""
        if name not in self.positions:
            return name
        return (name,) if self.base == "ModuleDict" else (self.positions[name],)


class Layer(NamedTuple):
    """A call of a class in `torch.nn` that builds a module with all of its children.

    `arguments` are by name and in order, without those at their defaults. The first `positional` of
    them are written without their names. `guess` is the comment for a setting that had to be
    guessed.
    """

    name: str
    arguments: dict[str, Any]
    positional: int
    guess: str = ""


@dataclass(eq=False, repr=False)
class Instance:
    """A module or object, with the value of each member but `training`.

    A value is plain Python, a torch tensor or device, an `Instance`, an `EnumValue` or a
    `TupleValue`. A native object has one field, "state". `handle` is the `torchshim.Object`.
    """

    cls: Class
    handle: Any
    fields: dict[str, Any] = field(default_factory=dict)
    training: bool = False
    layer: Layer | None = None

    @property
    def children(self) -> dict[str, Instance]:
        members = self.cls.members
        return {n: value for n, value in self.fields.items() if members[n].role == "module"}

    def named_modules(
        self, path: tuple[str, ...] = (), *, into_layers: bool = True
    ) -> Iterator[tuple[tuple[str, ...], Instance]]:
        """Itself and the modules below it, once for each path."""
        yield path, self
        if into_layers or self.layer is None:
            for name, child in self.children.items():
                yield from child.named_modules((*path, name), into_layers=into_layers)


@dataclass(frozen=True)
class EnumValue:
    type: Type
    name: str


@dataclass(frozen=True)
class TupleValue:
    """An instance of a named tuple."""

    type: Type
    items: tuple[Any, ...]


@dataclass(eq=False)
class Program:
    """`notes` are sentences for the user about what the archive did not keep."""

    root: Instance
    classes: list[Class]
    free_functions: list[Function]
    is_frozen: bool
    was_traced: bool
    exported_method: str | None = None
    precise_constants: set[int] = field(default_factory=set)
    """The ids of a frozen program's tensors that a cast of the model must not round."""
    notes: list[str] = field(default_factory=list)

    @property
    def functions(self) -> list[Function]:
        methods = (method for cls in self.classes for method in cls.methods.values())
        return [*methods, *self.free_functions]

    @property
    def ops(self) -> Iterator[Op]:
        return (op for function in self.functions for op in function.body.walk())

    def callees(self, op: Op) -> list[Function]:
        """What an operator may call: through an interface, any method of that name."""
        if op.callees or op.kind != "prim::CallMethod":
            return list(op.callees)
        classes = self.classes if (cls := op.inputs[0].type.cls) is None else [cls]
        return [each.methods[op.name] for each in classes if op.name in each.methods]


def owners(cls: Class | None, path: tuple[str, ...]) -> Iterator[tuple[Class | None, str]]:
    """Each name in a path of attributes from `cls`, with the class that it is looked up in."""
    for name in path:
        yield cls, name
        cls = cls.members[name].type.cls if cls and name in cls.members else None


def constant(value: Any, type: Type = ANY) -> Var:
    known = {bool: BOOL, int: INT, float: FLOAT, str: STRING, None.__class__: NONE}
    return Var(known.get(value.__class__, type), constant=value)


def pure_call(name: str, inputs: list[Var], result: Var, module: str = "") -> Op:
    return Call("py::pure_call", inputs, [result], name=name, module=module)


def leaves(value: Any) -> Iterator[Any]:
    """The items inside a value's nested tuples, lists and dicts, dict keys included."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, TupleValue)):
        for item in value.items if isinstance(value, TupleValue) else value:
            yield from leaves(item)
    else:
        yield value
