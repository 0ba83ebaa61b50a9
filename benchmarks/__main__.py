"""Runs the named benchmarks, or all: python -m benchmarks [NAME ...]"""

import importlib
import os
import sys

NAMES = [
    "properties",
    "calls",
    "startup",
    "tracing",
    "audit",
    "decompile",
    "decompile_growth",
    "decompile_memory",
    "export",
    "serving",
    "loader",
    "dataloader",
    "native_datasets",
    "native_in_a_loop",
    "resume",
    "frameworks",
    "loader_shapes",
    "loader_jpeg",
    "ddp",
    "ddp_gpu",
    "ddp_report",
    "ddp_gains",
    "ddp_healthy",
    "build",
    "compilers",
]

if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"no benchmark {name!r}: choose from {', '.join(NAMES)}")
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"## {name}\n\n{benchmark.__doc__}\n", flush=True)
        benchmark.main()
