"""One rank's lookups, loads and saves, for SGLang's engine or for a program that drives the backend."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.keys import KEY_FORMAT, ChunkKey, make_chunk_key
from kvpool.namespace import Namespace
from kvpool.namespace.start_log import log_backend, log_namespace
from kvpool.sglang.adapters import AdapterIdentities
from kvpool.sglang.comparisons import PageComparisons
from kvpool.sglang.drafter import DrafterPages
from kvpool.sglang.engine import SGLangEngine
from kvpool.sglang.host_pool import HostPages
from kvpool.sglang.identity import RankReport, engine_namespace, namespace_without_engine
from kvpool.sglang.late_saves import LateSaveGuard
from kvpool.sglang.prompts import PromptTagger, TreePrompt
from kvpool.sglang.ranks import RankPart, stored_layout
from kvpool.sglang.reports import PromptReports, chunk_bytes
from kvpool.sglang.search import PageSearch
from kvpool.sglang.sglang_settings import sort_settings
from kvpool.sglang.transfers import GROUP, PageTransfers
from kvpool.sglang.weights import WeightWatch
from kvpool.store import Store, StoreContext
from kvpool.transfer import SectionShare
from kvpool.transfer.distance import TOLERANCES
from kvpool.transfer.pool_size import wait_for_pool_size
from kvpool.transfer.prefix import GroupRequirement, look_up
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

SMALL_PAGE_TOKENS = 16


class PageClient(ABC):
    """Takes SGLang's hashes of consecutive pages. `slots` say where in the host pool each page lies."""

    namespace: Namespace
    transfers: PageTransfers

    @abstractmethod
    def lookup(self, hashes: Sequence[str], prefix_keys: Sequence[object]) -> int:
        """Returns how many of the first pages the pool has."""

    @abstractmethod
    def load(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> int:
        """Returns how many of the first pages it has filled."""

    @abstractmethod
    def save(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> bool:
        """Returns False if the store failed. A page that must not be pooled is no failure."""

    def close(self) -> None:
        self.transfers.close()


class SchedulerClient(PageClient):
    """Finds the prompt of each call in its `prefix_keys`. A call that has none leaves the pool alone."""

    def __init__(
        self, engine: SGLangEngine, config: Any, pool: Any, store: Store, context: StoreContext
    ) -> None:
        settings, model = context.settings, engine.runner.model_config
        pages = HostPages.of(pool, engine.runner.kv_cache_dtype)
        part = RankPart.of(config, pages, model.get_total_num_kv_heads(), store.info().place)
        wait_for_pool_size(store, logs=context.leads_ranks)
        reports = engine.gather(RankReport.of(engine, settings, pages, part))
        parts = [report.part for report in reports]
        self._engine, self._store, self._is_writer = engine, store, part.is_writer(parts)
        share = _share(pages, part, KEY_FORMAT, pool.target_layer_num)
        self.transfers = PageTransfers(store, share, settings, context.stats)
        self.drafter: DrafterPages | None = None
        """Set if the drafter has a host pool of its own. A hit then needs its pages too."""
        self._comparisons = None
        if self._is_writer and share.values:
            names = sorted({each.name for each in parts})
            tolerance, audited = _tolerance(settings, model, pages), settings.audit_fraction / len(names)
            self._comparisons = PageComparisons(store, self.transfers, tolerance, audited, part.name, names)
        self.namespace = engine_namespace(engine, reports, pages.page_tokens)
        self._search = PageSearch(store, self.namespace, share.suffixes)
        self._late_saves = LateSaveGuard(engine, store, settings)
        nonce = reports[0].nonce
        adapters = AdapterIdentities(engine, sort_settings(engine.arguments)["adapter"], nonce)
        # The first rank of each group speaks for it.
        self._reports = PromptReports(engine, store, self.namespace, part.stage == part.rank == 0)
        weights = WeightWatch(engine, self.namespace, nonce, self._on_new_weights)
        PromptTagger(engine, weights, adapters, self._reports.on_prefetch)
        self._is_first = part == parts[0]
        if self._is_first:
            _log_pool(settings, store, self.namespace, engine.cached_tokens)

    def close(self) -> None:
        super().close()
        self._reports.close()

    def lookup(self, hashes: Sequence[str], prefix_keys: Sequence[object]) -> int:
        search, prompt, pages = self._place(hashes, prefix_keys)
        if prompt is None:
            return 0
        result = search.find(prompt, pages).found
        found = result.longest(pages.start, pages.stop) - pages.start
        if found and self.drafter:
            found = self.drafter.count_present(prompt.own_keys[pages.start : pages.start + found])
        prompt.tiers += [result.tier_names[tier - 1] for tier in result.tiers[GROUP][:found]]
        if found and self._comparisons and self._comparisons.withholds(prompt.own_keys[pages.start]):
            return 0
        return found

    def load(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> int:
        search, prompt, pages = self._place(hashes, prefix_keys)
        if prompt is None:
            return 0
        keys, started = prompt.own_keys, time.monotonic()
        origins = (
            search.find(prompt, pages).origins(keys, {GROUP: pages}) if search.peers(prompt, True) else {}
        )
        loaded = self.transfers.load(keys[pages.start : pages.stop], slots, origins)
        prompt.load_seconds += time.monotonic() - started
        if loaded and self._is_first:
            log.first("kvpool has had its first hit: it loaded %d tokens.", loaded * prompt.page_tokens)
        return loaded

    def save(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> bool:
        search, prompt, pages = self._place(hashes, prefix_keys)
        if prompt is None or not (self._is_writer and self._late_saves.allows(prompt)):
            return True
        if self._comparisons:
            self._comparisons.before_save(search, prompt, pages, slots)
        self._reports.on_save(prompt, pages.stop)
        return self.transfers.save(prompt.own_keys[pages.start : pages.stop], slots)

    def load_draft(
        self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]
    ) -> int:
        _, prompt, pages = self._place(hashes, prefix_keys)
        if prompt is None or self.drafter is None:
            return 0
        return self.drafter.transfers.load(prompt.own_keys[pages.start : pages.stop], slots, {})

    def save_draft(
        self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]
    ) -> bool:
        _, prompt, pages = self._place(hashes, prefix_keys)
        if prompt is None or self.drafter is None or not self._late_saves.allows(prompt):
            return True
        return self.drafter.transfers.save(prompt.own_keys[pages.start : pages.stop], slots)

    def _place(
        self, hashes: Sequence[str], prefix_keys: Sequence[object]
    ) -> tuple[PageSearch, TreePrompt | None, range]:
        """Returns a call's prompt and pages, unless it has none to pool or began under other weights."""
        search, prompt = self._search, next(iter(prefix_keys), None)
        if isinstance(prompt, TreePrompt) and prompt.namespace == search.namespace.id:
            search.keep_on_record()
            if pages := prompt.pages(hashes):
                return search, prompt, pages
        return search, None, range(0)

    def _on_new_weights(self, namespace: Namespace) -> None:
        if namespace.id != self.namespace.id:
            log.info("The weights have changed, so kvpool now uses namespace %s.", namespace.id.hex())
            self.namespace = namespace
            self._search = PageSearch(self._store, namespace, self.transfers.share.suffixes)
            # SGLang would otherwise never save again what it has saved under the old weights.
            self._engine.tree.storage_existence_cache.clear()


class HashClient(PageClient):
    """Names pages by their hashes alone, where no scheduler can tell their prompts. It has no peers."""

    def __init__(self, config: Any, pool: Any, store: Store, context: StoreContext) -> None:
        pages, self._store = HostPages.of(pool, pool.dtype), store
        part = RankPart.of(config, pages, None, None)
        self.namespace = namespace_without_engine(config, context.settings, pages, part)
        share = _share(pages, part, 1, pool.target_layer_num)
        self.transfers = PageTransfers(store, share, context.settings, context.stats)

    def lookup(self, hashes: Sequence[str], prefix_keys: Sequence[object]) -> int:
        requirements = {GROUP: GroupRequirement(self.transfers.share.suffixes)}
        return look_up(self._store, requirements, 0, self._keys(hashes), ()).longest(0, len(hashes))

    def load(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> int:
        return self.transfers.load(self._keys(hashes), slots, {})

    def save(self, hashes: Sequence[str], prefix_keys: Sequence[object], slots: NDArray[np.int64]) -> bool:
        return self.transfers.save(self._keys(hashes), slots)

    def _keys(self, hashes: Sequence[str]) -> list[ChunkKey]:
        return [make_chunk_key(self.namespace.id, hashlib.sha256(each.encode()).digest()) for each in hashes]


def _share(pages: HostPages, part: RankPart, key_format: int, model_layers: int) -> SectionShare:
    layout = stored_layout([part], pages.page_tokens, key_format)
    suffixes = [layout.suffix(layout.sections[0], head) for head in part.heads]
    check = pages.finite_check(model_layers)
    return SectionShare(pages.section, GROUP, suffixes, check=check, values=pages.values)


def _tolerance(settings: Settings, model: Any, pages: HostPages) -> float:
    """Returns the tolerance of the coarsest type that the model computes or caches in."""
    coarsest = TOLERANCES[torch.float8_e4m3fn]
    found = max(TOLERANCES.get(dtype, coarsest) for dtype in (model.dtype, pages.dtype))
    return settings.compare_tolerance or (coarsest if model.quantization else found)


def _log_pool(settings: Settings, store: Store, namespace: Namespace, own_tokens: int) -> None:
    assert namespace.sharing is not None
    info, layout = store.info(), namespace.sharing.layout
    size, tokens = chunk_bytes(layout), layout.chunk_tokens
    for warning in info.warnings:
        log.warning("%s", warning)
    log_backend(settings, info, None if info.capacity is None else info.capacity // size * tokens, own_tokens)
    log_namespace(namespace, tokens, size)
    if tokens < SMALL_PAGE_TOKENS:
        log.warning(
            "With --page-size %d, kvpool's objects are small and slow to move. Pass --page-size 64.", tokens
        )
