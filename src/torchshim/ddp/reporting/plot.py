"""The shares of the wall clock for each rank, and step time over the run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchshim._files import replacing
from torchshim.ddp.diagnosing.examination import Diagnosis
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


def _draw_steps(axes: Axes, diagnosis: Diagnosis) -> None:
    timings, steady = diagnosis.timings, diagnosis.timings.steady
    marker = "." if len(timings.steps) <= 100 else ""
    axes.plot(timings.steps, timings.step_ms, "k", marker=marker, linewidth=1, label="step time")
    if len(steady.steps):
        axes.axhline(steady.mean_step_ms, color="#d55e00", linewidth=1, label="mean after warm-up")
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
    figure = Figure(figsize=(11, 3.8 * len(timed)), layout="constrained")
    several_runs = len({diagnosis.job.run for diagnosis in timed}) > 1
    for diagnosis, row in zip(
        timed, figure.subfigures(len(timed), squeeze=False).flat, strict=True
    ):
        row.suptitle(title(diagnosis, several_runs), parse_math=False)
        for axes, draw in zip(row.subplots(1, 2), (_draw_shares, _draw_steps), strict=True):
            draw(axes, diagnosis)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend(
                loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize=9
            )
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=100)
