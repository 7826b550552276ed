"""The engine's cache groups, translated once into plain numbers that both sides agree on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.connector import compat
from kvpool.connector.compat import EngineCacheGroup
from kvpool.errors import UnsupportedError
from kvpool.sharing.stored_layout import chunk_tokens_for
from kvpool.utils.rounding import cdiv, round_up

_REFUSED = {
    "RSWAManager": "its KV depends on where the prompt ends, not on the tokens alone",
    "DFlashSlidingWindowManager": "its drafter keeps no blocks for most of the prompt",
}


@dataclass(frozen=True)
class StoredGroup:
    """One of vLLM's cache groups that kvpool stores."""

    block_tokens: int
    blocks_per_chunk: int
    window_tokens: int | None
    """How many tokens before a boundary it needs in order to resume there; None for all."""
    is_state: bool
    """It holds recurrent state, whose blocks only vLLM can vouch for."""

    @property
    def blocks_per_object(self) -> int:
        """How many blocks an object has: the last of its chunk, which is all unless the window is shorter."""
        if self.window_tokens is None:
            return self.blocks_per_chunk
        return min(self.blocks_per_chunk, cdiv(self.window_tokens, self.block_tokens))

    @property
    def window_chunks(self) -> int | None:
        """The window in chunks, rounded up."""
        chunk_tokens = self.block_tokens * self.blocks_per_chunk
        return None if self.window_tokens is None else cdiv(self.window_tokens, chunk_tokens)


@dataclass(frozen=True)
class CacheGroups:
    """The engine's chunk size, and its cache groups in terms of chunks."""

    chunk_tokens: int
    hash_tokens: int
    lookahead_tokens: int
    """How many tokens after a chunk its key covers, because a drafter's KV in the chunk depends on them."""
    by_id: Mapping[int, StoredGroup]
    """The groups that are stored, by vLLM's id."""
    hashes_ahead: int = 0
    """Where vLLM's hashes cover no such tokens, format 1 keys a chunk by a hash so many later."""

    @property
    def has_state(self) -> bool:
        return any(group.is_state for group in self.by_id.values())

    @property
    def are_whole(self) -> bool:
        """Whether every group attends to the whole prefix, so that any part of a hit is a hit too."""
        return all(group.window_tokens is None for group in self.by_id.values())

    @property
    def announced_group(self) -> int:
        """The group that KV events describe: that of full attention, where the model has one."""
        return min(self.by_id, key=lambda number: self.by_id[number].window_tokens is not None)

    @property
    def can_have_tails(self) -> bool:
        """Whether a state inside a chunk, with one block of each attention group, is all that a hit needs."""
        kinds = {"state" if each.is_state else each.window_tokens for each in self.by_id.values()}
        return kinds == {"state", None} and all(each.blocks_per_chunk == 1 for each in self.by_id.values())

    def reusable_tokens(self, tokens: int, tail_unit: int = 0) -> int:
        """Returns the longest hit on so many tokens that leaves the engine something to compute."""
        unit = tail_unit or self.chunk_tokens
        return max(tokens - max(self.lookahead_tokens, 1), 0) // unit * unit

    @property
    def hashes_per_chunk(self) -> int:
        return self.chunk_tokens // self.hash_tokens

    @property
    def format_1_lookahead(self) -> int:
        return self.hashes_ahead * self.hash_tokens or self.lookahead_tokens


def describe_cache_groups(config: VllmConfig, cache: KVCacheConfig, chunk_tokens: int) -> CacheGroups:
    """Returns the engine's cache groups as numbers, or raises if kvpool cannot store them."""
    _check_engine(config, cache)
    block, hash_tokens = resolve_kv_cache_block_sizes(cache, config)
    stored = {
        number: compat.cache_group(config, cache, number) for number in cache.prefix_cacheable_group_ids
    }
    states = {number for number, group in stored.items() if issubclass(group.manager, managers.MambaManager)}
    if states and not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(
            "vLLM keeps Mamba state for reuse only with prefix caching. Add --enable-prefix-caching."
        )
    # vLLM picks the block boundaries at which it keeps state, so each of them has to end a chunk.
    chunk_tokens = block if states else _chunk_size(chunk_tokens, block, stored.values())
    groups = {
        number: StoredGroup(
            group.block_tokens, chunk_tokens // group.block_tokens, _window_tokens(group), number in states
        )
        for number, group in stored.items()
    }
    unhashed = compat.unhashed_lookahead_tokens(config)
    lookahead = unhashed or compat.hashed_lookahead_tokens(config)
    return CacheGroups(chunk_tokens, hash_tokens, lookahead, groups, cdiv(unhashed, hash_tokens))


def default_chunk_tokens(config: VllmConfig, cache: KVCacheConfig, least: int) -> int:
    """Returns the chunk size for a model, from numbers on which the scheduler and all ranks agree."""
    model = config.model_config
    layers = model.get_total_num_hidden_layers()
    token_bytes = model.get_head_size() * (1 if model.use_mla else 2) * model.dtype.itemsize
    return chunk_tokens_for(layers, token_bytes * layers // len(cache.kv_cache_groups), least)


def _chunk_size(tokens: int, block: int, groups: Iterable[EngineCacheGroup]) -> int:
    """Returns the least chunk size from `tokens` up that suits the blocks, and any span of chunked attention.

    That attention frees each span as it ends, so a chunk that straddled two could never be saved.
    """
    spans = [
        _window_tokens(group) or 1
        for group in groups
        if issubclass(group.manager, managers.ChunkedLocalAttentionManager)
    ]
    tokens = round_up(tokens, block)
    while any(span % tokens and tokens % span for span in spans):
        tokens += block
    return tokens


def _window_tokens(group: EngineCacheGroup) -> int | None:
    manager = group.manager
    for ancestor in manager.__mro__:
        if reason := _REFUSED.get(ancestor.__name__):
            raise UnsupportedError(f"kvpool cannot store a cache that {ancestor.__name__} manages: {reason}.")
    if issubclass(manager, managers.FullAttentionManager):
        return None
    if issubclass(manager, managers.SlidingWindowManager):
        return max(1, int(group.policy.sliding_window - 1 + group.policy.extra_retained_tokens))
    if issubclass(manager, managers.ChunkedLocalAttentionManager):
        return int(group.policy.attention_chunk_size)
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
