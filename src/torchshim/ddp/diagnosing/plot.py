"""Time by phase for each rank, and step time over the run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchshim._files import replacing
from torchshim.ddp.diagnosing.diagnosis import Diagnosis
from torchshim.ddp.diagnosing.report import slow_phases, title
from torchshim.ddp.diagnosing.timings import PHASES, ignoring_gaps

_COLOURS = {"input": "#e69f00", "forward": "#0072b2", "backward": "#009e73", "wait": "#cccccc"}
_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MAX_JOBS = 6
_MAX_BARS = 64
_MAX_MARKED = 4


def _draw_phases(axes: Axes, diagnosis: Diagnosis) -> None:
    means, slow = diagnosis.timings.means(), slow_phases(diagnosis)
    ranks, top = np.array(list(means)), np.zeros(len(means))
    for phase in PHASES:
        bottom, top = top, top + [times[phase] for times in means.values()]
        if len(ranks) <= _MAX_BARS:
            axes.bar(ranks, top - bottom, bottom=bottom, color=_COLOURS[phase], label=phase)
        else:
            axes.fill_between(
                ranks, bottom, top, step="mid", color=_COLOURS[phase], label=phase, linewidth=0
            )
    if slow:
        marked = np.isin(ranks, list(slow))
        axes.plot(
            ranks[marked], top[marked] + top.max() / 25, "v", color="#d55e00", label="straggler"
        )
    axes.set(xlabel="rank", ylabel="mean ms a step")


def _draw_steps(axes: Axes, diagnosis: Diagnosis) -> None:
    timings = diagnosis.timings
    step = ignoring_gaps(np.nanmedian, timings.total, 0)
    marker = "." if len(step) <= 100 else ""
    axes.plot(timings.steps, step, color="black", marker=marker, linewidth=1, label="whole step")
    for rank, phase in list(slow_phases(diagnosis).items())[:_MAX_MARKED]:
        times = getattr(timings, phase)[timings.ranks.index(rank)]
        axes.plot(
            timings.steps, times, color=_COLOURS[phase], linewidth=1, label=f"rank {rank} {phase}"
        )
    # Warm-up steps can be a hundred times slower, and would flatten the rest.
    ceiling = 1.5 * step[timings.steady].max() if timings.steady.any() else None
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
        for axes, draw in zip(row.subplots(1, 2), (_draw_phases, _draw_steps), strict=True):
            draw(axes, diagnosis)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend(
                loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False, fontsize=9
            )
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=100)
