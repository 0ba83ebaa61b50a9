"""Finds the silero-vad archive, and hides the deprecation warnings of torch's Python JIT."""

import importlib.util
import warnings
from pathlib import Path

warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")

SILERO = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit"
