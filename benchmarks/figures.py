"""A figure is a ratio of two timings that were taken in turns, with its spread over the rounds."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")

RESULTS_VARIABLE = "KVPOOL_BENCHMARK_RESULTS"
"""Names a file to which each figure is appended, as a line of JSON."""


@dataclass(frozen=True)
class Figure:
    work: str
    case: str
    ratio: float | None
    """The median of the rounds' ratios. Above 1, kvpool is the faster. A note has none."""
    low: float = 0.0
    high: float = 0.0
    goal: float | None = None
    detail: str = ""
    values: dict[str, Any] | None = None
    """Further data, for a table or a chart of its own."""

    @property
    def missed(self) -> bool:
        return self.goal is not None and self.ratio is not None and self.ratio < self.goal

    @property
    def spread(self) -> str:
        digits = 2 if self.low < 10 else 1
        ratio, low, high = (f"{each or 0:.{digits}f}" for each in (self.ratio, self.low, self.high))
        return "" if self.ratio is None else ratio if low == high else f"{ratio} ({low}-{high})"

    def __str__(self) -> str:
        goal = "" if self.goal is None else f"goal {self.goal:.3g}{' MISSED' if self.missed else ''}"
        return f"{self.work:<38} {self.case:<36} {self.spread:<20} {goal:<17} {self.detail}"

    def publish(self) -> "Figure":
        print(self, flush=True)
        if path := os.environ.get(RESULTS_VARIABLE):
            fields = {name: value for name, value in asdict(self).items() if name != "values" or value}
            with open(path, "a") as results:
                print(json.dumps(fields), file=results)
        return self


def report(
    work: str, case: str, ours: Sequence[float], theirs: Sequence[float], goal: float | None = None
) -> Figure:
    """`ours` and `theirs` are seconds, round by round."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    detail = f"{duration(median(ours))} against {duration(median(theirs))}"
    return Figure(work, case, median(ratios), min(ratios), max(ratios), goal, detail).publish()


def within_limit(work: str, case: str, value: float, limit: float, detail: str = "") -> Figure:
    """A single measurement that should not pass a limit. The ratio is the limit over it."""
    ratio = limit / value
    return Figure(work, case, ratio, ratio, ratio, 1, detail or f"{value:.3g} against {limit:.3g}").publish()


def note(work: str, case: str, text: str) -> Figure:
    """A measurement that is no ratio."""
    return Figure(work, case, None, detail=text).publish()


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def in_turns(contenders: Sequence[T], rounds: int, warm_up: int = 1) -> Iterator[tuple[bool, int, T]]:
    """Each contender once a round, in rotating order: whether the round counts, its number, and who."""
    for number in range(warm_up + rounds):
        first = number % len(contenders)
        for contender in (*contenders[first:], *contenders[:first]):
            yield number >= warm_up, number, contender


def require(condition: object, problem: str) -> None:
    """A round that missed its hit or loaded a wrong byte ends the benchmark."""
    if not condition:
        raise RuntimeError(f"The measurement is void: {problem}.")
