"""Running two programs on the same random numbers, without disturbing anybody else's."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's, NumPy's and Python's global generators, and restores them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # torch.manual_seed would also queue a seed for GPUs that are not in use yet.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    states = [generator.get_state() for generator in generators]
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
