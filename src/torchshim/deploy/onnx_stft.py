"""The short-time Fourier transform as a convolution.

Where the frame's length is no power of two, as the usual 400 is not, ONNX Runtime's own transform
loses three digits.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

OPERATORS = (torch.ops.aten.stft.default, torch.ops.aten.stft.center)


def needs_convolution(x: Tensor, n_fft: Any, window: Tensor | None = None, **_: Any) -> bool:
    is_real = x.dtype == torch.float32 and (window is None or window.dtype == x.dtype)
    return is_real and isinstance(n_fft, int) and n_fft.bit_count() > 1


def stft(x: Tensor, n_fft: int, **options: Any) -> Tensor:
    """`options` are the operator's other arguments, by their names in its schema."""
    window, width = options.get("window"), options.get("win_length") or n_fft
    window = x.new_ones(width) if window is None else window
    margins = (n_fft - width) // 2, (n_fft - width + 1) // 2
    signal = x.reshape(-1, 1, x.shape[-1])
    if options.get("center"):
        signal = F.pad(signal, (n_fft // 2,) * 2, options["pad_mode"])
    elif options.get("align_to_window"):
        signal = F.pad(signal, (margins[0],) * 2)
    steps = torch.arange(n_fft, device=x.device)
    bins = steps if options.get("onesided") is False else steps[: n_fft // 2 + 1]
    angles = (bins[:, None] * steps % n_fft).float() * (-2 * math.pi / n_fft)
    scale = n_fft**-0.5 if options.get("normalized") else 1.0
    basis = torch.cat([angles.cos(), angles.sin()]) * (F.pad(window, margins) * scale)
    sums = F.conv1d(signal, basis[:, None], stride=options.get("hop_length") or n_fft // 4)
    parts = (sums if x.dim() == 2 else sums[0]).chunk(2, -2)
    return torch.complex(*parts) if options.get("return_complex") else torch.stack(parts, -1)
