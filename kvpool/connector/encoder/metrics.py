"""The encoder cache's statistics. vLLM treats them as it does a KV connector's, so the classes are shared."""

from kvpool.connector.encoder.lifecycle import ENDS
from kvpool.connector.metrics import METRICS, KVPoolPromMetrics, MetricSpec

_ENDS = tuple(sorted(end.value for end in ENDS))

ENCODER_METRICS = {
    "hits": MetricSpec("counters", "Items that the model took from the pool."),
    "misses": MetricSpec(
        "counters", "Items that a request needed and the pool did not supply.", "reason", _ENDS
    ),
    "saves": MetricSpec("counters", "Items that were stored, or found to be there."),
    "not_finite": MetricSpec("counters", "Encodings with NaN or infinity, which are not saved."),
    "bytes": MetricSpec(
        "counters", "Bytes of encodings moved, over all ranks.", "direction", ("load", "save")
    ),
    "load_seconds": MetricSpec("samples", "Time to hold an item on its slowest rank."),
    "save_seconds": MetricSpec("samples", "Time of a save, from the end of its encoder."),
    "resident_bytes": MetricSpec("gauges", "Host memory that loaded items take on each rank."),
    **{name: METRICS[name] for name in ("failures", "store_errors", "checksum_rejections", "breaker_open")},
}


class EncoderPromMetrics(KVPoolPromMetrics):
    """Publishes the encoder cache's statistics on vLLM's `/metrics`."""

    prefix = "vllm:kvpool_encoder_"
    table = ENCODER_METRICS
