"""Tells a node server how much an engine caches itself, from which it takes its default size."""

import hashlib
import time
from collections.abc import Sequence

from vllm.config import VllmConfig

from kvpool.connector.worker.register import Caches
from kvpool.errors import StoreError, UnsupportedError
from kvpool.store import MEMORY_TIER, Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_SETTLE_SECONDS = 10.0
_RETRY_SECONDS = 0.05


def engine_name(config: VllmConfig) -> str:
    """Returns an id that is equal on all ranks of one scheduler, and on no others."""
    name = f"{config.instance_id}-{config.parallel_config.data_parallel_rank}"
    return hashlib.blake2s(name.encode(), digest_size=8).hexdigest()


def cache_bytes_on_host(config: VllmConfig, caches: Caches, replicas: int) -> int:
    """Returns the size of the engine's cache on this host. Of `replicas` equal ranks, the pool holds one."""
    tensors = (
        each for given in caches.values() for each in (given if isinstance(given, Sequence) else [given])
    )
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    own = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    parallel = config.parallel_config
    return own * max(int(parallel.local_world_size) // replicas, 1)


def wait_for_pool_size(store: Store, logs: bool) -> None:
    """Lets a node server grow before this rank pins its memory, which it would otherwise do twice."""
    if store.tiers[0] != MEMORY_TIER or store.info().capacity is None:
        return
    deadline = time.monotonic() + _SETTLE_SECONDS
    while time.monotonic() < deadline:
        try:
            explanation = store.call("settle_size")
        except UnsupportedError:
            return
        except StoreError:  # A server that grows sends its clients away for a moment.
            time.sleep(_RETRY_SECONDS)
            continue
        if explanation and logs:
            log.info("kvpool: %s", explanation)
        return
