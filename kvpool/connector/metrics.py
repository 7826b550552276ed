"""Our statistics on vLLM's `/metrics` and in its periodic log line."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

PREFIX = "vllm:kvpool_"
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass(frozen=True)
class Metric:
    kind: str
    """Its place in the data of `kvpool.stats.Stats`."""
    help: str
    label: str | None = None


METRICS = {
    "lookup_tokens": Metric("counters", "Tokens in whole chunks that the engine's own cache lacked."),
    "hit_tokens": Metric("counters", "Tokens loaded from the pool.", "tier"),
    "missed_tokens": Metric("counters", "Tokens looked up and not loaded.", "reason"),
    "saved_tokens": Metric("counters", "Tokens whose save every rank has committed."),
    "dropped_tokens": Metric("counters", "Tokens whose save was dropped.", "reason"),
    "bytes": Metric("counters", "Bytes of KV moved, over all ranks.", "direction"),
    "failures": Metric("counters", "Lookups, loads and saves that failed.", "kind"),
    "store_errors": Metric("counters", "Calls to a remote store that failed or timed out.", "call"),
    "checksum_rejections": Metric("counters", "Objects rejected as damaged, truncated or misplaced."),
    "lookup_seconds": Metric("samples", "Time of a lookup."),
    "load_seconds": Metric("samples", "Time of a load on its slowest rank."),
    "save_seconds": Metric("samples", "Time of a save on its slowest rank, from the start of its step."),
    "held_blocks": Metric("gauges", "Blocks of the engine's cache that saves hold."),
    "breaker_open": Metric("gauges", "1 while a store is treated as down."),
}


@dataclass
class PoolStats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "PoolStats") -> "PoolStats":
        for kind, metrics in other.data.items():
            for name, values in metrics.items():
                own = self.data.setdefault(kind, {}).setdefault(name, {})
                for label, value in values.items():
                    own[label] = own[label] + value if label in own and kind != "gauges" else value
        return self

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for kind, metrics in self.data.items():
            for name, values in metrics.items():
                for label, value in values.items():
                    key = f"{name}[{label}]" if label else name
                    if kind == "samples":
                        line[key.replace("seconds", "mean_ms")] = round(1000 * sum(value) / len(value), 2)
                    else:
                        line[key] = value
        return dict(sorted(line.items()))


class PoolPromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._metrics = {}
        for name, metric in METRICS.items():
            labels = [*self._labelnames, metric.label] if metric.label else self._labelnames
            common = {"name": PREFIX + name, "documentation": metric.help, "labelnames": labels}
            if metric.kind == "counters":
                self._metrics[name] = self._counter_cls(**common)
            elif metric.kind == "samples":
                self._metrics[name] = self._histogram_cls(**common, buckets=SECONDS)
            else:
                self._metrics[name] = self._gauge_cls(**common, multiprocess_mode="mostrecent")
            for values in () if metric.label else self.per_engine_labelvalues.values():
                self._metrics[name].labels(*values)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, metric in METRICS.items():
            for label, value in transfer_stats_data.get(metric.kind, {}).get(name, {}).items():
                series = self._metrics[name].labels(*engine, *([label] if metric.label else []))
                if metric.kind == "counters":
                    series.inc(value)
                elif metric.kind == "gauges":
                    series.set(value)
                else:
                    for sample in value:
                        series.observe(sample)
