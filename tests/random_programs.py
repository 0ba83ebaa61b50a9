"""Writes random modules that TorchScript compiles, to compare it with decompiling and export."""

import contextlib
import random
import re

import random_export_grammar
import random_grammar
from random_grammar import ERRORS, FORWARD_KINDS, STATE


class Writer:
    grammar = random_grammar

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = [self.grammar.HEADER]
        self.indent = 0
        self.names = 0
        self.callables = []
        self.variables = {}
        self.attributes = {}
        self.result = []

    def chance(self, probability):
        return self.random.random() < probability

    def kind(self):
        return self.random.choice([*self.grammar.ANNOTATIONS, "tensor", "int", "int"])

    def new_name(self, kind):
        self.names += 1
        return f"{kind}_{self.names}"

    def holders(self, kind, *, with_attributes=True):
        known = self.variables | self.attributes if with_attributes else self.variables
        return [name for name, each in known.items() if each == kind]

    def holder(self, kind):
        return self.random.choice(self.holders(kind) or self.grammar.LITERALS[kind])

    def fill(self, text, depth=2):
        def filled(match):
            return self.holder(match[2]) if match[1] else self.expression(match[2], depth - 1)

        return re.sub(r"<(\$?)([a-z]+)>", filled, text)

    def expression(self, kind, depth=2):
        if depth <= 0 or self.chance(0.25):
            return (
                self.holder(kind)
                if self.chance(0.8)
                else self.random.choice(self.grammar.LITERALS[kind])
            )
        calls = [text for text, result in self.callables if result == kind]
        if calls and self.chance(0.3):
            return self.fill(self.random.choice(calls), depth)
        if kind != "optional" and self.chance(0.1):
            return self.fill(f"(<{kind}> if <bool> else <{kind}>)", depth)
        return self.fill(self.random.choice(self.grammar.EXPRESSIONS[kind]), depth)

    def line(self, text):
        self.lines.append("    " * self.indent + self.fill(text, 3))

    @contextlib.contextmanager
    def block(self, head, **variables):
        self.line(head)
        outer = self.variables
        self.variables = outer | variables
        self.indent += 1
        yield
        self.indent -= 1
        self.variables = outer

    def declare(self, kind=None):
        kind = kind or self.kind()
        name = self.new_name(kind)
        self.line(f"{name}: {self.grammar.ANNOTATIONS[kind]} = <{kind}>")
        self.variables[name] = kind

    def assign(self):
        kind = self.kind()
        targets = self.holders(kind)
        if not targets:
            self.declare(kind)
        elif len(targets) > 1 and self.chance(0.25):
            first, second = self.random.sample(targets, 2)
            self.line(f"{first}, {second} = {second}, {self.random.choice([first, f'<{kind}>'])}")
        elif kind in self.grammar.INCREMENTS and self.chance(0.3):
            self.line(f"{self.random.choice(targets)} += {self.grammar.INCREMENTS[kind]}")
        else:
            self.line(f"{self.random.choice(targets)} = <{kind}>")

    def mutate(self):
        text = self.random.choice(self.grammar.MUTATIONS)
        if self.holders(re.match(r"<\$(\w+)>", text)[1]):
            self.line(text)
        else:
            self.assign()

    def unpack(self):
        number, tensor = self.new_name("int"), self.new_name("tensor")
        self.line(f"{number}, {tensor} = <pair>")
        self.variables |= {number: "int", tensor: "tensor"}

    def give_result(self):
        self.line("return " + ", ".join(f"<{kind}>" for kind in self.result))

    def leave(self, in_loop):
        if in_loop and self.chance(0.75):
            self.line(self.random.choice(["break", "continue"]))
        elif self.chance(0.75):
            self.give_result()
        else:
            self.line(f"raise {self.random.choice(ERRORS)}('at {{}}'.format(<int>))")

    def branch(self, depth, in_loop):
        if self.chance(0.2):
            maybe = self.new_name("maybe")
            self.line(f"{maybe}: Optional[int] = <optional>")
            with self.block(f"if {maybe} is not None:"):
                number = self.new_name("int")
                self.line(f"{number} = {maybe} + 1")
                self.variables[number] = "int"
                self.body(depth, in_loop, may_leave=True)
            return
        heads = ["if <bool>:", *["elif <bool>:"] * self.chance(0.25), *["else:"] * self.chance(0.5)]
        staying = self.random.choice(heads) if "else:" in heads else None
        for head in heads:
            with self.block(head):
                self.body(depth, in_loop, may_leave=head != staying)

    def loop(self, depth):
        index, item = self.new_name("index"), self.new_name("item")
        if self.chance(0.3):
            self.line(f"{index} = 0")
            condition = self.random.choice([f"{index} < 3", f"{index} < 4 and <bool>", "True"])
            with self.block(f"while {condition}:"):
                self.line(f"{index} += 1")
                if condition == "True":
                    with self.block(f"if {index} > 3:"):
                        self.line("break")
                self.line(f"{item} = {index}")
                self.variables[item] = "int"
                self.body(depth, in_loop=True)
            return
        heads = [
            (f"{index} in range(<int> % 4)", {index: "int"}),
            (f"{index} in range(3)", {index: "int"}),
            (f"{index} in range(<int> % 5, -1, -2)", {index: "int"}),
            (f"{item} in <ints>[:3]", {item: "int"}),
            (f"{item} in <tensors>[:3]", {item: "tensor"}),
            (f"{index}, {item} in enumerate(<ints>[:3])", {index: "int", item: "int"}),
            (f"{index}, {item} in zip(<$ints>, <tensors>[:3])", {index: "int", item: "tensor"}),
            (f"{item}, {index} in <$dict>.items()[:3]", {index: "int", item: "str"}),
            (f"{item} in <$dict>.values()", {item: "int"}),
            (f"{item} in <tensor>.shape", {item: "int"}),
        ]
        if self.chance(0.25):
            # The body may change what the loop goes over.
            with self.block(f"for {index}, {item} in enumerate(<$ints>):", **{item: "int"}):
                with self.block(f"if {index} > 3:"):
                    self.line("break")
                self.body(depth, in_loop=True)
            return
        head, variables = self.random.choice(heads)
        with self.block(f"for {head}:", **variables):
            self.body(depth, in_loop=True)

    def statement(self, depth, in_loop):
        if depth > 0 and self.chance(0.25):
            self.branch(depth - 1, in_loop)
        elif depth > 0 and self.chance(0.2):
            self.loop(depth - 1)
        elif depth > 0 and self.chance(0.05):
            with self.block("with torch.no_grad():"):
                self.mutate()
        else:
            steps = [self.assign, self.mutate, self.declare, self.unpack]
            self.random.choices(steps, weights=[8, 6, 3, 1])[0]()

    def body(self, depth, in_loop, may_leave=False):
        leaves = may_leave and self.chance(0.4)
        for _ in range(self.random.randint(0 if leaves else 1, 3)):
            self.statement(depth, in_loop)
        if leaves:
            self.leave(in_loop)

    def function(self, name, kinds, result, depth):
        """Writes a function or method, and gives the text of its arguments in a call."""
        parameters = {self.new_name(kind): kind for kind in kinds}
        declared = [
            f"{each}: {self.grammar.ANNOTATIONS[kind]}" for each, kind in parameters.items()
        ]
        returned = ", ".join(self.grammar.ANNOTATIONS[kind] for kind in result)
        returned = returned if len(result) == 1 else f"Tuple[{returned}]"
        signature = ", ".join(["self"] * bool(self.attributes) + declared)
        self.result = result
        with self.block(f"def {name}({signature}) -> {returned}:", **parameters):
            for _ in range(self.random.randint(depth, 2 * depth)):
                self.statement(depth, in_loop=False)
            self.give_result()
        return ", ".join(f"<{kind}>" for kind in kinds)

    def helper(self, name, called_as):
        result = self.kind()
        arguments = self.function(name, [self.kind(), self.kind()], [result], depth=2)
        return f"{called_as}({arguments})", result

    @contextlib.contextmanager
    def module(self, name, children):
        kinds = self.random.sample(sorted(STATE), 4)
        with self.block(f"class {name}(nn.Module):"):
            for kind in set(kinds) & {"optional"}:
                self.line(f"{kind}_state: {self.grammar.ANNOTATIONS[kind]}")
            with self.block("def __init__(self):"):
                self.line("super().__init__()")
                for kind in kinds:
                    if kind == "tensor":
                        self.line(f"self.register_buffer('tensor_state', {STATE[kind]})")
                    else:
                        self.line(f"self.{kind}_state = {STATE[kind]}")
                for child, cls in children.items():
                    self.line(f"self.{child} = {cls}()")
            self.attributes = {f"self.{kind}_state": kind for kind in kinds}
            yield


