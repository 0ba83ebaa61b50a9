"""The verdict, the shares of the wall clock for each rank, and step time over the run."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchshim._common.atomic_files import replacing
from torchshim._common.text import printable
from torchshim.ddp.diagnosing.analyses.spikes import Spike, spikes
from torchshim.ddp.diagnosing.diagnosis import Diagnosis
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.timings import SHARES
from torchshim.ddp.reporting.report import rank_means, slow_phases, title

_COLOURS = {
    "data": "#e69f00",
    "forward": "#0072b2",
    "backward": "#009e73",
    "wait": "#cccccc",
    "optimizer": "#cc79a7",
    "evaluation": "#56b4e9",
    "other": "#f0e442",
}
_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MAX_JOBS = 6
_MAX_BARS = 64
_SPIKE_STYLES = (
    ("#d55e00", "o"),
    ("#0072b2", "s"),
    ("#009e73", "D"),
    ("#cc79a7", "^"),
    ("#e69f00", "P"),
)
_MAX_LABELS = 16
_TITLE_WIDTH = 125
_FOLDERS = re.compile(r"(?<= )/\S*/(?=[^/\s]+:\d)")


def _literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


def _draw_shares(axes: Axes, diagnosis: Diagnosis) -> None:
    means, slow = rank_means(diagnosis), slow_phases(diagnosis)
    ranks, top = np.array(list(means)), np.zeros(len(means))
    for share in SHARES:
        heights = [100 * times[share] / (sum(times.values()) or 1) for times in means.values()]
        bottom, top = top, top + heights
        if len(ranks) <= _MAX_BARS:
            axes.bar(ranks, heights, bottom=bottom, color=_COLOURS[share], label=share)
        else:
            axes.fill_between(
                ranks, bottom, top, step="mid", color=_COLOURS[share], label=share, linewidth=0
            )
    if slow:
        axes.plot(list(slow), [104] * len(slow), "v", color="#d55e00", label="straggler")
    axes.set(xlabel="rank", ylabel="% of the wall clock", ylim=(0, 108))


def _draw_spikes(axes: Axes, diagnosis: Diagnosis) -> None:
    """Each marker style stands for a source line, and the ranks are written beside the markers."""
    found, by_place = spikes(diagnosis.job, diagnosis.timings.steady), collections.defaultdict(list)

    def who(own: list[Spike]) -> str:
        ranks = {rank for spike in own for rank in spike.ranks}
        is_all = len(ranks) > 1 and all(len(s.ranks) == len(diagnosis.timings.ranks) for s in own)
        return "all ranks" if is_all else name_ranks(ranks)

    for spike in found:
        line = spike.line
        place = f"{Path(line.file).name}:{line.line} in {line.function}" if line else spike.part
        by_place[place].append(spike)
    for number, (place, own) in enumerate(by_place.items()):
        colour, marker = _SPIKE_STYLES[number % len(_SPIKE_STYLES)]
        label = _literal(f"{who(own)}: {place}") if number < 2 * len(_SPIKE_STYLES) else None
        fill = colour if number < len(_SPIKE_STYLES) else "white"
        steps, times = [spike.step for spike in own], [spike.ms for spike in own]
        axes.plot(steps, times, marker, color=colour, markerfacecolor=fill, label=label)
    for spike in found[:_MAX_LABELS]:
        at = spike.step, spike.ms
        axes.annotate(who([spike]), at, (0, 6), textcoords="offset points", ha="center", fontsize=7)


def _draw_steps(axes: Axes, diagnosis: Diagnosis) -> None:
    timings, steady = diagnosis.timings, diagnosis.timings.steady
    marker = "." if len(timings.steps) <= 100 else ""
    axes.plot(timings.steps, timings.step_ms, "k", marker=marker, linewidth=1, label="step time")
    if len(steady.steps):
        axes.axhline(steady.mean_step_ms, color="grey", linewidth=1, label="mean after warm-up")
    _draw_spikes(axes, diagnosis)
    # Warm-up steps can be a hundred times slower, and would flatten the rest.
    ceiling = 1.2 * steady.step_ms.max() if steady.step_ms.any() else None
    axes.set(xlabel="step", ylabel="ms", ylim=(0, ceiling))


def save_plot(diagnoses: Sequence[Diagnosis], path: Path) -> None:
    """Draws the latest jobs that have timings, in the format of the file's suffix."""
    kind = path.suffix[1:].lower() or "png"
    if kind not in _FORMATS:
        raise ValueError(f"cannot draw a {path.suffix} file: use one of {', '.join(_FORMATS)}")
    timed = [diagnosis for diagnosis in diagnoses if diagnosis.timings.ranks][-_MAX_JOBS:]
    if not timed:
        raise ValueError("there is nothing to plot: these records hold no timings")
    figure = Figure(figsize=(11, 4.6 * len(timed)), layout="constrained")
    several_runs = len({diagnosis.job.run for diagnosis in timed}) > 1
    for diagnosis, row in zip(
        timed, figure.subfigures(len(timed), squeeze=False).flat, strict=True
    ):
        verdict = textwrap.fill(_FOLDERS.sub("", _literal(diagnosis.summary.verdict)), _TITLE_WIDTH)
        row.suptitle(verdict, fontsize=10, fontweight="bold")
        row.supxlabel(_literal(title(diagnosis, several_runs)), fontsize=9)
        panels = (_draw_shares, 4), (_draw_steps, 2)
        for axes, (draw, columns) in zip(row.subplots(1, 2), panels, strict=True):
            draw(axes, diagnosis)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend(
                loc="lower center",
                bbox_to_anchor=(0.5, 1),
                ncols=columns,
                frameon=False,
                fontsize=8,
            )
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=100)
