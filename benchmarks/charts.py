"""Draws the race's chart."""

from collections.abc import Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure
from benchmarks.race_tables import COLUMNS, SETTING, rows_of
from benchmarks.tables import NOT_MEASURED, sentence

MEASURES = {"reused": "Longer is better.", "first_token": "Shorter is better."}


def race(figures: Sequence[Figure]) -> Canvas:
    """The contenders on the first platform, with a panel for each measure and workload."""
    canvas = Canvas((11, 5.5), layout="constrained")
    if (platform := next((each.case for each in figures if each.work == SETTING), None)) is None:
        canvas.text(0.5, 0.5, NOT_MEASURED, ha="center")
        return canvas
    for measure, strip in zip(MEASURES, canvas.subfigures(len(MEASURES)), strict=True):
        rows = rows_of(figures, platform)
        workloads = list(dict.fromkeys(each.values["workload"] for each in rows))
        panels = strip.subplots(1, len(workloads), sharex=True, sharey=True, squeeze=False)[0]
        for workload, axes in zip(workloads, panels, strict=True):
            _panel(axes, [each for each in rows if each.values["workload"] == workload], measure)
            axes.set_title(sentence(workload), fontsize="medium")
        strip.suptitle(f"{COLUMNS[measure][0]}, on the {platform}. {MEASURES[measure]}", fontweight="bold")
    return canvas


def _panel(axes: Axes, rows: Sequence[Figure], measure: str) -> None:
    """A bar is a contender's median, and its whisker spans the rounds."""
    for place, row in enumerate(rows):
        if "failure" in row.values:
            axes.text(0, place, " failed", va="center")
            continue
        rounds = [COLUMNS[measure][1] * value for value in row.values[measure]]
        middle, colour = median(rounds), "C0" if row.values["contender"] == "kvpool" else "silver"
        axes.barh(place, middle, xerr=[[middle - min(rounds)], [max(rounds) - middle]], color=colour)
        axes.text(max(rounds), place, f" {middle:.0f}", va="center")
    axes.set_yticks(range(len(rows)), [each.case for each in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
