"""Which part of a layer's cache a rank holds, and which other ranks hold the same."""

import re
from dataclasses import dataclass

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec

from kvpool.connector import compat

_KV_HEADS = re.compile(r"kv_heads?$|key_value_heads|query_groups|attention_groups")


@dataclass(frozen=True)
class LayerSlice:
    """Which of the `count` different slices of a layer a rank has, and which replica of it that is."""

    index: int
    count: int
    replica: int
    replicas: int


class RankSharding:
    """Tells which slice of each layer this rank has, from the engine's parallel sizes."""

    def __init__(self, config: VllmConfig) -> None:
        self._config, parallel = config, config.parallel_config
        self._tp = parallel.tensor_parallel_size
        self._pcp = parallel.prefill_context_parallel_size
        self._dcp = parallel.decode_context_parallel_size
        # Ranks are numbered by pipeline stage, then prefill context rank, then tensor rank.
        self.rank: int = parallel.rank % parallel.world_size
        self.stage, self._in_stage = divmod(self.rank, self._tp * self._pcp)
        draft = config.speculative_config and config.speculative_config.draft_model_config
        self._head_counts = _head_counts(config.model_config) | (_head_counts(draft) if draft else set())

    def splits_tokens(self, spec: KVCacheSpec) -> bool:
        return bool(self._dcp > 1 and compat.is_dcp_sharded(spec))

    def slice_of(self, spec: KVCacheSpec) -> LayerSlice:
        """Returns this rank's slice of a layer. Ranks count as different unless their bytes must be equal."""
        pcp_rank, tp_rank = divmod(self._in_stage, self._tp)
        copies, dcp = self._tp_copies(spec), self._dcp if self.splits_tokens(spec) else 1
        if copies % dcp or (self._pcp > 1 and (self._dcp > 1 or not isinstance(spec, AttentionSpec))):
            return LayerSlice(self._in_stage, self._tp * self._pcp, 0, 1)
        # Neighbouring ranks with the same heads split the tokens `dcp` ways; the rest are replicas.
        heads, copy = divmod(tp_rank, copies)
        replica, tokens = divmod(copy, dcp)
        return LayerSlice(
            heads * dcp + tokens,
            self._tp // copies * dcp,
            replica * self._pcp + pcp_rank,
            copies // dcp * self._pcp,
        )

    def _tp_copies(self, spec: KVCacheSpec) -> int:
        if isinstance(spec, MambaSpec):
            return int(self._tp) if spec.tp_replicated else 1
        if not isinstance(spec, AttentionSpec):
            return 1
        if shards := compat.max_tp_shards(self._config, spec):
            return max(1, int(self._tp // shards))
        # A rank with one head may share it, but the spec does not say of how many it is one.
        possible = {heads for heads in self._head_counts if heads < 2 * self._tp}
        if spec.num_kv_heads == 1 and len(possible) == 1 and self._tp % min(possible) == 0:
            return int(self._tp // min(possible))
        return 1


def _head_counts(model: ModelConfig) -> set[int]:
    """Returns every number of KV heads that some layer of the model may have."""
    arch = model.model_arch_config
    counts = {arch[layer].total_num_kv_heads for layer in range(len(arch.per_layer_overrides or [None]))}
    for name, value in model.hf_text_config.to_dict().items():
        if _KV_HEADS.search(name):
            counts.update(value if isinstance(value, list) else [value])
    return {count for count in counts if isinstance(count, int) and count > 0}