def program(seed):
    """The source of a module `Model`, whose `forward` takes arguments of `FORWARD_KINDS`."""
    writer = Writer(seed)
    writer.callables.append(writer.helper("helper", "helper"))
    with writer.module("Child", {}):
        call, result = writer.helper("forward", "")
    writer.callables += [(f"self.left{call}", result), (f"self.right{call}", result)]
    with writer.module("Model", {"left": "Child", "right": "Child"}):
        writer.callables.append(writer.helper("step", "self.step"))
        results = ["tensor", "int", writer.kind(), writer.kind()]
        writer.function("forward", FORWARD_KINDS, results, depth=3)
    return "\n".join(writer.lines) + "\n"


class ExportWriter(Writer):
    """Keeps to what export can often do: a little state, and loops of a known length."""

    grammar = random_export_grammar

    def kind(self):
        return self.random.choice(["tensor", "tensor", "row", "row", "int", "bool"])

    def statement(self, depth, in_loop):
        if depth > 0 and self.chance(0.35):
            heads = [
                "if <bool>:",
                *["elif <bool>:"] * self.chance(0.2),
                *["else:"] * self.chance(0.4),
            ]
            for head in heads:
                with self.block(head):
                    self.body(depth - 1, in_loop, may_leave=head != "else:" and not in_loop)
        elif depth > 0 and self.chance(0.08):
            with self.block(f"for _ in range({self.random.choice(self.grammar.COUNTS)}):"):
                self.body(depth - 1, in_loop=True)
        else:
            changes = 3 if self.indent == 2 else 1.5
            steps = [self.assign, self.declare, self.mutate]
            self.random.choices(steps, weights=[8, 3, changes])[0]()


