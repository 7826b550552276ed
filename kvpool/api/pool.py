"""`Pool`, which saves and loads the KV in a caller's tensors.

Any thread may call a `Pool`. Calls take turns under one lock, and each returns once its copies have ended.
"""

import itertools
import operator
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.api.cache import RegisteredCache
from kvpool.api.engine_cache import EngineCache, record_by_checkpoint, record_by_id
from kvpool.api.named_cache import NamedCache
from kvpool.config import Settings, load_settings
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.keys import ChunkKey, size_of
from kvpool.namespace import Namespace
from kvpool.namespace.registry import NamespacePublisher
from kvpool.store import Role, StoreContext, capabilities_of, open_store
from kvpool.traffic import ReportedModel
from kvpool.traffic.loads_and_saves import LoadAndSaveReports
from kvpool.traffic.tiers import tokens_by_tier
from kvpool.transfer import ChunkBlocks, FetchPlan, LoadJob, SaveJob, TransferWorker
from kvpool.transfer.peer_prefix import PooledPrefix
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import completed

log = RateLimitedLogger(__name__)

Pages = torch.Tensor | Sequence[torch.Tensor]
"""One layer's cache, indexed `[block, head, token, content]`: packed K and V, or a pair of K and V."""


class _Prompt(NamedTuple):
    tokens: NDArray[np.int64]
    salt: str
    keys: list[ChunkKey]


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

    def register(
        self,
        layers: Sequence[Pages],
        *,
        model: str | None = None,
        checkpoint: str | Path | None = None,
        namespace: str | None = None,
    ) -> None:
        """Names the cache, once, in one of three ways.

        `model` is a name of the caller's, which must change with anything that changes the KV of the same
        tokens. To share with engines, give their `checkpoint` directory, or a `namespace` id of theirs.
        """
        caches = [[layer] if isinstance(layer, torch.Tensor) else list(layer) for layer in layers]
        tensors = [tensor for layer in caches for tensor in layer]
        if sum(map(bool, (model, checkpoint, namespace))) != 1 or not caches or not all(caches):
            raise ConfigError(
                "register needs a model's name and at least one tensor in each layer. "
                "A checkpoint or a namespace can stand in for the name."
            )
        if any(t.dim() != 4 or not t.numel() or t.shape[:3] != tensors[0].shape[:3] for t in tensors):
            raise ConfigError(
                "Each tensor must be indexed [block, head, token, content], with the same first three sizes."
            )
        if any(tensor.device != self._device for tensor in tensors):
            raise ConfigError(f"The pool was opened with device={self._device}; the tensors must lie there.")
        with self._lock:
            if self._transfers or self._closed:
                raise KVPoolError("This pool is closed, or has its tensors already. Open another.")
            if model:
                return self._register(NamedCache(self.settings, caches, model))
            if capabilities_of(self.settings).direct:
                raise ConfigError("To share with engines, the pool needs transfer: staged.")
            if checkpoint:
                record = record_by_checkpoint(self.store, checkpoint, self.settings.namespace, caches)
            else:
                record = record_by_id(self.store, str(namespace), caches)
            self._register(EngineCache(self.store, caches, record))

    def lookup(self, tokens: Sequence[int], *, salt: str | None = None) -> int:
        """Returns how many leading tokens the pool has, in whole chunks. A later load may find fewer."""
        with self._lock:
            return self._stored(self._prompt(tokens, salt))[1] * self.chunk_tokens

    def save(self, tokens: Sequence[int], blocks: Sequence[int], *, salt: str | None = None) -> int:
        """Stores the whole chunks of `tokens`, whose KV lies in `blocks`. Returns how many tokens, or 0."""
        with self._lock:
            prompt = self._prompt(tokens, salt)
            table = self._table(blocks, count := len(prompt.keys))
            if not count:
                return 0
            # A load has filled only the window, so the blocks before that may hold anything.
            groups = self._cache.requirements(prompt.salt)
            chunks = {group: each.chunks(0, count) for group, each in groups.items()}
            job = SaveJob(next(self._jobs), self._chunk_blocks(prompt, table, chunks))
            self._ready().save(job).step_computed()
            if not self._ready().finish(job.id):
                return 0
            self._reports.on_save(prompt.keys, len(prompt.tokens), prompt.salt)
            self._publisher.refresh(None if self._guest else self.namespace, time.monotonic())
            return count * self.chunk_tokens

    def load(self, tokens: Sequence[int], blocks: Sequence[int], *, salt: str | None = None) -> int:
        """Fills `blocks` for the longest stored prefix of `tokens`, and returns its length.

        A layer with a sliding window gets only the window. A load that fails returns 0, and may have written
        some of the blocks.
        """
        with self._lock:
            prompt = self._prompt(tokens, salt)
            table = self._table(blocks, len(prompt.keys))
            started, hit = time.monotonic(), self._load(prompt, table)
            self._reports.on_load(
                prompt.keys, len(prompt.tokens), prompt.salt, hit, time.monotonic() - started
            )
            return sum(hit.values())

    def remove(self, tokens: Sequence[int], *, salt: str | None = None) -> None:
        """Drops every chunk of `tokens`. Only this call raises `StoreError` if the store fails."""
        with self._lock:
            prompt = self._prompt(tokens, salt)
            self.store.remove(self._cache.copies_of(prompt.tokens, prompt.salt))

    def close(self) -> None:
        with self._lock:
            self._transfers, self._closed = None, True
            vars(self).pop("_cache", None)  # Its sections hold the tensors.
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _register(self, cache: RegisteredCache) -> None:
        self._cache, self.namespace, self.chunk_tokens = cache, cache.namespace, cache.chunk_tokens
        self._transfers = TransferWorker.open(
            self.store, cache.shares, self.settings, self._stats, direct=capabilities_of(self.settings).direct
        )
        self._cleanup.callback(self._transfers.close)
        self._publisher = NamespacePublisher(self.store, lambda task: completed(task()))
        chunk_bytes = sum(
            size_of(suffix) for each in cache.requirements("").values() for suffix in each.suffixes
        )
        model = ReportedModel.of(cache.namespace, cache.chunk_tokens, chunk_bytes)
        self._reports = LoadAndSaveReports(self.store, model)
        self._cleanup.callback(self._reports.close)

    def _load(self, prompt: _Prompt, table: NDArray[np.int64]) -> dict[str, int]:
        """Returns the tokens that were loaded, by tier."""
        prefix, count = self._stored(prompt)
        if not (prefix and count):
            return {}
        chunks = {group: each.chunks(0, count) for group, each in prefix.found.requirements.items()}
        plan = FetchPlan(origins=prefix.origins(prompt.keys, chunks))
        job = LoadJob(next(self._jobs), self._chunk_blocks(prompt, table, chunks), plan=plan)
        self._ready().load(job)
        if not self._ready().finish(job.id):
            return {}
        return tokens_by_tier(prefix.found, range(count * self.chunk_tokens), self.chunk_tokens)

    def _ready(self) -> TransferWorker:
        if self._transfers is None:
            raise KVPoolError("This pool is closed." if self._closed else "Call register first.")
        return self._transfers

    def _prompt(self, tokens: Sequence[int], salt: str | None) -> _Prompt:
        self._ready()
        if not isinstance(salt, str | None):
            raise ConfigError("A salt must be text, as vLLM's cache_salt is.")
        ids = _integers(tokens, "Token ids")
        return _Prompt(ids, salt or "", self._cache.chunk_keys(ids, salt or ""))

    def _table(self, blocks: Sequence[int], chunks: int) -> NDArray[np.int64]:
        section, per_chunk = self._cache.shares[0].section, self.chunk_tokens // self._cache.block_tokens
        needed = chunks * per_chunk
        ids = _integers(blocks, "Block ids")[:needed]
        if len(ids) < needed:
            raise ConfigError(f"These tokens fill {needed} blocks, and only {len(ids)} are given.")
        if len(np.unique(ids)) < needed or not ((ids >= 0) & (ids < section.num_blocks)).all():
            raise ConfigError(f"Block ids must be distinct, and from 0 to {section.num_blocks - 1}.")
        return ids.reshape(chunks, per_chunk)

    def _chunk_blocks(
        self, prompt: _Prompt, table: NDArray[np.int64], chunks: Mapping[int, range]
    ) -> dict[int, ChunkBlocks]:
        by_group = {}
        for group, span in chunks.items():
            rows, size = slice(span.start, span.stop), self._cache.shares[group].section.blocks_per_object
            by_group[group] = ChunkBlocks(prompt.keys[rows], table[rows, -size:])
        return by_group

    def _stored(self, prompt: _Prompt) -> tuple[PooledPrefix | None, int]:
        """Returns what the store has of a prompt, and how many of its chunks that makes up."""
        try:
            prefix = self._cache.find(self.store, *prompt)
        except StoreError as error:
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
            return None, 0
        return prefix, prefix.found.longest(0, len(prompt.keys))


def _integers(values: Any, what: str) -> NDArray[np.int64]:
    with suppress(TypeError, OverflowError):
        plain = values.tolist() if hasattr(values, "tolist") else values
        return np.fromiter(map(operator.index, plain), np.int64)
    raise ConfigError(f"{what} must be a flat sequence of integers.")
