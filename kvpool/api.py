"""The pool, for code outside vLLM: paged tensors in, token ids as keys.

Any thread may call a `Pool`. Calls take turns under one lock, and each returns once its copies have ended.
"""

import hashlib
import itertools
import operator
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.config import Settings, load_settings
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.keys import ChunkKey, make_chunk_keys, make_shard_suffix
from kvpool.layout import Section, canonical_layer, opaque_layer
from kvpool.namespace import Namespace, digest
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, capabilities_of, open_store
from kvpool.transfer import ChunkBlocks, LoadJob, SaveJob, SectionShare, TransferWorker
from kvpool.transfer.prefix import GroupRequirement, look_up
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.rounding import cdiv
from kvpool.utils.threads import completed

log = RateLimitedLogger(__name__)

Pages = torch.Tensor | Sequence[torch.Tensor]
"""One layer's cache, indexed `[block, head, token, content]`: packed K and V, or a pair of K and V."""


class Pool:
    """A client of the pool. A store that is down, slow or full costs a miss, and raises nothing."""

    def __init__(
        self,
        config: str | Path | Mapping[str, Any] | Settings | None = None,
        *,
        device: str | torch.device = "cpu",
        guest: bool = False,
    ) -> None:
        """`config` is a YAML file, keys to lay over `$KVPOOL_CONFIG`, or `Settings` to take as they are.

        `device` is where the tensors will lie.
        A `guest` is about to exit: it lends no memory to a Mooncake cluster and records no namespace.
        """
        if not isinstance(config, Settings):
            config = load_settings(inline=config) if isinstance(config, Mapping) else load_settings(config)
        self.settings: Settings = config
        self._device = torch.empty(0, device=device).device
        client = StoreContext(self.settings, Role.TOOL if guest else Role.WORKER, device=str(self._device))
        self.store = open_store(client)
        self.namespace: Namespace | None = None
        self._stats, self._guest = client.stats, guest
        self._cleanup = ExitStack()
        self._cleanup.callback(self.store.close)
        self._transfers: TransferWorker | None = None
        self._jobs = itertools.count()
        self._lock = threading.RLock()
        self._closed = False

    def register(self, layers: Sequence[Pages], *, model: str) -> None:
        """Names the cache, once. `model` must change with anything that changes the KV of the same tokens."""
        caches = [[layer] if isinstance(layer, torch.Tensor) else list(layer) for layer in layers]
        tensors = [tensor for layer in caches for tensor in layer]
        if not model or not caches or not all(caches):
            raise ConfigError("register needs a model's name and at least one tensor in each layer.")
        if any(t.dim() != 4 or not t.numel() or t.shape[:3] != tensors[0].shape[:3] for t in tensors):
            raise ConfigError(
                "Each tensor must be indexed [block, head, token, content], with the same first three sizes."
            )
        if any(tensor.device != self._device for tensor in tensors):
            raise ConfigError(f"The pool was opened with device={self._device}; the tensors must lie there.")
        with self._lock:
            if self._transfers or self._closed:
                raise KVPoolError("This pool is closed, or has its tensors already. Open another.")
            self._register(caches, model)

    def lookup(self, tokens: Sequence[int]) -> int:
        """Returns how many leading tokens the pool has, in whole chunks. A later load may find fewer."""
        with self._lock:
            return self._stored(self._chunk_keys(tokens)) * self.chunk_tokens

    def save(self, tokens: Sequence[int], blocks: Sequence[int]) -> int:
        """Stores the whole chunks of `tokens`, whose KV lies in `blocks`. Returns how many tokens, or 0."""
        with self._lock:
            chunk_keys = self._chunk_keys(tokens)
            table = self._table(blocks, len(chunk_keys))
            if not chunk_keys:
                return 0
            job = SaveJob(next(self._jobs), {0: ChunkBlocks(chunk_keys, table)})
            self._ready().save(job).step_computed()
            if not self._ready().finish(job.id):
                return 0
            self._publisher.refresh(None if self._guest else self.namespace, time.monotonic())
            return len(chunk_keys) * self.chunk_tokens

    def load(self, tokens: Sequence[int], blocks: Sequence[int]) -> int:
        """Fills `blocks` for the longest stored prefix of `tokens`, and returns its length.

        A load that fails returns 0, and may have written some of the blocks.
        """
        with self._lock:
            chunk_keys = self._chunk_keys(tokens)
            table = self._table(blocks, len(chunk_keys))
            if not (count := self._stored(chunk_keys)):
                return 0
            job = LoadJob(next(self._jobs), {0: ChunkBlocks(chunk_keys[:count], table[:count])})
            self._ready().load(job)
            return count * self.chunk_tokens if self._ready().finish(job.id) else 0

    def remove(self, tokens: Sequence[int]) -> None:
        """Drops every chunk of `tokens`. Only this call raises `StoreError` if the store fails."""
        with self._lock:
            self.store.remove(self._share.keys(self._chunk_keys(tokens)))

    def close(self) -> None:
        with self._lock:
            self._transfers, self._closed = None, True
            vars(self).pop("_share", None)  # Its section holds the tensors.
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _register(self, caches: list[list[torch.Tensor]], model: str) -> None:
        blocks, _, block_tokens, _ = caches[0][0].shape
        per_chunk = cdiv(self.settings.chunk_tokens, block_tokens)
        self.chunk_tokens = per_chunk * block_tokens
        direct = capabilities_of(self.settings).direct
        translate = opaque_layer if direct else canonical_layer
        section = Section(tuple(translate(str(n), c, blocks) for n, c in enumerate(caches)), per_chunk)
        suffixes = [make_shard_suffix(section.object_bytes, shard=shard) for shard in range(section.shards)]
        self._share = SectionShare(section, 0, suffixes)
        dtypes = sorted({str(t.dtype).removeprefix("torch.") for layer in caches for t in layer})
        # Packed and split K and V make the same objects, and so do blocks of any size.
        shapes: list[Any] = [
            [(t.dtype, t.shape[1]) for t in layer for _ in range(t.shape[3])] for layer in caches
        ]
        if direct:
            shapes = [[(t.dtype, t.shape[1:], t.stride()[1:]) for t in layer] for layer in caches]
        facts = {
            "tag": self.settings.namespace,
            "weights": f"named {model}",
            "dtype": " ".join(dtypes),
            "chunk_tokens": str(self.chunk_tokens),
            "byte_format": f"Python API, {'direct' if direct else 'canonical'}",
            "sections": digest(shapes),
        }
        self.namespace = Namespace(facts, model)
        self._transfers = TransferWorker.open(
            self.store, [self._share], self.settings, self._stats, direct=direct
        )
        self._cleanup.callback(self._transfers.close)
        self._publisher = NamespacePublisher(self.store, lambda task: completed(task()))

    def _ready(self) -> TransferWorker:
        if self._transfers is None:
            raise KVPoolError("This pool is closed." if self._closed else "Call register first.")
        return self._transfers

    def _chunk_keys(self, tokens: Sequence[int]) -> list[ChunkKey]:
        self._ready()
        assert self.namespace is not None
        ids, size, chunks = _integers(tokens, "Token ids"), self.chunk_tokens, [b""]
        for end in range(size, len(ids) + 1, size):
            chunks.append(hashlib.sha256(chunks[-1] + ids[end - size : end].astype("<i8").tobytes()).digest())
        return make_chunk_keys(self.namespace.id, chunks[1:])

    def _table(self, blocks: Sequence[int], chunks: int) -> NDArray[np.int64]:
        section = self._share.section
        needed = chunks * section.blocks_per_object
        ids = _integers(blocks, "Block ids")[:needed]
        if len(ids) < needed:
            raise ConfigError(f"These tokens fill {needed} blocks, and only {len(ids)} are given.")
        if len(np.unique(ids)) < needed or not ((ids >= 0) & (ids < section.num_blocks)).all():
            raise ConfigError(f"Block ids must be distinct, and from 0 to {section.num_blocks - 1}.")
        return ids.reshape(chunks, section.blocks_per_object)

    def _stored(self, chunk_keys: Sequence[ChunkKey]) -> int:
        try:
            found = look_up(self.store, {0: GroupRequirement(self._share.suffixes)}, 0, chunk_keys, ())
            return found.longest(0, len(chunk_keys))
        except StoreError as error:
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
            return 0


def _integers(values: Any, what: str) -> NDArray[np.int64]:
    with suppress(TypeError, OverflowError):
        plain = values.tolist() if hasattr(values, "tolist") else values
        return np.fromiter(map(operator.index, plain), np.int64)
    raise ConfigError(f"{what} must be a flat sequence of integers.")