def export_program(seed):
    """The source of a module `Model`, whose `forward` takes two tensors of n by 3."""
    writer = ExportWriter(seed)
    with writer.block("class Model(nn.Module):"):
        with writer.block("def __init__(self):"):
            writer.line("super().__init__()")
            for number, name in enumerate(["first", "second"]):
                writer.line(f"self.register_buffer('{name}', torch.arange(3.0) - {number})")
            writer.line("self.count, self.flag, self.last = 0, False, torch.zeros(0)")
        writer.attributes = {"self.first": "row", "self.second": "row"}
        if seed % 3 == 1:
            writer.attributes |= {"self.count": "int", "self.flag": "bool"}
        with writer.block("def forward(self, x, y):", x="tensor", y="tensor"):
            writer.result = ["tensor", "row"]
            writer.line("assert x.size(0) == y.size(0)")
            if seed % 3 == 2:
                with writer.block("if self.last.numel() == 0:"):
                    writer.line("self.last = <row>")
                writer.attributes["self.last"] = "row"
            for _ in range(4 if writer.chance(0.15) else 0):
                writer.assign()
                with writer.block("if <bool>:"):
                    writer.give_result()
            for _ in range(writer.random.randint(2, 5)):
                writer.statement(depth=2, in_loop=False)
            writer.give_result()
    return "\n".join(writer.lines) + "\n"
