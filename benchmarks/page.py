"""Writes the results into the docs: the chart, and each block from `<!-- figures: NAME -->` to its end."""

import itertools
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from benchmarks.models import DEFAULT_BLOCK_TOKENS

BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
STORES = {"local pool": "In this machine's memory", "Mooncake": "In Mooncake, over TCP"}
"""By the name of kvpool's store, where both it and the peer keep their KV in a comparison."""
GRIDS = {"in_memory": "local pool", "over_tcp": "Mooncake"}

Results = dict[str, dict[str, Any]]
"""By benchmark: its `figures`, the `machine` it ran on, its `seconds` and its peak `memory`."""


def read(path: Path) -> Results:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    return results


def figures_of(results: Results, *names: str) -> list[Figure]:
    return [Figure(**figure) for name in names for figure in results.get(name, {}).get("figures", ())]


def _table(header: list[str], rows: list[list[str]]) -> str:
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [[line[column].replace("|", "\\|") for column in used] for line in (header, *rows)]
    lines.insert(1, ["---"] * len(used))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else "Not measured yet.\n"


def _goal(figure: Figure) -> str:
    return "" if figure.goal is None else f"{figure.goal:.2g}{', **missed**' if figure.missed else ''}"


def _listing(figures: list[Figure]) -> str:
    rows = [[each.work, each.case, each.spread, _goal(each), each.detail] for each in figures]
    return _table(["Work", "Case", "Ratio", "Goal", "Measured"], rows)


def _comparison(results: Results, store: str) -> list[Figure]:
    """The hits and saves of one of `STORES` against the peer."""
    figures = figures_of(results, "connectors", "long_prompts")
    return [figure for figure in figures if figure.work.partition(", ")[2] == store]


def _marked(figure: Figure) -> list[str]:
    """The ratio, marked if it misses its goal, and the times."""
    return [figure.spread + (f" **below {figure.goal:g}**" if figure.missed else ""), figure.detail]


def _grid(figures: list[Figure]) -> str:
    """One row per case, with the ratio and the times of its hit and of its save."""
    rows: dict[str, list[str]] = defaultdict(list)
    for figure in figures:
        rows[figure.case] += _marked(figure)
    return _table(
        ["Case", "Hit", "Measured", "Save", "Measured"], [[case, *row] for case, row in rows.items()]
    )


def cells(figures: list[Figure]) -> str:
    """The worst cells of `no_pool`, and its grid. A cell's figures are ratios and then a note."""
    by_case, by_work = defaultdict(list), defaultdict(list)
    for figure in figures:
        by_case[figure.case].append(figure)
        if figure.ratio is not None:
            by_work[figure.work].append(figure)
    rows, remarks = [], []
    for case, (*ratios, last) in by_case.items():
        if ratios:
            rows.append([case, *(_marked(each)[0] for each in ratios), last.detail])
        else:
            remarks.append(f"\n{last.work.capitalize()}: {case}, because {last.detail}.\n")
    worst = []
    for work, own in by_work.items():
        lowest, met = min(own, key=lambda each: each.ratio or 0), sum(not each.missed for each in own)
        worst.append(
            [work.capitalize(), f"{met} of {len(own)}", _marked(lowest)[0], lowest.case, lowest.detail]
        )
    grid = _table(["Cell", *(work.capitalize() for work in by_work), "Hit"], rows)
    summary = _table(["Measure", "Cells that meet the goal", "Worst", "Cell", "Measured"], worst)
    return f"{summary}\n{grid}{''.join(remarks)}"


def _goals(results: Results) -> dict[tuple[str, str, float], list[Figure]]:
    goals = defaultdict(list)
    for name in results:
        for figure in figures_of(results, name):
            if figure.goal is not None and figure.ratio is not None:
                goals[name, figure.work, figure.goal].append(figure)
    return goals


def _span(figures: list[Figure]) -> str:
    ratios = sorted(figure.ratio or 0 for figure in figures)
    return " to ".join(
        dict.fromkeys(f"{ratio:.{2 if ratio < 10 else 0}f}" for ratio in (ratios[0], ratios[-1]))
    )


def _summary(results: Results) -> str:
    rows = []
    for (name, work, goal), figures in _goals(results).items():
        met = sum(not figure.missed for figure in figures)
        count = f"{met} of {len(figures)}"
        count = count if met == len(figures) else f"**{count}**"
        rows.append([f"`{name}`", work, f"{goal:.2g}", _span(figures), count])
    return _table(["Benchmark", "Work", "Goal", "Ratios", "Cases that meet it"], rows)


def _headline(results: Results) -> str:
    """The worst and the best case of each work, among those with vLLM's default block size."""
    default_block, rows = f", block {DEFAULT_BLOCK_TOKENS},", []
    for (store, pairing), work in itertools.product(STORES.items(), ("hit", "save")):
        figures = [each for each in _comparison(results, store) if each.work.startswith(work)]
        ranked = sorted((each.ratio, each.case) for each in figures if default_block in each.case)
        ends = [
            f"{ratio:.2f}x ({case.replace(default_block, ',')})" for ratio, case in ranked[:1] + ranked[-1:]
        ]
        rows.append([pairing, work.capitalize(), *(ends or ["Not measured yet"] * 2)])
    return _table(["Where the KV lies", "Work", "Worst case", "Best case"], rows)


def _run(results: Results) -> str:
    runs = results.values()
    machines = "; ".join(dict.fromkeys(run["machine"] for run in runs))
    minutes, memory = (
        sum(run["seconds"] for run in runs) / 60,
        max((run["memory"] for run in runs), default=0),
    )
    busy = ", ".join(f"`{name}`" for name, run in results.items() if run.get("busy"))
    warning = f"\n**The machine had other work, so do not rely on these:** {busy}.\n" if busy else ""
    return (
        f"Measured on {machines}. The run took {minutes:.1f} minutes and at most {memory / 2**30:.1f} GiB.\n"
        + warning
    )


def render(text: str, results: Results) -> str:
    def block(match: re.Match[str]) -> str:
        special = {"summary": _summary, "headline": _headline, "run": _run}
        if match[2] in special:
            body = special[match[2]](results)
        elif match[2] in GRIDS:
            body = _grid(_comparison(results, GRIDS[match[2]]))
        elif match[2] == "no_pool":
            body = cells(figures_of(results, match[2]))
        else:
            body = _listing(figures_of(results, match[2]))
        return f"{match[1]}\n{body}\n{match[3]}"

    return BLOCK.sub(block, text)


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    hits = [each for store in STORES for each in _comparison(results, store) if each.work.startswith("hit")]
    cases = list(dict.fromkeys(each.case for each in hits))
    canvas = Canvas((8, 1.5 + 0.32 * len(cases)), layout="constrained")
    axes = canvas.subplots()
    for (store, label), marker in zip(STORES.items(), "so", strict=True):
        if not (own := [each for each in hits if each.work == f"hit, {store}"]):
            continue
        ratios = [each.ratio or 0 for each in own]
        spread = [
            [r - e.low for r, e in zip(ratios, own, strict=True)],
            [e.high - r for r, e in zip(ratios, own, strict=True)],
        ]
        axes.errorbar(ratios, [cases.index(each.case) for each in own], xerr=spread, fmt=marker, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("Speed of a hit against vLLM's MooncakeStoreConnector, on a CPU")
    if hits:
        canvas.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvpool"}):
        canvas.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
