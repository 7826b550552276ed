"""The encoder cache's statistics. vLLM treats them as it does a KV connector's, so the classes are shared."""

from kvpool.connector.encoder.lifecycle import ENDS
from kvpool.connector.metrics import METRICS, Metric, PoolPromMetrics

_ENDS = tuple(sorted(end.value for end in ENDS))

ENCODER_METRICS = {
    "hits": Metric("counters", "Items that the model took from the pool."),
    "misses": Metric("counters", "Items that a request needed and the pool did not supply.", "reason", _ENDS),
    "saves": Metric("counters", "Items that were stored, or found to be there."),
    "not_finite": Metric("counters", "Encodings with NaN or infinity, which are not saved."),
    "bytes": Metric("counters", "Bytes of encodings moved, over all ranks.", "direction", ("load", "save")),
    "load_seconds": Metric("samples", "Time to hold an item on its slowest rank."),
    "save_seconds": Metric("samples", "Time of a save, from the end of its encoder."),
    "resident_bytes": Metric("gauges", "Host memory that loaded items take on each rank."),
    **{name: METRICS[name] for name in ("failures", "store_errors", "checksum_rejections", "breaker_open")},
}


class EncoderPromMetrics(PoolPromMetrics):
    prefix = "vllm:kvpool_encoder_"
    table = ENCODER_METRICS
