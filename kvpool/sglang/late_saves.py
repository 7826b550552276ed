"""Keeps SGLang from writing back KV that the pool must no longer have.

By default SGLang saves a page once, as soon as it is computed, so only the saves in its queue can be older
than an erasure. With another write policy, or with a host pool that is only a buffer, it may save a page much
later, from a cache that outlasts an erasure and knows no age.
"""

import threading
from collections.abc import Callable

from kvpool.config import Settings
from kvpool.erasure import EVERYTHING
from kvpool.erasure.watch import ErasureWatch
from kvpool.errors import ConfigError
from kvpool.keys import tenant_id
from kvpool.sglang.engine import SGLangEngine, wrap
from kvpool.sglang.prompts import TreePrompt
from kvpool.store import Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


class LateSaveGuard:
    """Tells which saves may hold KV from before an erasure that covers them. The lock guards the looks."""

    def __init__(self, engine: SGLangEngine, store: Store, settings: Settings) -> None:
        self._engine, self._watch, self._lock = engine, ErasureWatch(store, settings), threading.Lock()
        if settings.max_age and self._saves_late(engine.arguments["hicache_write_policy"]):
            raise ConfigError(
                "kvpool cannot keep to max_age where SGLang saves KV long after computing it. Pass "
                "--hicache-write-policy write_through and --hicache-host-memory-mode cache."
            )
        self._known_at_flush = self._watch.look()
        wrap(engine.controller, "reset", self._flush)

    def allows(self, prompt: TreePrompt) -> bool:
        scopes = EVERYTHING, tenant_id(prompt.key.cache_salt), prompt.namespace
        with self._lock:
            if self._watch.is_due:
                self._watch.look()
            erasures = [each for each in self._watch.seen[self._known_at_flush :] if each.scope in scopes]
        if not self._saves_late(self._engine.controller.write_policy):
            return all(each.time < prompt.queued_at for each in erasures)
        if erasures:
            log.fault(
                "SGLang's own cache may have KV from before `kvpool clear`, so kvpool saves nothing that the "
                "command covered. POST /flush_cache erases that KV, and ends this."
            )
        return not erasures

    def _saves_late(self, policy: str) -> bool:
        return policy != "write_through" or self._engine.arguments["hicache_host_memory_mode"] != "cache"

    def _flush(self, reset: Callable[[], None]) -> None:
        reset()
        if self._saves_late(self._engine.controller.write_policy):
            with self._lock:
                self._known_at_flush = self._watch.look()
