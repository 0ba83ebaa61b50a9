"""`torchshim ddp`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchshim._common.text import printable
from torchshim.ddp.diagnosing.diagnose import TOLERANCE
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.runs import sort_into_jobs
from torchshim.ddp.reading import NoRecords, records_in

if TYPE_CHECKING:
    from torchshim.ddp.diagnosing.diagnosis import Diagnosis

_QUIET_SECONDS = 2
_LOG_INTERVAL_SECONDS = 5
_WATCH_SECONDS = 2
_WATCH_PAUSE_MULTIPLE = 4  # pause this many times the time of a read, to spare the CPU


@contextlib.contextmanager
def _showing_progress() -> Iterator[Callable[[int, int], None]]:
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
        yield show
    finally:
        bar.live.stop()


def _jobs(paths: list[str], only_latest: bool) -> list[Job]:
    with _showing_progress() as show:
        jobs = sort_into_jobs(records_in(paths, show, thinned=True))
    return [job for job in jobs if not only_latest or job.run == jobs[-1].run]


def _watch(options: argparse.Namespace) -> list[Job]:
    """Prints each job's verdict as the newest run goes on, until its processes end or Ctrl-C."""
    from torchshim.ddp.diagnosing.diagnosis import examine
    from torchshim.ddp.reporting.report import title

    stream = sys.stderr if options.json else sys.stdout
    diagnoses: list[Diagnosis] = []
    shown: list[str] | None = None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            started = time.monotonic()
            with contextlib.suppress(FileNotFoundError, NoRecords):
                diagnoses = examine(_jobs(options.paths, options.latest))
            newest = [d for d in diagnoses if d.job.run == diagnoses[-1].job.run]
            lines = [f"{title(d, False)}. {printable(d.summary.verdict)}" for d in newest]
            # If the records do not show whether the job runs, keep watching while the verdict
            # changes.
            goes_on = (d.is_alive or (d.status == "unknown" and lines != shown) for d in newest)
            if newest and not any(goes_on):
                break
            if lines != shown:
                for line in lines or [f"Waiting for records in {printable(options.paths[0])}"]:
                    print(time.strftime("%H:%M:%S"), line, file=stream, flush=True)
            shown = lines
            time.sleep(max(_WATCH_SECONDS, _WATCH_PAUSE_MULTIPLE * (time.monotonic() - started)))
    print(file=stream)
    return [diagnosis.job for diagnosis in diagnoses] or _jobs(options.paths, options.latest)


def _report(options: argparse.Namespace) -> int:
    from rich.console import Console

    from torchshim.ddp.diagnosing.baselines import checked_tolerance
    from torchshim.ddp.diagnosing.diagnosis import examine
    from torchshim.ddp.reporting.report import as_json, print_report
    from torchshim.ddp.reporting.trace_events import MAX_RANK_STEPS, save_trace

    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: run `pip install matplotlib`")
    if options.tolerance is not None and options.baseline is None:
        raise ValueError("--tolerance needs a --baseline to compare with")
    tolerance = TOLERANCE if options.tolerance is None else options.tolerance
    checked_tolerance("--tolerance", tolerance)
    baseline = None if options.baseline is None else _jobs([options.baseline], False)
    jobs = _watch(options) if options.watch else _jobs(options.paths, options.latest)
    diagnoses = examine(jobs, baseline, tolerance)
    if options.plot:
        from torchshim.ddp.reporting.plot import save_plot

        save_plot(diagnoses, options.plot)
    if options.trace and not save_trace(diagnoses, options.trace):
        message = f"the trace holds only the last steps, {MAX_RANK_STEPS:,} over all ranks"
        print(f"torchshim: {message}", file=sys.stderr)
    if options.json:
        print(json.dumps(as_json(diagnoses), indent=2))
    else:
        print_report(diagnoses, Console(highlight=False))
    if options.check and not any(diagnosis.summary.step_ms for diagnosis in diagnoses):
        print("torchshim: the speed was not checked: there is no step time", file=sys.stderr)
    severities = {finding.severity for diagnosis in diagnoses for finding in diagnosis.findings}
    return 1 if options.check and severities - {"info"} else 0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("ddp", help="say why a training job is slow or stuck")
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="folders, JSON files or debug logs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="also write a timeline for Perfetto"
    )
    parser.add_argument("--check", action="store_true", help="exit 1 on a warning or an error")
    parser.add_argument(
        "--latest", action="store_true", help="leave out runs before the last restart"
    )
    parser.add_argument("--baseline", metavar="PATH", help="an earlier run to compare with")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="FRACTION",
        help=f"how much slower than the baseline a step may be (default: {TOLERANCE})",
    )
    parser.add_argument("--watch", action="store_true", help="follow a running job to its end")
    parser.set_defaults(run=_report)
