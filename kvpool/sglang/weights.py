"""Follows an engine's weights through online updates, of which SGLang tells its backend nothing.

Every call that may change them is wrapped. Afterwards the ranks take a fingerprint, which names the new
namespace. SGLang may keep its own cache across an update, and KV that is computed on top of that belongs to
neither set of weights, so the pool is then left alone until that cache is flushed. The wrappers only observe,
and the scheduler's thread makes every call here.
"""

import inspect
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from kvpool.namespace import Namespace, digest
from kvpool.namespace.fingerprint import fingerprint
from kvpool.sglang.engine import SGLangEngine, wrap
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_LEAVE_WEIGHTS_ALONE = {
    *("init_weights_update_group", "destroy_weights_update_group", "get_weights_by_name"),
    *("save_remote_model", "save_sharded_model"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
}
"""Any other public method of SGLang's weight updater counts as an update."""


class WeightWatch:
    """Says which namespace an engine's KV belongs to now."""

    def __init__(
        self, engine: SGLangEngine, first: Namespace, nonce: str, on_change: Callable[[Namespace], None]
    ) -> None:
        """`nonce` is the same on all ranks, and on no others. `on_change` hears of each new namespace."""
        self._engine, self._first, self._nonce, self._on_change = engine, first, nonce, on_change
        self._first_fingerprint = self._fingerprint()
        self._current: Namespace | None = first
        """None while the weights are half written or asleep."""
        self._cached: set[bytes | None] = set()
        """The namespaces of which the engine's own cache may have KV."""
        self._steps = self._updates = 0
        wrap(engine.controller, "reset", self._flush)
        for name, _ in inspect.getmembers(SchedulerWeightUpdaterManager, inspect.isfunction):
            if not name.startswith("_") and name not in _LEAVE_WEIGHTS_ALONE:
                wrap(SchedulerWeightUpdaterManager, name, self._update)

    def use(self) -> Namespace | None:
        """Returns the namespace for a transfer that begins now, or None if it must not use the pool."""
        self._cached.add(self._current.id if self._current else None)
        if len(self._cached) == 1:
            return self._current
        log.fault(
            "SGLang's cache has KV from before a weight update, so kvpool neither loads nor saves. "
            "POST /flush_cache ends that."
        )
        return None

    def _flush(self, reset: Callable[[], None]) -> None:
        reset()
        self._cached.clear()
        self._steps = self._engine.scheduler.forward_ct

    def _update(self, call: Callable[..., Any], updater: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._steps != (steps := self._engine.scheduler.forward_ct):
            self._cached.add(self._current.id if self._current else None)
        self._steps, self._current = steps, None
        result = call(updater, *arguments, **keywords)
        if updater._session is None and GPU_MEMORY_TYPE_WEIGHTS not in updater.offload_tags:
            self._current = self._identify()
            self._on_change(self._current)
        return result

    def _identify(self) -> Namespace:
        self._updates += 1
        found = self._fingerprint()
        if found and found == self._first_fingerprint:
            return self._first
        # Where the first weights came from no longer matters, so replicas that started on dummy ones share.
        outdated = {"drafter_weights", *([] if "simulated" in self._first.facts else ["private"])}
        facts = {name: value for name, value in self._first.facts.items() if name not in outdated}
        if found and "other_weights" not in facts:
            return self._first.with_only(facts | {"weights": f"updated {found}"})
        return self._first.with_facts(private=f"unidentified update ({self._nonce} {self._updates})")

    def _fingerprint(self) -> str | None:
        """Returns a digest of all ranks' weights, or None. One rank's KV depends on the others' too."""
        if not self._engine.ranks_update_together:
            return None
        found = self._engine.gather(fingerprint(*self._engine.models))
        return digest(found) if all(found) else None
