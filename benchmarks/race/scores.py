"""Turns one platform's heats into figures: a row for each contender, and kvpool's ratio for each goal."""

from collections.abc import Mapping, Sequence
from statistics import mean, median

from benchmarks import goals
from benchmarks.figures import Figure, duration, note
from benchmarks.race.contenders import CONTENDERS, KVPOOL, NONE
from benchmarks.race.heat import Outcome
from benchmarks.race.platforms import Platform
from benchmarks.race.traffic import AGENTS, COLD, FEW_AGENTS, Workload
from benchmarks.serving import CACHED, LOADED

Heats = Mapping[str, Sequence[Mapping[str, Outcome]]]
"""By contender, round and workload."""
Measures = dict[str, list[float]]
"""By measure, its value in each round."""

REUSED, POOLED, FIRST_TOKEN, THROUGHPUT = "reused", "pooled", "first_token", "throughput"
FORMATS = {REUSED: "{:.1%}".format, FIRST_TOKEN: duration, THROUGHPUT: "{:.3g} requests a second".format}
MOST_NOISE = 0.05
"""However much the rounds differ, a greater loss is not put down to noise."""


def score(
    platform: Platform, workloads: Sequence[Workload], heats: Heats, failures: Mapping[str, str]
) -> list[Figure]:
    """Publishes the figures. `failures` says, for each contender that has no heats, why."""
    figures, differing = [], {}
    for workload in sorted(workloads, key=lambda each: each.name == COLD):
        outcomes = {name: [heat[workload.name] for heat in own] for name, own in heats.items()}
        measures = {name: _measures(workload, own) for name, own in outcomes.items()}
        case = f"{workload.name}, {platform.name}"
        if NONE in outcomes:
            differing = {name: _differing(own, outcomes[NONE][0]) for name, own in outcomes.items()}
        for name in outcomes:
            figures.append(_row(platform, workload, name, measures[name], differing.get(name)))
        for name, cause in failures.items():
            failure = {"platform": platform.name, "workload": workload.name, "failure": cause}
            figures.append(Figure(case, CONTENDERS[name].label, None, detail=cause, values=failure).publish())
        if KVPOOL in measures:
            figures += _against_goals(workload, case, measures, list(failures))
    # In 16 bits, an answer also depends on which requests shared its steps, so only float32 has this goal.
    if platform.is_stand_in and {NONE, KVPOOL} <= heats.keys():
        figures.append(_agreement(platform, heats))
    return figures


def _differing(rounds: Sequence[Outcome], reference: Outcome) -> int:
    pairs = (pair for each in rounds for pair in zip(each.answers, reference.answers, strict=True))
    return sum(answer != right for answer, right in pairs)


def _agreement(platform: Platform, heats: Heats) -> Figure:
    """Returns the share of kvpool's answers, in all rounds and workloads, that are those of no connector."""
    total = sum(len(outcome.answers) for heat in heats[KVPOOL] for outcome in heat.values())
    same = total - sum(
        _differing([heat[workload] for heat in heats[KVPOOL]], reference)
        for workload, reference in heats[NONE][0].items()
    )
    share = same / total
    return Figure(goals.ANSWERS, platform.name, share, share, share, 1, f"{same} of {total}").publish()


def _measures(workload: Workload, rounds: Sequence[Outcome]) -> Measures:
    count, tokens = len(workload.requests), workload.prompt_tokens
    return {
        REUSED: [(each.tokens[CACHED] + each.tokens[LOADED]) / tokens for each in rounds],
        POOLED: [each.tokens[LOADED] / tokens for each in rounds],
        FIRST_TOKEN: [mean(each.first_tokens) for each in rounds],
        THROUGHPUT: [count / each.seconds for each in rounds],
        "cpu": [each.cpu_seconds / count for each in rounds],
    }


def _row(
    platform: Platform, workload: Workload, name: str, measures: Measures, differing: int | None
) -> Figure:
    contender, remarks = CONTENDERS[name], []
    if platform.is_stand_in and contender.on_stand_ins:
        remarks.append(contender.on_stand_ins)
    if name != NONE and workload.reusable_tokens and not any(measures[POOLED]):
        remarks.append("hit nothing")
    label = f"{contender.label} ({'; '.join(remarks)})" if remarks else contender.label
    summary = [f"{median(measures[REUSED]):.1%} reused and {median(measures[POOLED]):.1%} loaded"]
    summary += [FORMATS[measure](median(measures[measure])) for measure in (FIRST_TOKEN, THROUGHPUT)]
    values = {"platform": platform.name, "workload": workload.name, "contender": name, "differing": differing}
    values |= {measure: [float(f"{value:.4g}") for value in rounds] for measure, rounds in measures.items()}
    case = f"{workload.name}, {platform.name}"
    return Figure(case, label, None, detail=", ".join(summary), values=values).publish()


def _against_goals(
    workload: Workload, case: str, measures: Mapping[str, Measures], failed: Sequence[str]
) -> list[Figure]:
    def compare(work: str, measure: str, rivals: Sequence[str], goal: float | None) -> list[Figure]:
        """Against the rival with the best median. Without a goal, kvpool may be behind by its noise."""
        if not rivals:
            return []
        is_time = measure == FIRST_TOKEN
        best = (min if is_time else max)(rivals, key=lambda name: median(measures[name][measure]))
        ours, theirs = measures[KVPOOL][measure], measures[best][measure]
        if not all(theirs):
            return [note(work, case, f"{CONTENDERS[best].label} reused nothing, so there is no ratio")]
        ratios = [other / own if is_time else own / other for own, other in zip(ours, theirs, strict=True)]
        goal = goal or round(1 - min((max(theirs) - min(theirs)) / median(theirs), MOST_NOISE), 2)
        show = FORMATS[measure]
        detail = f"{show(median(ours))} against {show(median(theirs))} for {CONTENDERS[best].label}"
        if failed and best != NONE:
            detail += f"; not counted, since they failed: {', '.join(failed)}"
        return [Figure(work, case, median(ratios), min(ratios), max(ratios), goal, detail).publish()]

    peers = [name for name in measures if name not in (NONE, KVPOOL)]
    figures = compare(goals.REUSE, REUSED, peers, None) if workload.reusable_tokens else []
    figures += compare(goals.FIRST_TOKEN, FIRST_TOKEN, peers, None)
    figures += compare(goals.THROUGHPUT, THROUGHPUT, peers, None)
    if workload.name in (AGENTS, FEW_AGENTS):
        figures += compare(goals.AGENTS_REUSE, REUSED, peers, goals.AGENTS_REUSE_RATIO)
        figures += compare(goals.AGENTS_FIRST_TOKEN, FIRST_TOKEN, peers, goals.AGENTS_FIRST_TOKEN_RATIO)
    if workload.name == COLD and NONE in measures:
        figures += compare(goals.COLD_FIRST_TOKEN, FIRST_TOKEN, [NONE], goals.COLD_RATIO)
        figures += compare(goals.COLD_THROUGHPUT, THROUGHPUT, [NONE], goals.COLD_RATIO)
    return figures
