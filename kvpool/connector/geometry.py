"""The engine's cache groups, translated once into plain numbers that both sides agree on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size, resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from kvpool.errors import UnsupportedError

_REFUSED = {
    "RSWAManager": "its KV depends on where the prompt ends, not on the tokens alone",
    "DFlashSlidingWindowManager": "its drafter keeps no blocks for most of the prompt",
}


@dataclass(frozen=True)
class Group:
    block_tokens: int
    blocks_per_chunk: int
    reach: int | None
    """How many tokens before a boundary it needs in order to resume there; None for all."""
    is_state: bool
    """It holds recurrent state, whose blocks only vLLM can vouch for."""

    @property
    def blocks_per_object(self) -> int:
        """An object holds the last blocks of its chunk: all of them, unless the reach is shorter."""
        if self.reach is None:
            return self.blocks_per_chunk
        return min(self.blocks_per_chunk, -(-self.reach // self.block_tokens))

    @property
    def window(self) -> int | None:
        """The reach in chunks."""
        return None if self.reach is None else -(-self.reach // (self.block_tokens * self.blocks_per_chunk))


@dataclass(frozen=True)
class Geometry:
    chunk_tokens: int
    hash_tokens: int
    lookahead_tokens: int
    groups: Mapping[int, Group]
    """The groups that are stored, by vLLM's id."""

    @property
    def has_state(self) -> bool:
        return any(group.is_state for group in self.groups.values())

    @property
    def hashes_per_chunk(self) -> int:
        return self.chunk_tokens // self.hash_tokens


def geometry_of(config: VllmConfig, cache: KVCacheConfig, chunk_tokens: int) -> Geometry:
    _check_engine(config, cache)
    block, hash_tokens = resolve_kv_cache_block_sizes(cache, config)
    stored = {number: cache.kv_cache_groups[number] for number in cache.prefix_cacheable_group_ids}
    states = {
        number for number, group in stored.items() if issubclass(group.manager_cls, managers.MambaManager)
    }
    if states and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(
            "vLLM keeps Mamba state for reuse only with prefix caching. Add --enable-prefix-caching."
        )
    # vLLM picks the block boundaries at which it keeps state, so each of them has to end a chunk.
    chunk_tokens = block if states else _round_up(chunk_tokens, block, stored.values())
    groups = {}
    for number, group in stored.items():
        tokens = resolve_dcp_kv_block_size(group, config.parallel_config.decode_context_parallel_size)
        groups[number] = Group(tokens, chunk_tokens // tokens, _reach(group), number in states)
    return Geometry(chunk_tokens, hash_tokens, config.num_hash_lookahead_tokens, groups)


def _round_up(tokens: int, block: int, groups: Iterable[KVCacheGroup]) -> int:
    """Chunked attention frees each span as it ends, so a chunk that straddled two could never be saved."""
    spans = [
        _reach(group) or 1
        for group in groups
        if issubclass(group.manager_cls, managers.ChunkedLocalAttentionManager)
    ]
    tokens = -(-tokens // block) * block
    while any(span % tokens and tokens % span for span in spans):
        tokens += block
    return tokens


def _reach(group: KVCacheGroup) -> int | None:
    manager = group.manager_cls
    for ancestor in manager.__mro__:
        if reason := _REFUSED.get(ancestor.__name__):
            raise UnsupportedError(f"kvpool cannot store a cache that {ancestor.__name__} manages: {reason}.")
    if issubclass(manager, managers.FullAttentionManager):
        return None
    if issubclass(manager, managers.SlidingWindowManager):
        return max(1, int(group.sliding_window_reach))
    if issubclass(manager, managers.ChunkedLocalAttentionManager):
        return int(group.manager_config.params.attention_chunk_size)
    if issubclass(manager, managers.MambaManager):
        return 1
    raise UnsupportedError(f"kvpool does not know which blocks of a prefix {manager.__name__} needs.")


def _check_engine(config: VllmConfig, cache: KVCacheConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    ascend = config.additional_config if isinstance(config.additional_config, dict) else {}
    refusals = {
        "the model has no KV cache that a prefix can reuse": not cache.prefix_cacheable_group_ids,
        "its attention is not causal, so a prefix's KV depends on what follows": (
            model.is_diffusion
            or config.attention_config.use_non_causal
            or "prefixlm" in str(config.scheduler_config.scheduler_cls).replace("_", "").lower()
        ),
        "vLLM cannot reuse prefixes for this model or its pooling": not model.is_prefix_caching_supported,
        "HiSparse or sparse offload keeps the cache in a host pool of its own": (
            cache.host_group_ids or (ascend.get("sparse_kv_offload_config") or {}).get("enabled")
        ),
        "enable_kvpp spreads each layer's cache over ranks in a way of its own": ascend.get("enable_kvpp"),
        "with external_launcher each rank has a scheduler of its own, and they would disagree on hits": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise UnsupportedError(f"This engine cannot use a KV pool: {reason}.")
