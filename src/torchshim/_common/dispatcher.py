"""Looking up and intercepting torch's operators, through its private interface."""

from __future__ import annotations

import functools
from typing import Any


def dispatcher_schema(name: str, overload: str) -> Any:
    """An operator's `torch.FunctionSchema`, or None if only the interpreter has the operator."""
    import torch

    try:
        return torch._C._dispatch_find_schema_or_throw(name, overload).schema()
    except RuntimeError:
        return None


def operator_packet(kind: str) -> Any:
    """`torch.ops.aten.add` for "aten::add". None if Python has no such operator."""
    import torch

    namespace, _, name = kind.partition("::")
    return getattr(getattr(torch.ops, namespace), name, None)


def intercepting(handler: Any) -> Any:
    """A context in which `handler(schema, args, kwargs)` runs in the place of every operator."""
    return _interceptor()(handler)


@functools.cache
def _interceptor() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __init__(self, handler: Any) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # To skip Dynamo, torch would import it, which takes seconds.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(func._schema, args, kwargs or {})

    return Interceptor


def _with_tensors_for_numbers(schema: Any, args: Any) -> Any:
    """A handler gets a number that torch has wrapped in a tensor as the plain number.

    Only arithmetic accepts it again in that form.
    """
    import torch

    if torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2]):
        return args
    dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}
    return [
        torch.scalar_tensor(value, dtype=dtypes[type(value)], device="cpu")
        if type(value) in dtypes and isinstance(declared.type, torch.TensorType)
        else value
        for declared, value in zip(schema.arguments, args, strict=False)
    ]


def call_watching_operators(watch: Any, function: Any) -> Any:
    """Calls `function`, and `watch(operator, schema, args, kwargs)` before each operator."""
    import torch

    def handler(schema: Any, args: Any, kwargs: Any) -> Any:
        operator = getattr(operator_packet(schema.name), schema.overload_name or "default")
        args = _with_tensors_for_numbers(schema, args)
        watch(operator, schema, args, kwargs)
        # Torch switches the key of `private_generator` off inside a handler.
        torch._C._dispatch_tls_set_dispatch_key_excluded("TESTING_ONLY_GenericMode", False)
        return operator(*args, **kwargs)

    with intercepting(handler):
        return function()


def switch_tracer_key_off() -> None:
    """Stops this thread's operators from passing through the tracer's kernels."""
    import torch

    torch._C._dispatch_tls_set_dispatch_key_included("Tracer", False)
