"""What the scheduler checks and says once it has heard from the workers."""

from collections.abc import Sequence

from kvpool.config import Settings, format_size
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.connector.scheduler.context import Context
from kvpool.errors import UnsupportedError
from kvpool.keys import size_of
from kvpool.store import StoreInfo
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


def check_one_pool(settings: Settings, own: StoreInfo, workers: Sequence[KVPoolHandshakeMetadata]) -> None:
    places = {own.place, *(worker.place for worker in workers)} - {None}
    if len(places) > 1:
        raise UnsupportedError(
            f"The ranks of this engine reach {len(places)} different pools through backend: "
            f"{settings.backend}, as happens when they span hosts, and the scheduler sees only its own. "
            "Use a shared backend: mooncake, valkey, or disk on a shared directory."
        )


def log_pool(context: Context, info: StoreInfo, device_blocks: int) -> None:
    settings, geometry = context.plan.settings, context.plan.geometry
    assert context.namespace is not None
    chunk_bytes = sum(size_of(part) for need in context.needs.values() for part in need.parts)
    groups = geometry.groups.values()
    blocks_per_token = sum(
        1 / group.block_tokens for group in [g for g in groups if g.reach is None] or groups
    )
    device_tokens = round(device_blocks / blocks_per_token)
    pool_tokens = None if info.capacity is None else info.capacity // chunk_bytes * geometry.chunk_tokens
    log.info(
        "kvpool backend: %s (%s): %s. The pool holds %s; the device's cache holds %s tokens.",
        settings.backend,
        settings.why_backend,
        info.description,
        "an unknown number of tokens" if pool_tokens is None else f"{pool_tokens:,} tokens",
        f"{device_tokens:,}",
    )
    log.info(
        "kvpool namespace %s: chunks of %d tokens and %s, %s.",
        context.namespace.id.hex(),
        geometry.chunk_tokens,
        format_size(chunk_bytes),
        context.namespace.facts["byte_format"],
    )
    if pool_tokens is not None and pool_tokens < device_tokens:
        log.warning(
            "The pool is smaller than the device's cache, so it helps only across restarts and between "
            "engines. Give it more than %s.",
            format_size(device_tokens * chunk_bytes / geometry.chunk_tokens),
        )
    if context.plan.must_hold:
        log.warning(
            "kv_load_failure_policy is 'fail' here, so kvpool promises only hits that it holds in host "
            "memory, up to hold_memory (%s) per rank. With 'recompute' there is no such limit.",
            format_size(settings.hold_memory),
        )
    for warning in info.warnings:
        log.warning("%s", warning)
