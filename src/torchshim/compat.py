"""`torch.jit.load`, `save` and `trace`, for a torch that no longer has them.

They keep torch's signatures, and work on the `nn.Module`s that `Module.to_torch` gives.
"""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import IO, Any

from torchshim._checks import wrong_type
from torchshim._files import Path
from torchshim.jit.module import load as load_module
from torchshim.jit.warning_listener import warning_category
from torchshim.tracing.example import Arguments
from torchshim.jit.sharing import native_module
from torchshim.tracing.trace import TracedModel, model_of

__all__ = ["install", "load", "save", "trace"]


def load(
    f: Path | IO[bytes],
    map_location: object = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> Any:
    """Loads an archive, and fills in each name in `_extra_files` that it has."""
    module = load_module(f, map_location)
    if _extra_files:
        _extra_files.update(
            {n: module.extra_files[n] for n in _extra_files if n in module.extra_files}
        )
    return module.to_torch()


def save(m: Any, f: Path | IO[bytes], _extra_files: dict[str, Any] | None = None) -> None:
    """Saves what `load` or `trace` returned, a `Module`, or a module that torch compiled."""
    import torch

    if (module := native_module(m)) is not None:
        module.save(f, extra_files=_extra_files)
    elif isinstance(m, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        save(load(io.BytesIO(m.save_to_buffer({}))), f, _extra_files)
    else:
        raise wrong_type("the module", "a loaded or traced one", m)


def _mismatch(original: Any, traced: Any, arguments: Arguments, tolerance: float) -> str | None:
    from torchshim.tracing.compare import difference
    from torchshim.tracing.randomness import SEEDS_ITSELF, Replay

    replay = Replay(0)
    run_original = functools.partial(arguments.passed_to, original)
    expected = replay.call(run_original)
    actual = replay.call(functools.partial(arguments.passed_to, traced))
    if problem := difference(expected, actual, tolerance):
        return problem
    return SEEDS_ITSELF if replay.seeding_line(run_original) else None


def trace(
    func: Callable[..., Any],
    example_inputs: object = None,
    optimize: object = None,
    check_trace: bool = True,
    check_inputs: Sequence[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    _force_outplace: bool = False,
    _module_class: object = None,
    _compilation_unit: object = None,
    example_kwarg_inputs: dict[str, Any] | None = None,
    _store_inputs: bool = True,
) -> Any:
    """Traces a function or `nn.Module`.

    With `check_trace` it runs both on `check_inputs`, or on the example, and warns if they differ.
    """
    if (module := native_module(func)) is not None:
        return module.to_torch() if module is func else func
    example = Arguments.of(example_inputs, example_kwarg_inputs)
    by_keyword = example_inputs is None
    checks = [Arguments.of(*((None, x) if by_keyword else (x, None))) for x in check_inputs or ()]
    checks = (checks or [example.fresh()]) if check_trace else []
    traced = TracedModel(model_of(func), strict, _force_outplace).trace("forward", func, example).to_torch()
    for arguments in checks:
        if problem := _mismatch(func, traced, arguments, check_tolerance):
            message = f"the trace does not match the original for {arguments.describe()}: {problem}"
            warnings.warn(message, warning_category(), stacklevel=2)
    return traced


def install() -> list[str]:
    """Adds to `torch.jit` whichever of the three it lacks, and returns their names."""
    import torch.jit

    missing = [
        function for function in (load, save, trace) if not hasattr(torch.jit, function.__name__)
    ]
    for function in missing:
        setattr(torch.jit, function.__name__, function)
    return [function.__name__ for function in missing]
