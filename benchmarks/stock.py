"""The peers from torch's Python JIT, which is public up to torch 2.15."""

import importlib.util
import warnings
from pathlib import Path

warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")

SILERO = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit"
