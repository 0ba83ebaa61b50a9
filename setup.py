"""The two abi3 extensions, which pyproject.toml cannot describe. Neither links torch."""

import sys
from pathlib import Path

from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(f"torchshim runs only on Linux, not on {sys.platform}: use a container or WSL.")

bridge = Path("csrc/bridge")
setup(
    cffi_modules=["build_ffi.py:builder"],
    ext_modules=[
        Extension(
            "torchshim._native._bridge",
            sources=sorted(map(str, bridge.glob("*.c"))),
            depends=[str(bridge / "bridge.h"), "csrc/torchshim.h"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=["-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
