"""Keeps an engine moving whose steps compute nothing: it must neither deadlock nor starve our threads."""

import time
from collections.abc import Iterable

from vllm import envs

from kvpool.connector import compat
from kvpool.connector.base import waiting_for_encodings
from kvpool.connector.metrics import MissReason
from kvpool.connector.scheduler.state import RequestPhase, RequestState

MAX_IDLE_REFUSALS = 50
"""A hit is withdrawn once vLLM has found no room for it in so many steps in a row that did nothing else."""
PAUSE_SECONDS = 0.001
"""vLLM's engine process pauses so long after a step with nothing to compute."""


class IdleSteps:
    """Follows whether the last step did anything, and says what a waiting request must do if not."""

    def __init__(self) -> None:
        self._was_idle = False
        """The last step computed nothing, and no job was open."""
        self._keeps_waiting_order = compat.keeps_waiting_order()
        self._is_in_callers_process = not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        self._last_empty_step = -PAUSE_SECONDS

    def on_step(self, computes: bool, has_jobs: bool, now: float) -> None:
        """Sleeps between empty steps, or an engine in its caller's process would starve our threads."""
        self._was_idle = not (computes or has_jobs)
        if self._is_in_callers_process and not computes:
            if now - self._last_empty_step < PAUSE_SECONDS:
                time.sleep(PAUSE_SECONDS)
            self._last_empty_step = time.monotonic()

    def blocks_loaded_requests(self, state: RequestState, requests: Iterable[RequestState]) -> bool:
        """Returns whether a request that found no room keeps vLLM from starting others that are loaded.

        Nothing else would free blocks, so it must be deferred for a step to let those pass.
        """
        was_answered = state.phase in (RequestPhase.OFFERED, RequestPhase.MISSED)
        if not (self._keeps_waiting_order and self._was_idle and was_answered):
            return False
        with_blocks = RequestPhase.LOADING, RequestPhase.ADMITTED, RequestPhase.LOAD_FAILED
        return any(each.phase in with_blocks for each in requests)

    def withdraw_hit_without_room(self, state: RequestState) -> None:
        """Avoids a deadlock, by withdrawing a hit after `MAX_IDLE_REFUSALS` idle steps without room for it.

        vLLM retries an asynchronous load until its blocks fit, but the free blocks may be reserved for
        requests that are queued behind it. A request that is computed can get past that.
        """
        admission = state.admission
        if admission.offer and not admission.offer.layerwise:
            was_refused = self._was_idle and state.request not in waiting_for_encodings
            admission.idle_refusals = admission.idle_refusals + 1 if was_refused else 0
            if admission.idle_refusals >= MAX_IDLE_REFUSALS:
                state.no_load = MissReason.UNUSED
