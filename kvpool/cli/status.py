"""`kvpool status`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvpool.admin.operations import ShowStatus
from kvpool.cli.options import AsJson, ConfigFile, Server, reach_pool
from kvpool.cli.status_internals import print_internals
from kvpool.config import format_size
from kvpool.keys import NO_TENANT
from kvpool.tools.status import PoolStatus

_SHOWN_TENANTS = 10
_UNITS = (("days", 86400), ("h", 3600), ("min", 60))
_FACTOR_NAMES = {0.5: "half", 1: "as now", 2: "twice", 4: "four times"}
_FROM_ENGINES = (
    "Each engine's /metrics has it: vllm:kvpool_hit_tokens_total over vllm:kvpool_lookup_tokens_total."
)


def status(
    file: ConfigFile = None,
    as_json: AsJson = False,
    tenant: Annotated[str | None, typer.Option(metavar="SALT", help="Show this tenant alone.")] = None,
    internals: Annotated[bool, typer.Option("--internals", help="Add every counter of the store.")] = False,
    server: Server = None,
) -> None:
    """Print the hit rate, the time saved, what more memory would give, and who uses the pool."""
    with reach_pool(file, server) as pool:
        report = pool.run(ShowStatus(tenant))
    if as_json:
        print(json.dumps(report, indent=2))
        return
    found = PoolStatus.from_json(report)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A line in a file or a pipe is never wrapped.
    print(f"{found.backend}: {found.info.description}")
    for warning in found.info.warnings:
        print(f"Warning: {warning}")
    if tenant is not None:
        _print_tenants(console, found.traffic["tenants"], 1)
    else:
        _print_pool(console, found)
    if internals:
        print_internals(console, found.facts)


def _print_pool(console: Console, found: PoolStatus) -> None:
    facts, traffic = found.facts, found.traffic
    summary = Table.grid(padding=(0, 2))
    for label, text in _summary(found):
        summary.add_row(label, Text(text))
    _print(console, summary)
    if traffic:
        _print_models(console, traffic["models"], list(facts["tiers"]))
        _print_estimate(console, traffic["estimate"])
    if tiers := facts.get("tiers"):
        rows = ([name, _use(tier), _health(tier)] for name, tier in tiers.items())
        _print_table(console, ["tier", "used", "state"], rows)
    if found.cluster:
        _print_cluster(console, found.cluster)
    if traffic.get("tenants", {}).keys() - {NO_TENANT.hex()}:
        _print_tenants(console, traffic["tenants"], traffic["traffic"]["tenants"])
    _print_namespaces(console, facts.get("namespaces"), found.model_names)


# The opening lines


def _summary(found: PoolStatus) -> Iterable[tuple[str, str]]:
    facts = found.facts
    if found.traffic:
        yield from _hit_rate(found.traffic["traffic"], facts["uptime"])
        yield "Evicted", _eviction(found.traffic["eviction"])
    elif found.backend == "local":
        yield "Hit rate", "This node server is too old to count tokens. Restart it with this kvpool."
        yield "", _FROM_ENGINES
        yield "Lookups", f"{facts['hits']:,} objects found and {facts['misses']:,} not, polls included"
        yield "Evicted", f"{facts['evicted']:,} objects"
    else:
        yield "Hit rate", "Only a node server counts it, and estimates it for other sizes."
        yield "", _FROM_ENGINES
        if "used" in facts and not found.cluster:
            yield "Used", _use({"capacity": found.info.capacity} | facts)
        if not found.cluster:
            yield from ((name.capitalize(), facts[name]) for name in ("problem", "warning") if name in facts)


def _hit_rate(total: Mapping[str, Any], uptime: float) -> Iterable[tuple[str, str]]:
    since = f"since the server started, {_duration(uptime)} ago"
    if not total["requests"]:
        yield "Hit rate", f"No request has ended {since}. Engines with kvpool 0.1.0 report none."
        return
    asked = f"{total['lookup_tokens']:,} tokens in {_count(total['requests'], 'request')}"
    yield "Hit rate", f"{total['token_hit_rate']:.1%} of {asked} {since}"
    if tokens := total["engine_hit_tokens"]:
        yield "", f"The engines' own caches had another {tokens:,} tokens."
    if tokens := total["handover_tokens"]:
        yield "", f"Prefill instances handed over {tokens:,} of the tokens that hit."
    if requests := total["unreported_requests"]:
        yield "", f"The engines could not report another {_count(requests, 'request')}."
    if (seconds := total["seconds_saved"]) is None:
        yield "Time saved", "Unknown until an engine has timed a prefill."
    elif seconds < 0:
        yield "Time saved", f"None: the loads took {_duration(-seconds)} longer than computing would have."
    else:
        yield "Time saved", f"{_duration(seconds)} of prefill"


def _eviction(eviction: Mapping[str, Any]) -> str:
    if (idle := eviction["idle_seconds"]) is None:
        return "Nothing yet."
    return (
        f"Typically {_duration(idle['p50'])} after its last use (a tenth within {_duration(idle['p10'])}), "
        f"and {_duration(eviction['age_seconds']['p50'])} after it was written"
    )


# The tables


def _print_models(console: Console, models: Mapping[str, Any], tiers: Sequence[str]) -> None:
    tiers = list(dict.fromkeys([*tiers, *(tier for each in models.values() for tier in each["hit_tokens"])]))
    rows = (
        [
            name,
            f"{model['requests']:,}",
            _share(sum(model["hit_tokens"].values()), model),
            *(_share(model["hit_tokens"].get(tier, 0), model) for tier in tiers),
            "unknown" if model["seconds_saved"] is None else _duration(max(model["seconds_saved"], 0)),
            format_size(model["bytes_per_token"] * 10**6),
        ]
        for name, model in models.items()
    )
    titles = ["model", "requests", "hit rate", *(f"from {tier}" for tier in tiers), "saved", "1M tokens take"]
    _print_table(console, titles, rows)


def _print_estimate(console: Console, estimate: Mapping[str, Any]) -> None:
    if not estimate["lookup_tokens"]:
        return
    rows = (
        [
            f"{format_size(each['capacity'])} ({_FACTOR_NAMES[each['factor']]})",
            f"{each['token_hit_rate']:.1%}",
        ]
        for each in estimate["points"]
    )
    _print_table(console, ["memory", "estimated hit rate from memory"], rows)
    if estimate.get("earlier_requests"):
        since = _count(estimate["requests"], "request")
        print(f"The estimate is for the {since} since memory was resized. It began empty, so it starts low.")
    if skipped := estimate["skipped_requests"]:
        print(f"The estimate leaves out {_count(skipped, 'request')}, so it may be off.")


def _print_cluster(console: Console, cluster: Mapping[str, Any]) -> None:
    summary = ["healthy" if cluster["healthy"] else "not healthy"]
    if (nodes := cluster.get("nodes")) is not None:
        summary += [_count(len(nodes), "node"), f"{_use(cluster)} used", f"{cluster['objects']:,} objects"]
    place = f" at {cluster['master']}" if "master" in cluster else ""
    print(f"\nCluster{place}: {', '.join(summary)}")
    for name in "problem", "warning":
        if name in cluster:
            print(f"{name.capitalize()}: {cluster[name]}")
    rows = (
        [node["address"], format_size(node["capacity"]), format_size(node["used"])] for node in nodes or ()
    )
    _print_table(console, ["node", "capacity", "used"], rows)


def _print_tenants(console: Console, tenants: Mapping[str, Any], total: int) -> None:
    """Shows the largest tenants, and those that the settings name. A salt is a secret, so each has an id."""
    shown = [name for at, name in enumerate(tenants) if at < _SHOWN_TENANTS or tenants[name]["in_settings"]]
    rows = (
        [
            "no salt" if name == NO_TENANT.hex() else name,
            format_size(each["used"]),
            format_size(each["quota"]) if each["quota"] else "none",
            f"{each['requests']:,}",
            _share(sum(each["hit_tokens"].values()), each),
        ]
        for name, each in ((name, tenants[name]) for name in shown)
    )
    _print_table(console, ["tenant", "memory", "quota", "requests", "hit rate"], rows)
    if total > len(shown):
        print(f"These are {len(shown)} of {total:,} tenants. `--tenant SALT` shows any one.")


def _print_namespaces(
    console: Console, namespaces: Mapping[str, Any] | None, names: Mapping[str, str]
) -> None:
    if namespaces is None:
        return _print_table(console, ["namespace", "model"], names.items())
    rows = ([name, names.get(name, ""), format_size(each["used"])] for name, each in namespaces.items())
    _print_table(console, ["namespace", "model", "used"], rows)


def _print_table(console: Console, titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table, unless it has no rows. Its cells are text, never markup."""
    columns = (Column(Text(title), overflow="fold") for title in titles)
    table = Table(*columns, box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    if table.rows:
        _print(console, table)


def _print(console: Console, table: Table) -> None:
    """Prints a table after an empty line, without the spaces that pad its last column."""
    with console.capture() as shown:
        console.print(table)
    print("", *map(str.rstrip, shown.get().splitlines()), sep="\n")


# The cells


def _use(store: Mapping[str, Any]) -> str:
    used = "unknown" if store.get("used") is None else format_size(store["used"])
    return used if store.get("capacity") is None else f"{used} of {format_size(store['capacity'])}"


def _health(tier: Mapping[str, Any]) -> str:
    return (
        "healthy" if tier.get("healthy", True) else f"failing: {tier.get('problem', 'It does not answer.')}"
    )


def _share(tokens: int, counts: Mapping[str, Any]) -> str:
    return f"{tokens / counts['lookup_tokens']:.1%}" if counts["lookup_tokens"] else "-"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}" if seconds >= 10 * size else f"{seconds / size:.2g} {unit}"
