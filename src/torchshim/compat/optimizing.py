"""`torch.jit.freeze`, `optimize_for_inference` and `set_fusion_strategy`."""

from __future__ import annotations

from typing import Any

from torchshim._common.torch_internals import is_nn_module
from torchshim.errors import TorchShimError
from torchshim.jit.module import Module
from torchshim.jit.optimizing import frozen, keep_tuned_copy, swap_fusion_strategy
from torchshim.jit.sharing import native_module


def _compiled(function: str, mod: Any) -> Module | None:
    """The TorchScript module behind `mod`, or None if `mod` runs as Python."""
    if not (isinstance(mod, Module) or is_nn_module(mod)):
        raise TorchShimError(f"{function} takes a module, not {type(mod).__name__}")
    return native_module(mod)


def _frozen_if_scripted(mod: Any) -> Any:
    from torchshim.compat.scripted.modules import ScriptedModule, frozen_copy

    return frozen_copy(mod) if isinstance(mod, ScriptedModule) else mod


def freeze(
    mod: Any, preserved_attrs: list[str] | None = None, optimize_numerics: bool = True
) -> Any:
    """A copy with its submodules inlined and its attributes as constants, apart from those named.

    `mod` must be in evaluation mode. For a result of `script`, this returns a copy that stays in
    that mode. Any other module that runs as Python is returned as it is.
    """
    module = _compiled("freeze", mod)
    if (mod if module is None else module).training:
        raise TorchShimError("only a module in eval mode can be frozen: call .eval() on it first")
    if module is None:
        return _frozen_if_scripted(mod)
    return frozen(module, preserved_attrs, optimize_numerics).to_torch()


def optimize_for_inference(mod: Any, other_methods: list[str] | None = None) -> Any:
    """Puts `mod` in evaluation mode, and returns it frozen and tuned for this machine.

    A module that runs as Python is treated as by `freeze`.
    """
    module = _compiled("optimize_for_inference", mod)
    if module is None:
        return _frozen_if_scripted(mod.eval())
    if "training" in module:
        module = frozen(module.eval(), other_methods, True)
    view: Any = module.to_torch()
    if not module.type.attributes:  # the tuned copy could not share an attribute with the module
        keep_tuned_copy(view._torchshim_module)
    return view


def set_fusion_strategy(strategy: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Sets how often libtorch's fuser specializes, for the process. Returns the old strategy."""
    return swap_fusion_strategy(strategy)
