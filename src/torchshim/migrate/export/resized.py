"""An example's tensor at another shape, with values that the model is likely to accept."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Drops or repeats slices. Repeated floats shrink, so that a mix-up of two slices shows.

    Integers repeat their last slice, because some of torch's kernels crash on unsorted offsets.
    """
    result = tensor
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old == new:
            continue
        index = torch.arange(new, device=tensor.device)
        if tensor.is_floating_point():
            factors = (0.9 ** (index // old)).to(tensor.dtype)
            factors = factors.view(-1, *[1] * (tensor.dim() - axis - 1))
            result = result.detach().index_select(axis, index % old) * factors
        else:
            result = result.detach().index_select(axis, index.clamp(max=old - 1))
    return result.requires_grad_(tensor.requires_grad)
