"""The node server's metrics of requests. Each label has few values, however many tenants there are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# Per metric: its field in the status, and its help. A name that ends in _total is a counter.
# A field that has a value for each tier gives the label `tier`.
OF_TRAFFIC = {
    "tenants": ("tenants", "Tenants that have objects in memory, or hit counts."),
    "unreported_requests_total": ("unreported_requests", "Requests whose reports the engines had to drop."),
}
BY_MODEL = {
    "requests_total": ("requests", "Requests that have ended."),
    "lookup_tokens_total": ("lookup_tokens", "Prompt tokens that the engine's own cache lacked."),
    "hit_tokens_total": ("hit_tokens", "Those of them that were loaded."),
    "prefill_saved_seconds": ("seconds_saved", "How long the hits would have taken to compute, less loads."),
}
BY_TENANT = {
    "tenant_used_bytes": ("used", "Memory that a tenant which the settings name uses."),
    "tenant_quota_bytes": ("quota", "The most that it may use."),
    "tenant_lookup_tokens_total": ("lookup_tokens", "Its prompt tokens that the engine's own cache lacked."),
    "tenant_hit_tokens_total": ("hit_tokens", "Those of them that were loaded."),
}
OF_ESTIMATE = {"estimate_lookup_tokens_total": ("lookup_tokens", "Tokens that the estimate has replayed.")}
BY_FACTOR = {
    "estimate_missed_tokens_total": (
        "missed_tokens",
        "Those that so many times the memory would have missed.",
    )
}
BY_QUANTILE = {"evicted_idle_seconds": ("seconds", "How long evicted bytes had been unused.")}


@dataclass(eq=False)
class TrafficCollector(Collector):
    """Turns `TrafficMonitor.status` into metrics."""

    prefix: str
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        status, estimate = self.status, self.status["estimate"]
        tenants = {name: row for name, row in status["tenants"].items() if row["in_settings"]}
        idle = status["eviction"]["idle_seconds"] or {}
        for table, labels, rows in (
            (OF_TRAFFIC, [], {"": status["traffic"]}),
            (BY_MODEL, ["model_name"], status["models"]),
            (BY_TENANT, ["tenant"], tenants),
            (OF_ESTIMATE, [], {"": estimate}),
            (BY_FACTOR, ["factor"], {f"{point['factor']:g}": point for point in estimate["points"]}),
            (BY_QUANTILE, ["quantile"], {f"0.{name[1]}": {"seconds": age} for name, age in idle.items()}),
        ):
            for name, (field, text) in table.items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(self.prefix + name, text, labels=[*labels, "tier"])
                for label, row in rows.items():
                    for values, value in _samples([label] * len(labels), row[field]):
                        family.add_metric(values, value)
                yield family


def _samples(labels: list[str], value: Any) -> list[tuple[list[str], float]]:
    if isinstance(value, Mapping):
        return [([*labels, tier], each) for tier, each in value.items()]
    return [] if value is None else [(labels, value)]
