"""The one sentence that says what to do about a file."""

from __future__ import annotations

from collections.abc import Iterable

from torchshim._formats import kinds
from torchshim._formats.kinds import Kind
from torchshim._text import printable
from torchshim.migrate.audit.contents import Contents

_MOBILE_NAMESPACES = {"metal", "metal_prepack", "prepacked", "vulkan", "vulkan_prepack", "xnnpack"}
# Other packages register under their own name.
_PACKAGES = {"image": "torchvision", "video_reader": "torchvision"}
_MOST_LISTED = 3


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return printable(", ".join(names[:_MOST_LISTED])) + more


def _accelerators(devices: set[str]) -> set[str]:
    return {device for device in devices if device.partition(":")[0] not in ("cpu", "meta")}


def _for_torchscript(contents: Contents) -> str:
    namespaces = {name.partition("::")[0] for name in contents.custom_operators}
    if namespaces & _MOBILE_NAMESPACES:
        return (
            "It was optimized for phones, with operators that desktop builds of torch may lack: "
            "save the original model again without `optimize_for_mobile`."
        )
    packages = sorted({_PACKAGES.get(name, name) for name in namespaces})
    imports = printable("".join(f" --import {name}" for name in packages[:_MOST_LISTED]))
    on_gpu = _accelerators(contents.tensor_devices)
    clauses = [
        "Call `torchshim.compat.install()` before `torch.jit.load`, or convert it for good with "
        f"`torchshim decompile FILE OUT{imports}{' --device cpu' if on_gpu else ''}`"
    ]
    if namespaces:
        clauses.append(
            f"before loading, import the package that registers "
            f"{_listed(contents.custom_operators)}, probably {_listed(packages)}"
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
        return (
            f"It holds TorchScript, which {kinds.OPEN_PACKAGE} still loads: "
            "pass that module to `torchshim.decompile` to convert it for good."
        )
    step = {
        Kind.OLD_TORCHSCRIPT: kinds.SAVE_WITH_OLD_TORCH,
        Kind.FLATBUFFER: kinds.CONVERT_FLATBUFFER,
        Kind.LFS_POINTER: kinds.FETCH_FROM_LFS,
    }.get(contents.kind)
    return f"It {contents.kind.value}: {step}, then audit the result." if step else ""
