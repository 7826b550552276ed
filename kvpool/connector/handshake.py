"""What a scheduler checks and logs once it has its workers' handshake."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm.config import VllmConfig

from kvpool.config import Settings, format_size
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.metadata import HostInvitation, KVPoolHandshakeMetadata, RankDirectory
from kvpool.errors import UnsupportedError
from kvpool.namespace import Namespace
from kvpool.namespace.start_log import log_backend, log_namespace
from kvpool.store import StoreInfo, capabilities_of
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


def check_store_is_shared(
    settings: Settings, own: StoreInfo, workers: Sequence[KVPoolHandshakeMetadata]
) -> None:
    """Raises unless the scheduler and these ranks see the same objects, as a consumer of encodings needs."""
    pool_ids = {own.place, *(worker.pool_id for worker in workers)} - {None}
    if len(pool_ids) > 1:
        raise UnsupportedError(
            f"The ranks of this engine reach {len(pool_ids)} different pools through backend: "
            f"{settings.backend}, as happens when they span hosts, and the scheduler sees only its own. "
            "Use a shared backend for the encoder cache: mooncake, valkey, or disk on a shared directory."
        )
    log_warnings(own)


def log_warnings(info: StoreInfo) -> None:
    for warning in info.warnings:
        log.warning("%s", warning)


def rank_directory(
    config: VllmConfig, workers: Sequence[KVPoolHandshakeMetadata], invitations: Mapping[int, HostInvitation]
) -> RankDirectory:
    """Returns what the ranks must know of one another."""
    # vLLM's handshake leaves out ranks that differ only in their prefill context, whose pool is then unknown.
    parallel = config.parallel_config
    may_hide_a_pool = len(workers) < parallel.world_size and parallel.nnodes > 1 and workers[0].pool_id
    ranks = [replace(worker, sections=[], weight_sources=None) for worker in workers]
    return RankDirectory(ranks, bool(invitations or may_hide_a_pool), invitations)


def log_pool(
    pool_config: ConnectorConfig,
    namespace: Namespace,
    layout: ChunkLayout,
    info: StoreInfo,
    device_blocks: int,
) -> None:
    """Logs the pool's size beside the device's cache, the namespace, and whatever will limit hits."""
    log_warnings(info)
    settings, chunk_tokens = pool_config.settings, pool_config.cache_groups.chunk_tokens
    groups = list(pool_config.cache_groups.by_id.values())
    growing = [group for group in groups if group.window_tokens is None] or groups
    device_tokens = round(device_blocks / sum(1 / group.block_tokens for group in growing))
    pool_tokens = None if info.capacity is None else info.capacity // layout.chunk_bytes * chunk_tokens
    log_backend(settings, info, pool_tokens, device_tokens)
    log_namespace(namespace, chunk_tokens, layout.chunk_bytes)
    if settings.audit_fraction and not layout.is_comparable:
        log.warning("This cache's pages are packed, so kvpool cannot compare them and audits no hit.")
    if pool_tokens is not None and pool_tokens < device_tokens:
        log.warning(
            "The pool is smaller than the device's cache, so it evicts a prefix before vLLM does, and helps "
            "only across restarts and between engines. Give it more than %s.",
            format_size(device_tokens * layout.chunk_bytes / chunk_tokens),
        )
    if pool_config.requires_prefetch and not capabilities_of(settings).leases_in_place:
        log.warning(
            "vLLM's kv_load_failure_policy is 'fail' here, so a failed load would fail its request. kvpool "
            "therefore fetches each hit into host memory first, which limits hits to hold_memory (%s) per "
            "rank. With 'recompute' there is no such limit.",
            format_size(settings.hold_memory),
        )
