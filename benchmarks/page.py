"""Writes the results into the docs: each block from `<!-- figures: NAME -->` to its end.

A block that names benchmarks gets the worst and best case of each of their works. One that begins with
`notes` gets their measurements that are no ratios. The other names are in `SPECIAL_BLOCKS`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import race_tables
from benchmarks.figures import Figure
from benchmarks.goals import GOALS, Goal
from benchmarks.tables import extremes, listing, margin, table

BLOCK = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Results = dict[str, dict[str, Any]]
"""By benchmark: its `figures`, the `machine` it ran on, its `seconds` and its peak `memory`."""


def read(path: Path) -> Results:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    return results


def figures_of(results: Results, *names: str) -> list[Figure]:
    return [Figure(**figure) for name in names for figure in results.get(name, {}).get("figures", ())]


def _verdict(goal: Goal, results: Results) -> list[str]:
    """Whether the goal is met, its ratios, its worst case, and the cause of a miss."""
    figures = figures_of(results, *goal.benchmarks)
    figures = [each for each in figures if each.work in goal.works and each.ratio is not None]
    if not figures:
        return ["not measured yet", "", "", ""]
    ratios = " to ".join(dict.fromkeys(f"{pick(each.ratio for each in figures):.2f}" for pick in (min, max)))
    worst, missed = min(figures, key=margin), sum(each.missed for each in figures)
    case = f"{worst.work.partition(',')[0]}: {worst.case}" if len(goal.works) > 1 else worst.case
    if not missed:
        return ["met", ratios, case, ""]
    return [f"**missed** in {missed} of {len(figures)} cases", ratios, case, goal.cause or "It is not known."]


def _goals(results: Results) -> str:
    rows = [[goal.title, goal.target, *_verdict(goal, results)] for goal in GOALS]
    return table(["Work", "Goal", "Result", "Ratios", "Worst case", "Cause of the miss"], rows)


def _runs(results: Results) -> str:
    """Which benchmarks ran on which machine, and how long they took."""
    rows = []
    for machine in dict.fromkeys(run["machine"] for run in results.values()):
        runs = {name: run for name, run in results.items() if run["machine"] == machine}
        minutes = sum(run["seconds"] for run in runs.values()) / 60
        memory = max(run["memory"] for run in runs.values()) / 2**30
        rows.append([machine, ", ".join(map("`{}`".format, runs)), f"{minutes:.0f}", f"{memory:.1f} GiB"])
    busy = ", ".join(f"`{name}`" for name, run in results.items() if run.get("busy"))
    warning = f"\n**The machine had other work, so do not rely on the times of:** {busy}.\n" if busy else ""
    return table(["Machine", "Benchmarks", "Minutes", "Most memory"], rows) + warning


SPECIAL_BLOCKS: dict[str, Callable[[Results], str]] = {
    "goals": _goals,
    "runs": _runs,
    "headline": lambda results: race_tables.headline(figures_of(results, "race")),
    "race": lambda results: race_tables.standings(figures_of(results, "race")),
    "race ratios": lambda results: race_tables.ratios(figures_of(results, "race")),
}


def render(text: str, results: Results) -> str:
    def block(match: re.Match[str]) -> str:
        names = match[2].split()
        if special := SPECIAL_BLOCKS.get(match[2]):
            body = special(results)
        elif names[0] == "notes":
            body = listing(each for each in figures_of(results, *names[1:]) if each.ratio is None)
        else:
            body = extremes(figures_of(results, *names))
        return f"{match[1]}\n{body}\n{match[3]}"

    return BLOCK.sub(block, text)
