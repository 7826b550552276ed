"""Draws the race's chart."""

from collections.abc import Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure
from benchmarks.race_tables import SETTING, rows_of
from benchmarks.tables import NOT_MEASURED, sentence


def race(figures: Sequence[Figure]) -> Canvas:
    """Each contender's time to first token on the first platform, with one panel for each workload."""
    canvas = Canvas((11, 3), layout="constrained")
    if (platform := next((each.case for each in figures if each.work == SETTING), None)) is None:
        canvas.text(0.5, 0.5, NOT_MEASURED, ha="center")
        return canvas
    rows = rows_of(figures, platform)
    workloads = list(dict.fromkeys(each.values["workload"] for each in rows))
    panels = canvas.subplots(1, len(workloads), sharex=True, sharey=True, squeeze=False)[0]
    for workload, axes in zip(workloads, panels, strict=True):
        own = [each for each in rows if each.values["workload"] == workload]
        for place, row in enumerate(own):
            _bar(axes, place, row)
        axes.set_title(sentence(workload))
        axes.set_yticks(range(len(own)), [each.case for each in own])
        axes.set_ylim(len(own) - 0.5, -0.5)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.supxlabel(
        f"Mean time to first token in ms, on the {platform}. Shorter is better. Whiskers span the rounds.",
        fontsize="medium",
    )
    return canvas


def _bar(axes: Axes, place: int, row: Figure) -> None:
    if "failure" in row.values:
        axes.text(0, place, " failed", va="center")
        return
    times = [1000 * seconds for seconds in row.values["first_token"]]
    middle, colour = median(times), "C0" if row.values["contender"] == "kvpool" else "silver"
    axes.barh(place, middle, xerr=[[middle - min(times)], [max(times) - middle]], color=colour)
    axes.text(max(times), place, f" {middle:.0f}", va="center")
