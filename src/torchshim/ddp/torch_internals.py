"""The private parts of `DistributedDataParallel` that give its logging maps and its layout."""

from __future__ import annotations

from typing import Any

from torchshim._common.argument_checks import wrong_type


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped in `model`, or else `model`."""
    return getattr(model, "_orig_mod", model)


def unwrapped(model: Any) -> Any:
    """What `torch.compile` or the first version of FSDP wrapped in `model`, or else `model`."""
    inner = uncompiled(model)
    return uncompiled(vars(inner).get("_modules", {}).get("_fsdp_wrapped_module", inner))


def unwrap_ddp(model: Any) -> Any:
    """The DistributedDataParallel that `model` is, compiled or not."""
    inner = uncompiled(model)
    if not hasattr(getattr(inner, "logger", None), "_get_ddp_logging_data"):
        raise wrong_type("the model", "a DistributedDataParallel", model)
    return inner


def logger_maps(logger: Any) -> tuple[dict[str, str], dict[str, int]]:
    """Copies of the two maps of a DistributedDataParallel's logger."""
    data = logger._get_ddp_logging_data()
    return data.strs_map, data.ints_map


def set_ddp_sample_rate(model: Any, steps: int) -> None:
    model._set_ddp_runtime_logging_sample_rate(steps)


def ddp_layout(model: Any, module: Any) -> dict[str, Any]:
    """The parameters' names in the order of the reducer's indices, and whether forward can wait.

    The names are those in `module`, as `replicate` gives DDP only a list of parameters.
    """
    known = {id(parameter): name for name, parameter in module.named_parameters()}
    names = [
        known.get(id(parameter), name)
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
    _, settings = logger_maps(model.logger)
    syncs = (model.modules_buffers and settings.get("broadcast_buffers")) or settings.get(
        "has_sync_bn"
    )
    return {"parameter_names": names, "syncs_buffers": bool(syncs)}


def uses_python_reducer(model: Any) -> bool:
    """Whether `optimize_ddp="python_reducer"` was in force when the DDP model was built."""
    return bool(model._use_python_reducer)
