"""Reads many source files on all cores, in processes because the parser holds the GIL.

`multiprocessing` does not fit: its workers either run the caller's script again, or are forks of
a process that may have threads.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from torchshim.migrate.audit.file_walk import File, open_file
from torchshim.migrate.audit.source.files import Source, read_source

_LEAST_BYTES_EACH = 4 * 2**20  # reading this much takes about as long as starting a worker
_MOST_WORKERS = 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import work; work()"


def work() -> None:
    # The collector would otherwise walk each syntax tree many times while it is built.
    gc.set_threshold(100_000)
    paths, largest_parsed = json.load(sys.stdin)
    sources = {}
    for path in paths:
        with contextlib.suppress(OSError), open_file(path) as file:
            if source := read_source(file, path, largest_parsed):
                sources[path] = vars(source)
    print(json.dumps(sources))


def _read_in_worker(files: list[File], largest_parsed: int) -> dict[str, Source]:
    # The current folder may be the one that is audited, so nothing is imported from there.
    folders = [path for path in sys.path if os.path.isabs(path) and path != os.getcwd()]
    command = [sys.executable, "-I", "-c", _PROGRAM, *folders]
    job = json.dumps([[file.path for file in files], largest_parsed]).encode()
    reply = subprocess.run(command, input=job, capture_output=True, check=True).stdout
    return {path: Source(**fields) for path, fields in json.loads(reply).items()}


def read_in_parallel(files: list[File], largest_parsed: int) -> dict[str, Source]:
    """Sources by path. The caller reads any that are absent: a small job's or a failed worker's."""
    worthwhile = sum(file.size for file in files) // _LEAST_BYTES_EACH
    count = min(len(os.sched_getaffinity(0)), worthwhile, len(files), _MOST_WORKERS)
    # In a program that embeds Python, the executable is that program.
    if count < 2 or not os.path.basename(sys.executable or "").startswith("python"):
        return {}
    files = sorted(files, key=lambda file: file.size)
    sources: dict[str, Source] = {}
    with ThreadPoolExecutor(count) as pool:
        jobs = [pool.submit(_read_in_worker, files[i::count], largest_parsed) for i in range(count)]
        for job in jobs:
            with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
                sources |= job.result()
    return sources
