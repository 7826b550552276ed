"""Markdown tables of figures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.figures import Figure

NOT_MEASURED = "Not measured yet.\n"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column that is empty in every row is left out."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [[line[column].replace("|", "\\|") for column in used] for line in (header, *rows)]
    lines.insert(1, ["---"] * len(used))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else NOT_MEASURED


def listing(figures: Iterable[Figure]) -> str:
    """One row for each figure."""
    rows = [[sentence(each.work), each.case, each.spread, _goal(each), each.detail] for each in figures]
    return table(["Work", "Case", "Ratio", "Goal", "Measured"], rows)


def extremes(figures: Iterable[Figure]) -> str:
    """One row for each kind of work: how many cases meet their goal, and the worst beside the best."""
    by_work, rows = defaultdict(list), []
    for figure in figures:
        if figure.ratio is not None:
            by_work[figure.work].append(figure)
    for work, own in by_work.items():
        own.sort(key=margin)
        goals = " to ".join(dict.fromkeys(f"{pick(each.goal for each in own):.2g}" for pick in (min, max)))
        count = f"{sum(not each.missed for each in own)} of {len(own)}"
        ends = [f"{each.spread} for {each.case}: {each.detail}" for each in (own[0], own[-1])]
        met = f"**{count}**" if own[0].missed else count
        rows.append([sentence(work), goals, met, ends[0], ends[1] if len(own) > 1 else ""])
    return table(["Work", "Goal", "Met in", "Worst case", "Best case"], rows)


def margin(figure: Figure) -> float:
    """Returns the ratio as a multiple of its goal."""
    return (figure.ratio or 0) / (figure.goal or 1)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _goal(figure: Figure) -> str:
    return "" if figure.goal is None else f"{figure.goal:.2g}{', **missed**' if figure.missed else ''}"
