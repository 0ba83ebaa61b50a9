"""`torchshim ddp`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
import time
from pathlib import Path
from typing import Any

from torchshim.ddp.diagnosing.diagnosis import diagnose_job
from torchshim.ddp.diagnosing.jobs import sort_into_jobs
from torchshim.ddp.reading import read_with_progress
from torchshim.ddp.snapshot import Snapshot

_QUIET_SECONDS = 2
_LOG_INTERVAL_SECONDS = 5


def _read(paths: list[str]) -> list[Snapshot]:
    """Shows a bar on a terminal and a line now and then elsewhere, once the read takes a while."""
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Reading")
    due = time.monotonic() + _QUIET_SECONDS

    def show(done: int, total: int) -> None:
        nonlocal due
        bar.update(task, completed=done, total=total)
        if time.monotonic() >= due:
            due += _LOG_INTERVAL_SECONDS
            if bar.disable:
                print(f"torchshim: read {done / max(done, total):.0%}", file=sys.stderr)
            else:
                bar.start()

    try:
        return read_with_progress(paths, show)
    finally:
        bar.live.stop()


def _report(options: argparse.Namespace) -> int:
    from rich.console import Console

    from torchshim.ddp.diagnosing.report import as_json, print_report

    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: run `pip install matplotlib`")
    jobs = sort_into_jobs(_read(options.paths))
    diagnoses = [diagnose_job(job) for job in jobs if not options.latest or job.run == jobs[-1].run]
    if options.plot:
        from torchshim.ddp.diagnosing.plot import save_plot

        save_plot(diagnoses, options.plot)
    if options.json:
        print(json.dumps(as_json(diagnoses), indent=2))
    else:
        print_report(diagnoses, Console(highlight=False))
    severities = {finding.severity for diagnosis in diagnoses for finding in diagnosis.findings}
    return 1 if options.check and severities - {"info"} else 0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("ddp", help="say why a DDP job is slow or failed")
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="folders, JSON files or debug logs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    parser.add_argument("--check", action="store_true", help="exit 1 on a warning or an error")
    parser.add_argument(
        "--latest", action="store_true", help="leave out runs before the last restart"
    )
    parser.set_defaults(run=_report)
