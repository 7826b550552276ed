"""`KVPoolStorage`, the class that SGLang loads with `--hicache-storage-backend dynamic`.

Each rank has one. The scheduler's thread builds it, and SGLang then has a thread each for lookups, loads and
saves. A store that is down, slow or full makes a call report a miss.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName, PoolTransferResult

from kvpool.config import Settings, load_settings
from kvpool.errors import ConfigError, StoreError, UnsupportedError
from kvpool.sglang.clients import HashClient, PageClient, SchedulerClient
from kvpool.sglang.drafter import DrafterPages
from kvpool.sglang.engine import SGLangEngine
from kvpool.sglang.host_pool import unsupported_cache
from kvpool.store import Role, StoreContext, capabilities_of, open_store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_SGLANGS_KEYS = {
    *("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size"),
}
"""Every other key of the extra config is a setting of kvpool's."""
_ONLY_FOR_VLLM = {"chunk_tokens", "decline_slow_hits", "layerwise", "save_decode"}


class KVPoolStorage(HiCacheStorage):
    """Saves the pages of SGLang's host pool in kvpool, and loads them from there."""

    requires_rank_local_backup = True
    """Has SGLang call every rank. kvpool picks the writers itself, since each host may have its own pool."""

    def __init__(self, storage_config: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        self._config, self._engine = storage_config, SGLangEngine.find()
        self.settings = _settings(storage_config.extra_config or {})
        if storage_config.extra_config is not None:
            # SGLang reads this next. Without it, it would copy each page once more and pass no prefix keys.
            storage_config.extra_config["interface_v1"] = 1
        self._cleanup = ExitStack()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config = self._config
        context = StoreContext(
            self.settings,
            Role.WORKER,
            ranks=config.tp_size * config.pp_size,
            leads_ranks=config.tp_rank == config.pp_rank == 0,
        )
        if self._engine:
            context = self._engine.describe_to_store(context, config, mem_pool_host)
        self._context, self.store = context, open_store(context)
        self._cleanup.callback(self.store.close)
        self.client: PageClient = (
            SchedulerClient(self._engine, config, mem_pool_host, self.store, context)
            if self._engine
            else HashClient(config, mem_pool_host, self.store, context)
        )
        self._cleanup.callback(self.client.close)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name == PoolName.KV:
            return
        if host_pool_name != PoolName.DRAFT or self._engine is None:
            raise unsupported_cache(f"it has a second host pool, called {host_pool_name}")
        drafter = DrafterPages(
            self._engine.draft_runners[0], self._config, host_pool, self.store, self._context
        )
        self._cleanup.callback(drafter.transfers.close)
        self._scheduler_client.drafter = drafter

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        try:
            return self.client.lookup(keys, _prefix_keys(extra_info)) if self.settings.load else 0
        except StoreError as error:
            log.fault("A kvpool lookup failed, and counts as a miss: %s", error)
            return 0

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._load(self.client.load, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._save(self.client.save, keys, host_indices, extra_info)

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> PoolTransferResult:
        """SGLang uses this second interface only for further host pools, so here only for a drafter's."""
        found = self.batch_exists(keys, extra_info)
        return PoolTransferResult(found, {PoolName.KV: found, PoolName.DRAFT: found})

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        load = self._scheduler_client.load_draft
        return {each.name: self._load(load, each.keys, each.host_indices, extra_info) for each in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        save = self._scheduler_client.save_draft
        return {each.name: self._save(save, each.keys, each.host_indices, extra_info) for each in transfers}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, *arguments: object, **keywords: object) -> NoReturn:
        """SGLang's base class demands this older interface, which the constructor has turned off."""
        raise UnsupportedError("kvpool moves pages only through batch_get_v1 and batch_set_v1.")

    set = batch_get = batch_set = get

    def clear(self) -> None:
        """Removes the namespace of the engine's current weights, for `/hicache/storage-backend/clear`."""
        self.store.clear(self.client.namespace.id)

    def close(self) -> None:
        self._cleanup.close()

    @property
    def _scheduler_client(self) -> SchedulerClient:
        assert isinstance(self.client, SchedulerClient)
        return self.client

    def _load(
        self, load: Callable[..., int], keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any
    ) -> list[bool]:
        try:
            loaded = load(keys, _prefix_keys(extra_info), self._slots(host_indices))
        except StoreError as error:
            log.fault("A kvpool load failed, which costs a recompute: %s", error)
            loaded = 0
        return [page < loaded for page in range(len(keys))]

    def _save(
        self, save: Callable[..., bool], keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any
    ) -> list[bool]:
        try:
            return [save(keys, _prefix_keys(extra_info), self._slots(host_indices))] * len(keys)
        except StoreError as error:
            log.fault("A kvpool save failed, and is dropped: %s", error)
            return [False] * len(keys)

    def _slots(self, host_indices: torch.Tensor) -> NDArray[np.int64]:
        """Returns the host pool's pages, which SGLang names by the place of each of their tokens."""
        size = self.mem_pool_host.page_size
        slots: NDArray[np.int64] = host_indices.cpu().numpy()[::size].astype(np.int64) // size
        return slots


def _prefix_keys(extra_info: Any) -> Sequence[object]:
    return (extra_info and extra_info.prefix_keys) or ()


def _settings(extra_config: Mapping[str, Any]) -> Settings:
    settings = load_settings(inline={k: value for k, value in extra_config.items() if k not in _SGLANGS_KEYS})
    if capabilities_of(settings).direct:
        raise ConfigError("Under SGLang, kvpool needs transfer: staged. Only vLLM can use transfer: direct.")
    if unused := sorted(_ONLY_FOR_VLLM & settings.model_fields_set):
        log.warning_once("These settings of kvpool's have no effect under SGLang: %s.", ", ".join(unused))
    return settings
