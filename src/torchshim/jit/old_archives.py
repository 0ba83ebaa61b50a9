"""Explains the errors of archives that only an older torch runs."""

from __future__ import annotations

import re

from torchshim._common.text import printable
from torchshim.errors import TorchError

REMOVED_OPERATORS = frozenset(
    "cholesky eig fft ifft irfft lstsq matrix_rank qr rfft solve symeig".split()  # noqa: SIM905
)
"""The operators that torch has removed, and that `migrate/revival/` can replace."""

DECOMPILE = "`torchshim decompile FILE OUT` brings it back as plain PyTorch"

_REJECTED_ARGUMENTS = re.compile(
    "stft requires the return_complex parameter|istft requires a complex-valued input"
)
_PLACE = re.compile(r'File "([^"\n]+)", line (\d+)|^(.+\.py)\((\d+)\): ', re.MULTILINE)
_GPU_BACKENDS = {"vulkan": "Vulkan", "metal": "Metal"}


def place_in(message: str) -> str:
    """The first line of code that a message of libtorch names, as " at FILE:LINE", or ""."""
    place = _PLACE.search(message)
    return printable(f" at {place[1] or place[3]}:{place[2] or place[4]}") if place else ""


def explain_old_archive(missing: str, message: str) -> str | None:
    """The cause and remedy if the archive needs an older torch, or else None.

    `missing` is the operator or class that libtorch's message calls unknown, or "".
    """
    namespace = re.split(r"::|\.", missing)[0]
    if namespace in ("xnnpack", "prepacked"):
        return (
            "comes from optimize_for_mobile, and this torch lacks its XNNPACK layers "
            f"({missing}): {DECOMPILE}"
        )
    if backend := _GPU_BACKENDS.get(namespace.removesuffix("_prepack")):
        return (
            f"was optimized for a phone's GPU with {backend} ({missing}), which neither this torch "
            "nor `torchshim decompile` can read: use the model from before optimize_for_mobile, "
            "or one that was optimized with backend='CPU'"
        )
    if namespace == "aten" and missing.removeprefix("aten::") in REMOVED_OPERATORS:
        return f"calls {missing}{place_in(message)}, which torch has removed: {DECOMPILE}"
    if re.search(r"Expected a value of type '[\w.]+PackedParamsBase.* found type 'Tensor", message):
        return f"has quantized layers from before torch 1.6, which this torch rejects: {DECOMPILE}"
    return None


def point_to_decompile(error: TorchError) -> None:
    """Adds the remedy to the error of a call that torch 1.x would have accepted."""
    message = str(error).rstrip()
    if _REJECTED_ARGUMENTS.search(message.rpartition("\n")[2]) and DECOMPILE not in message:
        error.args = (f"{message} Torch 1.x accepted this call: {DECOMPILE}.",)
