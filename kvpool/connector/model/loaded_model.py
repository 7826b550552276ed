"""What a scheduler knows of the weights and adapters that its workers have loaded.

After a call that may have changed them, the model is in doubt. The next step that serves a request then
carries a check, and each rank's `ModelMonitor` answers it. The check comes no sooner, because the weights may
be asleep or half written until then. Everything runs on the scheduler's thread, except `on_call`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager

from kvpool.connector.identity.namespace import with_loaded_weights
from kvpool.connector.metadata import ModelCheck, ModelReport
from kvpool.connector.model import worker_calls
from kvpool.connector.model.worker_calls import CallEffect
from kvpool.namespace import Namespace, digest
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

CHECK_PATIENCE_STEPS = 32
"""A check with no answer after so many steps went with a step that failed, and is made again."""


class ModelObserver(Protocol):
    """A connector's scheduler, as far as it must act on what becomes of the model."""

    def on_weights_checked(self, have_changed: bool) -> None: ...
    def on_adapter_loaded(self, adapter_id: int, identity: str | None) -> None: ...
    def on_step_failed(self) -> None: ...
    def on_cache_emptied(self, effect: CallEffect, cache_manager: KVCacheManager | None) -> None: ...


@dataclass
class _OpenCheck:
    follows_write: bool
    answers: dict[int, ModelReport]


class LoadedModel:
    """Follows an engine's weights and adapters, and names the namespace that the weights belong to."""

    namespace: Namespace
    """Set by `start`."""

    def __init__(self, config: VllmConfig, ranks: int, observer: ModelObserver) -> None:
        self._config, self._ranks, self._observer = config, ranks, observer
        parallel = config.parallel_config
        # Other engines hold some of the experts, or they move between ranks. No fingerprint here covers them.
        self._has_unseen_experts = parallel.enable_eplb or (
            parallel.data_parallel_size > 1 and config.model_config.is_moe
        )
        self.adapters: dict[int, str | None] = {}
        """By id, the identity of each adapter that the workers hold. None if it is unknown or differs."""
        self._adapters_by_rank: dict[int, dict[int, str | None]] = {}
        self._doubts: set[CallEffect] = set()
        self._open_checks: dict[ModelCheck, _OpenCheck] = {}
        self._is_unverifiable = False

    def start(self, namespace: Namespace) -> None:
        """Begins to follow the model, whose first weights belong to `namespace`."""
        self.namespace = self._first_namespace = namespace
        worker_calls.listen(self._config, self)

    @property
    def in_doubt(self) -> bool:
        """Whether `namespace` or `adapters` may be out of date."""
        return bool(self._doubts or self._open_checks)

    @property
    def weights_in_doubt(self) -> bool:
        """Whether `namespace` may be out of date. A check of the weights will then come, and be reported."""
        is_due = bool(self._doubts - {CallEffect.CHANGES_ADAPTERS})
        return is_due or any(check.weights for check in self._open_checks)

    @property
    def is_being_checked(self) -> bool:
        return bool(self._open_checks)

    def doubt(self) -> None:
        """Notes that the weights may have changed, as a connector reset or a wake suggests."""
        self._doubts.add(CallEffect.MOVES_WEIGHTS)

    def on_call(self, effect: CallEffect, cache_manager: KVCacheManager | None = None) -> None:
        if effect not in (CallEffect.EMPTIES_PREFIX_CACHE, CallEffect.EMPTIES_ENCODER_CACHE):
            self._doubts.add(effect)
            return
        self._observer.on_cache_emptied(effect, cache_manager)
        if worker_calls.model_is_within_reach():
            self.doubt()  # A trainer in this process writes the weights itself, and then resets the caches.

    def take_check(self, step: int, serves_requests: bool) -> ModelCheck | None:
        """Returns the check that this step must carry, if any."""
        for check in [each for each in self._open_checks if step - each.step > CHECK_PATIENCE_STEPS]:
            lost = self._open_checks.pop(check)
            self._doubts.add(CallEffect.WRITES_WEIGHTS if lost.follows_write else CallEffect.MOVES_WEIGHTS)
        if not (self._doubts and serves_requests):
            return None
        doubts, self._doubts = self._doubts, set()
        check = ModelCheck(step, weights=doubts != {CallEffect.CHANGES_ADAPTERS})
        self._open_checks[check] = _OpenCheck(CallEffect.WRITES_WEIGHTS in doubts, {})
        return check

    def on_reports(self, reports: Iterable[ModelReport]) -> None:
        for report in reports:
            self._note_adapters(report)
            if report.step_failed:
                self._observer.on_step_failed()
            if report.check and (check := self._open_checks.get(report.check)):
                check.answers[report.rank] = report
                if len(check.answers) == self._ranks:
                    del self._open_checks[report.check]
                    if report.check.weights:
                        self._observer.on_weights_checked(self._move_to(self._namespace_after(check)))

    def _note_adapters(self, report: ModelReport) -> None:
        before = self._adapters_by_rank.get(report.rank, {})
        self._adapters_by_rank[report.rank] = report.adapters
        self.adapters = {}
        for adapters in self._adapters_by_rank.values():
            for number, identity in adapters.items():
                self.adapters[number] = identity if self.adapters.get(number, identity) == identity else None
        for number, identity in report.adapters.items() - before.items():
            self._observer.on_adapter_loaded(number, identity)

    def _namespace_after(self, check: _OpenCheck) -> Namespace:
        answers = [answer for _, answer in sorted(check.answers.items())]
        self._is_unverifiable |= self._has_unseen_experts and check.follows_write
        if self._is_unverifiable or not all(answer.fingerprint for answer in answers):
            return self._first_namespace.private("unverifiable weights")
        if all(answer.unchanged for answer in answers):
            return self._first_namespace
        return with_loaded_weights(self._first_namespace, digest([answer.fingerprint for answer in answers]))

    def _move_to(self, namespace: Namespace) -> bool:
        """Takes this namespace, and returns whether it is another."""
        if namespace.id == self.namespace.id:
            return False
        self.namespace = namespace
        if namespace is self._first_namespace:
            log.info(
                "The engine has its first weights again, and kvpool is back in namespace %s.",
                namespace.id.hex(),
            )
        elif "private" in namespace.facts:
            log.fault(
                "The weights may have changed, and kvpool cannot verify them. It shares with no other engine."
            )
        else:
            log.info(
                "The weights have changed. kvpool now uses namespace %s, as do engines with the same update.",
                namespace.id.hex(),
            )
        return True
