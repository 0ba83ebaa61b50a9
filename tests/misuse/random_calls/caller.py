"""Makes the calls, judges their errors, and keeps their results for later calls."""

import contextlib
import functools
import inspect
import traceback
from collections import Counter, defaultdict

import numpy as np
import torch
from misuse.random_calls.reach import CLASS_NAMES, FUNCTION_NAMES

import torchshim as ts

ALLOWED = (
    ts.TorchShimError,
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    OverflowError,
    StopIteration,
)
JUNK = [None, True, -1, 0, 1, 3, 2**63, 0.5, float("nan"), "", "x", b"x", [], (), {}]
JUNK += [[1, "a"], {"a": 1}]
POOL_SIZE = 6
PUBLIC_CLASSES = {cls for cls in CLASS_NAMES if not issubclass(cls, tuple)}


@functools.cache
def pool_name(cls):
    if issubclass(cls, (torch.Tensor, np.ndarray)):
        return "array"
    if hasattr(cls, "_replicate_for_data_parallel") and cls.__module__.startswith("torchshim."):
        return "view"
    return next((base.__name__ for base in cls.__mro__ if base in PUBLIC_CLASSES), None)


def is_foreign(error):
    """Whether torch or a model raised it, and torchshim only let it through."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals["__name__"]
    if isinstance(error, AttributeError):  # a model was given something other than a tensor
        return module.startswith("torch.nn.") or module.endswith(("specimens", "models"))
    if "Boolean value of Tensor" in str(error):  # one was passed for a flag
        return True
    is_ours = module.startswith("torchshim") and frame.f_code.co_name != "__torch_function__"
    return isinstance(error, RuntimeError) and not is_ours


class Caller:
    """Keeps the last few objects of each class, and passes them to each other."""

    def __init__(self, random):
        self.random = random
        self.pools = defaultdict(list)
        self.blocks = []
        self.calls = self.successes = 0
        self.allowed, self.allows_foreign = ALLOWED, True
        # The classes of results and errors, and the names of functions and other outcomes.
        self.reached = Counter()

    def keep(self, result, name=None):
        is_many = name is None and isinstance(result, (list, tuple))
        self.reached[type(result)] += is_many
        for item in result[-POOL_SIZE:] if is_many else [result]:
            self.reached[type(item)] += 1
            if is_many and isinstance(item, tuple):
                self.keep(item)
            elif item is not None and (key := name or pool_name(type(item))):
                pool = self.pools[key]
                pool.append(item)
                if len(pool) > POOL_SIZE:
                    pool.pop(self.random.randrange(POOL_SIZE))
        return result

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *choices):
        return self.random.choice(choices)

    def pick(self, *actions):
        return self.random.choice(actions)()

    def one(self, *choices):
        """One of the choices, or now and then junk."""
        return self.random.choice(JUNK if self.chance(0.08) else choices)

    def some(self, **choices):
        """Keyword arguments: a few of these, each with one of its choices."""
        return {name: self.one(*values) for name, values in choices.items() if self.chance(0.25)}

    def kept(self, name):
        return self.random.choice(self.pools[name] or [None])

    def anything(self):
        return self.kept(self.random.choice(sorted(self.pools) or ["Graph"]))

    def any(self, name):
        """An object of that pool, or now and then another one or junk."""
        return self.one(self.anything() if self.chance(0.04) else self.kept(name))

    def tensor(self):
        if self.chance(0.6):
            return self.any(self.choose("array", "array", "Tensor"))
        return self.pick(
            lambda: torch.ones(2), lambda: torch.tensor(1), lambda: ts.Tensor(np.ones(2, "f"))
        )

    def argument(self):
        tensor = self.tensor()
        nested = [tensor], (tensor, tensor), {"a": tensor}
        return self.one(tensor, tensor, tensor, 1, True, *nested, self.any("Module"))

    def value_for(self, declared):
        """Something of a TorchScript type, so that code really runs."""
        if declared.startswith("__torch__"):
            return self.any("Object" if declared.endswith("Box") else "Module")
        samples = {"int": 1, "bool": True, "float": 1.0, "str": "a", "int[]": [1], "List[int]": [1]}
        if declared in samples:
            return samples[declared]
        return [torch.ones(2)] if declared in ("Tensor[]", "List[Tensor]") else torch.ones(2)

    @contextlib.contextmanager
    def allowing(self, *errors):
        before, self.allowed = self.allowed, self.allowed + errors
        try:
            yield
        finally:
            self.allowed = before

    @contextlib.contextmanager
    def without_foreign_errors(self):
        """For a call that must turn the errors of torch and of the model into its own."""
        self.allows_foreign = bool(self.blocks)
        try:
            yield
        finally:
            self.allows_foreign = True

    def is_proper(self, error):
        if isinstance(error, self.allowed):
            return "INTERNAL ASSERT FAILED" not in str(error)
        if isinstance(error, NotImplementedError) and "a pass cannot be copied" in str(error):
            return True  # torch's class of error; any object may have been given a pass to hold
        if not self.allows_foreign:
            return False
        # Inside a trace, torch's tracer may object to any operator that a tool runs.
        return is_foreign(error) or (type(error) is RuntimeError and bool(self.blocks))

    def call(self, function, /, *args, **kwargs):
        """The result, or None after a proper error."""
        self.calls += 1
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if not self.is_proper(error):
                raise
            self.reached[type(error)] += 1
            return None
        self.successes += 1
        if inspect.isfunction(function) and function in FUNCTION_NAMES:
            self.reached[FUNCTION_NAMES[function]] += 1
        return self.keep(result)

    def use(self, name, member, /, *args, **kwargs):
        """Calls a method of a kept object, or reads a property."""
        if (target := self.kept(name)) is None:
            return None
        if callable(getattr(type(target), member, None)):
            return self.call(getattr(target, member), *args, **kwargs)
        return self.call(getattr, target, member)

    def read(self, name, members):
        return self.use(name, self.random.choice(members.split()))

    def set(self, name, member, value):
        if (target := self.kept(name)) is not None:
            self.call(setattr, target, member, value)

    def apply(self, action, name):
        """Calls `action(self, object)` for a kept object."""
        target = self.kept(name)
        return None if target is None else self.call(action, self, target)

    def open_block(self, block):
        entered = block.__enter__()
        self.blocks.append(block)
        return entered

    def close_block(self):
        """Not always the innermost."""
        self.blocks.pop(self.random.randrange(len(self.blocks))).__exit__(None, None, None)

    def close_blocks(self):
        while self.blocks:
            self.call(self.close_block)
