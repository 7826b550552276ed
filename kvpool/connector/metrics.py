"""Our statistics on vLLM's `/metrics` and in its periodic log line."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvpool.utils.released_paths import keep_released_names

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class MissReason(Enum):
    """Why tokens that were looked up are not loaded. The values are the labels of `missed_tokens`."""

    ABORTED = "aborted"
    ABSENT = "absent"
    ADAPTER = "adapter"
    AUDITED = "audited"
    DECLINED = "declined"
    HANDOVER = "handover"
    """A prefill instance could not save them, or not in time."""
    LOAD_FAILED = "load_failed"
    NOT_PREFETCHED = "not_held"
    """The hit could not be prefetched."""
    NOT_READY = "not_ready"
    SKIPPED = "skipped"
    STORE_ERROR = "store_error"
    TIMEOUT = "timeout"
    UNUSED = "unused"
    UNVERIFIED = "unverified"
    """Other code has stored them, whose KV has yet to be compared with this engine's."""


class DropReason(Enum):
    """Why tokens that were due to be saved are not. The values are the labels of `dropped_tokens`."""

    ADAPTER_CHANGED = "adapter_changed"
    BLOCKS_HELD = "blocks_held"
    BLOCKS_NEEDED = "blocks_needed"
    """vLLM wanted the blocks before the store had taken them."""
    NOT_FINITE = "not_finite"
    SAVE_FAILED = "save_failed"
    STEP_FAILED = "step_failed"


MISS_REASONS = tuple(reason.value for reason in MissReason)
DROP_REASONS = tuple(reason.value for reason in DropReason)


@dataclass(frozen=True)
class MetricSpec:
    """How one of our statistics appears in Prometheus."""

    kind: str
    """Its place in the data of `kvpool.utils.stats.StatsRecorder`."""
    help: str
    label: str | None = None
    values: tuple[str, ...] = ()
    """The label's values whose series start at 0, so that a rate sees their first increase."""


METRICS = {
    "lookup_tokens": MetricSpec("counters", "Tokens in whole chunks that the engine's own cache lacked."),
    "hit_tokens": MetricSpec("counters", "Tokens loaded from the pool.", "tier"),
    "missed_tokens": MetricSpec("counters", "Tokens looked up and not loaded.", "reason", MISS_REASONS),
    "saved_tokens": MetricSpec("counters", "Tokens that the store lacked, and every rank has committed."),
    "dropped_tokens": MetricSpec("counters", "Tokens whose save was dropped.", "reason", DROP_REASONS),
    "audited_tokens": MetricSpec("counters", "Tokens of hits that were computed anyway, and compared."),
    "audit_mismatches": MetricSpec("counters", "Chunks that an audit has found wrong, and removed."),
    "comparisons": MetricSpec(
        "counters", "Comparisons with the KV of other code.", "verdict", ("match", "mismatch")
    ),
    "bytes": MetricSpec("counters", "Bytes of KV moved, over all ranks.", "direction", ("load", "save")),
    "failures": MetricSpec(
        "counters", "Lookups, loads and saves that failed.", "kind", ("lookup", "load", "save")
    ),
    "store_errors": MetricSpec(
        "counters", "Calls to a remote store that failed or timed out.", "call", ("exists", "get", "put")
    ),
    "checksum_rejections": MetricSpec(
        "counters", "Objects rejected as damaged, truncated, misplaced or not finite."
    ),
    "lookup_seconds": MetricSpec("samples", "Time of a lookup."),
    "load_seconds": MetricSpec("samples", "Time of a load on its slowest rank."),
    "save_seconds": MetricSpec("samples", "Time of a save on its slowest rank, from the end of its step."),
    "held_blocks": MetricSpec("gauges", "Blocks of the engine's cache that saves hold."),
    "breaker_open": MetricSpec("gauges", "1 while this process treats the store as down.", "process"),
}


@dataclass
class KVPoolStats(KVConnectorStats):
    """A process's statistics since its last report, on their way to vLLM's front end."""

    data: dict[str, Any]

    @classmethod
    def of(cls, data: dict[str, Any], rank: int | None) -> Self:
        """What a rank, or else the scheduler, has taken from its `Stats`.

        A process reports a gauge only when it changes. So each has a series of its own, or one rank's
        recovery would hide another's fault.
        """
        process = "scheduler" if rank is None else f"rank{rank}"
        for name, values in data.get("gauges", {}).items():
            if name in METRICS and METRICS[name].label == "process":
                data["gauges"][name] = {process: max(values.values())}
        return cls(data)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "KVPoolStats") -> "KVPoolStats":
        for kind, metrics in other.data.items():
            for name, values in metrics.items():
                own = self.data.setdefault(kind, {}).setdefault(name, {})
                for label, value in values.items():
                    if kind == "samples":
                        own.setdefault(label, []).extend(value)
                    else:
                        own[label] = value + (own.get(label, 0) if kind == "counters" else 0)
        return self

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for kind, metrics in self.data.items():
            for name, values in metrics.items():
                for label, value in values.items():
                    key = f"{name}[{label}]" if label else name
                    if kind == "samples":
                        line[key.replace("seconds", "mean_ms")] = round(1000 * sum(value) / len(value), 2)
                    elif value:
                        line[key] = value
        return dict(sorted(line.items()))


class KVPoolPromMetrics(KVConnectorPromMetrics):
    """Publishes `KVPoolStats` on vLLM's `/metrics`."""

    prefix = "vllm:kvpool_"
    table = METRICS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._metrics = {}
        for name, metric in self.table.items():
            labels = [*self._labelnames, metric.label] if metric.label else self._labelnames
            common = {"name": self.prefix + name, "documentation": metric.help, "labelnames": labels}
            if metric.kind == "counters":
                self._metrics[name] = self._counter_cls(**common)
            elif metric.kind == "samples":
                self._metrics[name] = self._histogram_cls(**common, buckets=SECONDS)
            else:
                self._metrics[name] = self._gauge_cls(**common, multiprocess_mode="mostrecent")
            for engine in self.per_engine_labelvalues:
                for label in metric.values if metric.label else [""]:
                    self._series(name, engine, label)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, metric in self.table.items():
            for label, value in transfer_stats_data.get(metric.kind, {}).get(name, {}).items():
                series = self._series(name, engine_idx, label)
                if metric.kind == "counters":
                    series.inc(value)
                elif metric.kind == "gauges":
                    series.set(value)
                else:
                    for sample in value:
                        series.observe(sample)

    def _series(self, name: str, engine: int, label: str) -> Any:
        own = [label] if self.table[name].label else []
        return self._metrics[name].labels(*self.per_engine_labelvalues[engine], *own)


keep_released_names(__name__)
