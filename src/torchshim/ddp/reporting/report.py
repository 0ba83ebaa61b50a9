"""Diagnoses as terminal text and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchshim._common.text import printable
from torchshim.ddp.diagnosing.diagnosis import Diagnosis
from torchshim.ddp.diagnosing.findings import Summary, ms
from torchshim.ddp.diagnosing.timings import SHARES

_MAX_ROWS = 16
_MAX_FINDINGS = 20
_LEAST_SHARE = 0.01  # of a step, for a line to be listed
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}
_BETWEEN_STEPS = ("data", "optimizer", "evaluation", "other")


def title(diagnosis: Diagnosis, several_runs: bool) -> str:
    job, run = diagnosis.job, f", run {diagnosis.job.run}" if several_runs else ""
    ranks = f"{len(job.ranks):,} of {job.world_size:,} ranks"
    status = "" if diagnosis.status == "unknown" else f", {diagnosis.status}"
    steps = f"{len(diagnosis.timings.steps):,} timed steps"
    return printable(f"{job.model}{run}: {ranks}, {steps}{status}")


def slow_phases(diagnosis: Diagnosis) -> dict[int, str]:
    stragglers = (finding for finding in diagnosis.findings if finding.kind == "straggler")
    return {rank: str(finding.phase) for finding in stragglers for rank in finding.ranks}


def rank_means(diagnosis: Diagnosis) -> dict[int, dict[str, float]]:
    """After the warm-up, if the run got that far."""
    return diagnosis.timings.steady.rank_means or diagnosis.timings.rank_means


def _measured_shares(diagnosis: Diagnosis) -> list[str]:
    unseen = () if diagnosis.timings.is_timeline else _BETWEEN_STEPS[:-1]
    return [share for share in SHARES if share not in unseen]


def _table(diagnosis: Diagnosis, means: dict[int, dict[str, float]]) -> Table:
    slow, shares = slow_phases(diagnosis), _measured_shares(diagnosis)
    table = Table(
        box=box.SIMPLE_HEAD,
        caption="mean ms a step, after warm-up" + "; * is a straggler" * bool(slow),
        caption_justify="left",
        collapse_padding=True,
        pad_edge=False,
    )
    for heading in ("rank", *shares, "step"):
        table.add_column(heading, justify="right")

    def add(label: str, times: dict[str, float], style: str | None = None) -> None:
        cells = (*(times[share] for share in shares), sum(times.values()))
        table.add_row(label, *(f"{time:.1f}" for time in cells), style=style)

    # In a large job, the ranks that wait least are the ones that the others wait for.
    by_interest = sorted(means, key=lambda rank: (rank not in slow, means[rank]["wait"]))
    shown = len(means) if len(means) <= _MAX_ROWS else min(max(len(slow), 3), _MAX_ROWS - 1)
    for rank in sorted(by_interest[:shown]):
        add(f"{'*' * (rank in slow)}{rank}", means[rank], "yellow" if rank in slow else None)
    if rest := by_interest[shown:]:
        medians = {s: statistics.median(means[rank][s] for rank in rest) for s in SHARES}
        add(f"{len(rest):,} more", medians)
    return table


def _figures(diagnosis: Diagnosis, summary: Summary) -> list[str]:
    if summary.step_ms is None or summary.shares is None:
        return []
    mean, p50, p95 = (ms(summary.step_ms[name]) for name in ("mean", "p50", "p95"))
    micro_steps = f"; {summary.micro_steps} micro-steps each" * ((summary.micro_steps or 1) > 1)
    shares = (f"{share} {summary.shares[share]:.0%}" for share in _measured_shares(diagnosis))
    return [
        f"Step: mean {mean}, median {p50}, 95th percentile {p95}{micro_steps}",
        f"Time: {', '.join(shares)}",
    ]


def _print_lines(diagnosis: Diagnosis, step_ms: float, console: Console) -> None:
    lines = [line for line in diagnosis.costliest_lines if line.ms >= _LEAST_SHARE * step_ms]
    if lines:
        console.print(Text("Costliest lines, as a mean over the ranks and steps", "bold"))
        for line in lines:
            place = printable(f"{line.frame} ({', '.join(line.parts)})")
            console.print(
                Text(f"{ms(line.ms):>10} {line.ms / step_ms:4.0%}  {place}"), soft_wrap=True
            )
        console.print()


def _print_job(diagnosis: Diagnosis, console: Console, several_runs: bool) -> None:
    summary, findings = diagnosis.summary, diagnosis.findings
    console.print(Text(printable(summary.verdict), "bold"), soft_wrap=True)
    console.print()
    lines = [title(diagnosis, several_runs), *_figures(diagnosis, summary), diagnosis.comparison]
    for line in filter(None, lines):
        console.print(Text(line), soft_wrap=True)
    console.print(_table(diagnosis, means) if (means := rank_means(diagnosis)) else "No timings.")
    console.print()
    if summary.step_ms is not None:
        _print_lines(diagnosis, summary.step_ms["mean"], console)
    for finding in findings[:_MAX_FINDINGS]:
        console.print(Text(f"{finding.severity}: {finding.kind}", _STYLES[finding.severity]))
        # Long words are paths, which must stay in one piece to be clicked or copied.
        wrapped = textwrap.fill(
            printable(finding.message),
            console.width,
            initial_indent="  ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        console.print(Text(f"{wrapped}\n"), soft_wrap=True)
    if len(findings) > _MAX_FINDINGS:
        console.print(f"{len(findings) - _MAX_FINDINGS} more findings are in --json.\n")
    if not findings:
        has_shared = any(cause.finding.severity != "info" for cause in diagnosis.repeated)
        console.print(f"No findings{' of its own' * has_shared}.\n")


def print_report(diagnoses: Sequence[Diagnosis], console: Console) -> None:
    several_runs = len({diagnosis.job.run for diagnosis in diagnoses}) > 1
    for diagnosis in diagnoses:
        _print_job(diagnosis, console, several_runs)
    console.print(Text("What these records cannot show", "bold"))
    for note in dict.fromkeys(note for diagnosis in diagnoses for note in diagnosis.blind_spots):
        console.print(Text(f"- {printable(note)}"), soft_wrap=True)


def _rank_as_json(rank: int, times: dict[str, float]) -> dict[str, float]:
    with_input = {"input": sum(times[share] for share in _BETWEEN_STEPS), **times}
    return {"rank": rank, **{f"{name}_ms": round(time, 3) for name, time in with_input.items()}}


def as_json(diagnoses: Sequence[Diagnosis]) -> dict[str, Any]:
    return {
        "findings": [dataclasses.asdict(f) for diagnosis in diagnoses for f in diagnosis.findings],
        "jobs": [
            {
                **dataclasses.asdict(diagnosis.summary),
                "comparison": diagnosis.comparison,
                "sampled_steps": len(diagnosis.timings.steps),
                "ranks": [_rank_as_json(*entry) for entry in rank_means(diagnosis).items()],
                "lines": [
                    {**line.frame._asdict(), "parts": line.parts, "ms": round(line.ms, 3)}
                    for line in diagnosis.costliest_lines
                ],
                "cannot_show": diagnosis.blind_spots,
            }
            for diagnosis in diagnoses
        ],
    }
