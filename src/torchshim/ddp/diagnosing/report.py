"""Diagnoses as terminal text and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from torchshim._text import printable
from torchshim.ddp.diagnosing.diagnosis import Diagnosis
from torchshim.ddp.diagnosing.timings import PHASES

_MAX_ROWS = 16
_MAX_FINDINGS = 20
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def title(diagnosis: Diagnosis, several_runs: bool) -> str:
    job, run = diagnosis.job, f", run {diagnosis.job.run}" if several_runs else ""
    ranks = f"{len(job.ranks):,} of {job.world_size:,} ranks"
    return printable(f"{job.model}{run}: {ranks}, {len(diagnosis.timings.steps):,} sampled steps")


def slow_phases(diagnosis: Diagnosis) -> dict[int, str]:
    return {rank: f.phase for f in diagnosis.findings if f.phase for rank in f.ranks}


def _table(diagnosis: Diagnosis, means: dict[int, dict[str, float]]) -> Table:
    slow = slow_phases(diagnosis)
    table = Table(
        box=box.SIMPLE_HEAD, caption="mean ms a step, after warm-up", caption_justify="left"
    )
    for heading in ("rank", *PHASES, "step"):
        table.add_column(heading, justify="right")
    table.add_column("")

    def add(label: str, times: dict[str, float], remark: str = "") -> None:
        cells = (f"{ms:.1f}" for ms in (*times.values(), sum(times.values())))
        table.add_row(label, *cells, remark, style="yellow" if remark else None)

    # In a large job, the ranks that wait least are the ones that the others wait for.
    by_interest = sorted(means, key=lambda rank: (rank not in slow, means[rank]["wait"]))
    shown = len(means) if len(means) <= _MAX_ROWS else min(max(len(slow), 3), _MAX_ROWS - 1)
    for rank in sorted(by_interest[:shown]):
        add(str(rank), means[rank], f"slow {slow[rank]}" if rank in slow else "")
    if rest := by_interest[shown:]:
        medians = {
            phase: statistics.median(means[rank][phase] for rank in rest) for phase in PHASES
        }
        add(f"median of {len(rest):,} more", medians)
    return table


def print_report(diagnoses: Sequence[Diagnosis], console: Console) -> None:
    several_runs = len({diagnosis.job.run for diagnosis in diagnoses}) > 1
    for diagnosis in diagnoses:
        console.print(Text(title(diagnosis, several_runs), "bold"))
        means = diagnosis.timings.means()
        console.print(_table(diagnosis, means) if means else "No timings.")
        console.print()
        for finding in diagnosis.findings[:_MAX_FINDINGS]:
            console.print(Text(f"{finding.severity}: {finding.kind}", _STYLES[finding.severity]))
            console.print(Padding(Text(printable(finding.message)), (0, 0, 1, 2), expand=False))
        if len(diagnosis.findings) > _MAX_FINDINGS:
            console.print(
                f"{len(diagnosis.findings) - _MAX_FINDINGS} more findings are in --json.\n"
            )
        if not diagnosis.findings:
            console.print("No findings.\n")
    console.print(Text("What these records cannot show", "bold"))
    for note in dict.fromkeys(note for diagnosis in diagnoses for note in diagnosis.blind_spots):
        console.print(Text(f"- {note}"))


def as_json(diagnoses: Sequence[Diagnosis]) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(f) for diagnosis in diagnoses for f in diagnosis.findings],
        "jobs": [
            {
                "run": diagnosis.job.run,
                "model": diagnosis.job.model,
                "world_size": diagnosis.job.world_size,
                "sampled_steps": len(diagnosis.timings.steps),
                "ranks": [
                    {"rank": rank, **{f"{phase}_ms": round(ms, 3) for phase, ms in times.items()}}
                    for rank, times in diagnosis.timings.means().items()
                ],
                "cannot_show": diagnosis.blind_spots,
            }
            for diagnosis in diagnoses
        ],
    }
