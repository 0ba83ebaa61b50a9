"""The one sentence that says what to do about a file."""

from __future__ import annotations

from collections.abc import Iterable

from torchshim._common.text import printable
from torchshim._formats import kinds
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.contents import Contents
from torchshim.migrate.audit.source.files import Source

_PHONE_GPU_NAMESPACES = {"metal", "metal_prepack", "vulkan", "vulkan_prepack"}
_XNNPACK_NAMESPACES = {"prepacked", "xnnpack"}
# Other packages register under their own name.
_PACKAGES = {"image": "torchvision", "video_reader": "torchvision"}
_MOST_LISTED = 3


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return printable(", ".join(names[:_MOST_LISTED])) + more


def _namespace(operator: str) -> str:
    return operator.partition("::")[0]


def _accelerators(devices: set[str]) -> set[str]:
    return {device for device in devices if device.partition(":")[0] not in ("cpu", "meta")}


def _first_step(contents: Contents, namespaces: set[str], command: str) -> str:
    revive = f"bring it back as plain PyTorch with {command}"
    if namespaces & _XNNPACK_NAMESPACES:
        return f"It was optimized for phones, with layers that today's torch cannot load: {revive}"
    if contents.old_calls:
        return f"It calls {_listed(contents.old_calls)}, as only an older torch allows: {revive}"
    if contents.has_old_quantization:
        return f"Its quantized layers predate torch 1.6, so today's may reject them: {revive}"
    return (
        "Call `torchshim.compat.install()` before `torch.jit.load`, "
        f"or convert it for good with {command}"
    )


def _for_torchscript(contents: Contents) -> str:
    namespaces = {_namespace(name) for name in contents.custom_operators}
    if namespaces & _PHONE_GPU_NAMESPACES:
        return (
            "It was optimized for phones, with operators that desktop builds of torch may lack: "
            "save the original model again without `optimize_for_mobile`."
        )
    custom = {
        name for name in contents.custom_operators if _namespace(name) not in _XNNPACK_NAMESPACES
    }
    packages = sorted({_PACKAGES.get(name, name) for name in map(_namespace, custom)})
    imports = printable("".join(f" --import {name}" for name in packages[:_MOST_LISTED]))
    on_gpu = _accelerators(contents.tensor_devices)
    command = f"`torchshim decompile FILE OUT{imports}{' --device cpu' if on_gpu else ''}`"
    clauses = [_first_step(contents, namespaces, command)]
    if custom:
        clauses.append(
            f"before loading, import the package that registers "
            f"{_listed(custom)}, probably {_listed(packages)}"
        )
    if on_gpu:
        clauses.append(
            f'its tensors were saved on {_listed(on_gpu)}, so elsewhere pass `map_location="cpu"`'
        )
    if fixed := _accelerators(contents.devices | contents.other_devices):
        clauses.append(
            f"it names {_listed(fixed)} itself, which `map_location` does not change, "
            "so to run it elsewhere decompile it and replace any such device left in the code"
        )
    if contents.traced_in_training:
        clauses.append(
            "its code is fixed in training mode, so for inference trace the model again "
            "after `.eval()`"
        )
    elif contents.training:
        clauses.append("it was saved in training mode, so call `.eval()` for inference")
    return "; ".join(clauses) + "."


def _for_members(contents: Contents) -> str:
    damaged = [(name, member) for name, member in contents.members if member.damage]
    if damaged:
        name, member = damaged[0]
        what = printable(name) or "a file"
        return f"It holds {what}, which is damaged ({member.damage}): {kinds.FETCH_AGAIN}."
    names = {name for name, _ in contents.members if name}
    what = f"TorchScript ({_listed(names)})" if names else "TorchScript"
    return (
        f"It holds {what}: call `torchshim.compat.install()` in the program that loads it, "
        "or extract it and audit that file."
    )


def advice_for(contents: Contents) -> str:
    if contents.damage:
        return f"It is damaged ({contents.damage}): {kinds.FETCH_AGAIN}."
    if contents.limit:
        is_model = contents.kind not in (Kind.ZIP, Kind.TAR, Kind.GZIP, Kind.BZIP2, Kind.XZ)
        remedy = "check it by loading it" if is_model else "unpack it and audit the result"
        return f"It is past a limit of the audit, with {contents.limit}: if you trust it, {remedy}."
    if contents.members:
        return _for_members(contents)
    if contents.kind is Kind.TORCHSCRIPT:
        return _for_torchscript(contents)
    if contents.kind is Kind.FLATBUFFER and not contents.has_code:
        return "It holds only mobile bytecode: save the original model again as an archive."
    if contents.kind is Kind.PACKAGE and contents.has_code:
        return "It holds TorchScript: convert that for good with `torchshim decompile FILE OUT`."
    step = {
        Kind.OLD_TORCHSCRIPT: kinds.SAVE_WITH_OLD_TORCH,
        Kind.FLATBUFFER: kinds.CONVERT_FLATBUFFER,
        Kind.LFS_POINTER: kinds.FETCH_FROM_LFS,
    }.get(contents.kind)
    return f"It {contents.kind.value}: {step}, then audit the result." if step else ""


def advice_for_source(source: Source) -> str:
    clauses = []
    if source.uses:
        clauses.append(
            f"it uses {_listed({str(use['name']) for use in source.uses})}, which torch 2.16 "
            "removed: call `torchshim.compat.install()` before this code is imported or run, "
            "or take the same names from `torchshim.compat`"
        )
    if source.may_hide_uses:
        clauses.append(
            f"{source.problem}, so uses of removed functions may be missed: "
            "mend it, or audit it with the Python that runs it"
        )
    elif source.problem:
        clauses.append(f"{source.problem}, but a search of its text finds no removed function")
    sentence = "; ".join(clauses)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."
