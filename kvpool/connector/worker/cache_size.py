"""Tells a node server how much an engine caches itself, from which it takes its default size."""

import hashlib
from collections.abc import Sequence

from vllm.config import VllmConfig

from kvpool.connector.worker.register import Caches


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
