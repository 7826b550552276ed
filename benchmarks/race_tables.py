"""The race's figures as tables. One with `values` is a contender's row, and one with a ratio is a goal's."""

from collections.abc import Sequence
from statistics import median

from benchmarks import goals
from benchmarks.figures import Figure
from benchmarks.tables import NOT_MEASURED, listing, sentence, table

SETTING = "setting"
"""The note that opens a platform's table. Its case is the platform."""
COLUMNS = {
    "reused": ("Tokens reused, %", 100),
    "first_token": ("Mean time to first token, ms", 1000),
    "throughput": ("Requests a second", 1),
    "cpu": ("CPU time for a request, ms", 1000),
}
"""By measure, its heading and its factor."""
HEADLINES = {
    goals.REUSE: "Tokens reused, against the best other connector",
    goals.FIRST_TOKEN: "Time to first token, against the best other connector",
    goals.THROUGHPUT: "Throughput, against the best other connector",
    goals.COLD_FIRST_TOKEN: "Time to first token when nothing repeats, against no connector",
}
CHART = "docs/reference/race.svg"


def rows_of(figures: Sequence[Figure], platform: str) -> list[Figure]:
    """Returns the contenders' rows on a platform."""
    return [each for each in figures if each.values and each.values["platform"] == platform]


def standings(figures: Sequence[Figure]) -> str:
    """One table for each platform, with a row for each workload and contender."""
    header = ["Workload", "Contender", *(title for title, _ in COLUMNS.values()), "Answers that differ"]
    parts = []
    for setting in (each for each in figures if each.work == SETTING):
        rows = [_row(each) for each in rows_of(figures, setting.case)]
        for row, before in reversed(list(zip(rows[1:], rows, strict=False))):
            row[0] = "" if row[0] == before[0] else row[0]
        parts.append(f"**{sentence(setting.case)}.** {setting.detail}\n\n{table([*header, 'Failure'], rows)}")
    return "\n".join(parts) or NOT_MEASURED


def _row(figure: Figure) -> list[str]:
    values = figure.values or {}
    names = [sentence(values["workload"]), figure.case]
    if "failure" in values:
        return [*names, *[""] * (len(COLUMNS) + 1), f"**Failed:** {values['failure']}"]
    cells = [_spread([value * factor for value in values[name]]) for name, (_, factor) in COLUMNS.items()]
    differing = {None: "not compared", 0: "0"}.get(values["differing"], f"**{values['differing']}**")
    return [*names, *cells, differing, ""]


def _spread(rounds: Sequence[float]) -> str:
    """The median, and the lowest and highest if they differ."""
    digits = 0 if max(rounds) >= 100 else 1 if max(rounds) >= 10 else 2
    middle, low, high = (f"{pick(rounds):.{digits}f}" for pick in (median, min, max))
    return "0" if not any(rounds) else middle if low == high else f"{middle} ({low}-{high})"


def ratios(figures: Sequence[Figure]) -> str:
    return listing(each for each in figures if not each.values and each.work != SETTING)


def headline(figures: Sequence[Figure]) -> str:
    """The README's chart, and the worst case of each measure beside its best."""
    rows = []
    for work, title in HEADLINES.items():
        if own := sorted((each.ratio, each.case) for each in figures if each.work == work and each.ratio):
            rows.append([title, *(f"{ratio:.2f}x ({case})" for ratio, case in (own[0], own[-1]))])
    chart = f"![Each contender's tokens reused and time to first token, by kind of traffic]({CHART})\n\n"
    return chart + table(["Above 1x, kvpool is the better", "Worst case", "Best case"], rows)
