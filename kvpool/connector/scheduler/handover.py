"""Tells a decode instance what a prefill instance is saving for it, and so how much to wait for.

A prefill answers before its saves have ended. To promise nothing that cannot come, it tries a small write
while it computes the prompt. That runs on a lookup thread.
"""

import secrets
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from kvpool.connector.scheduler.lookup import AsyncLookup
from kvpool.connector.scheduler.state import HANDOVER, HANDOVER_REFUSED, RequestState
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_BYTES, make_chunk_key, make_shard_suffix
from kvpool.namespace.registry import RECORD_BYTES, TABLE
from kvpool.store import MEMORY_TIER, Store, put_bytes
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, result_so_far

log = RateLimitedLogger(__name__)


class HandoverPlanner:
    """Follows whether the store takes writes, and words what a finished prefill tells its decode instance."""

    def __init__(
        self, store: Store, threads: PriorityThreadPool, lookups: AsyncLookup, is_producer: bool
    ) -> None:
        self._store, self._threads, self._lookups = store, threads, lookups
        self._is_producer = is_producer
        self._trial: Future[bool] | None = None
        self._took_last_trial = True

    def hands_over(self, state: RequestState) -> bool:
        params = state.request.kv_transfer_params
        return self._is_producer or bool(isinstance(params, dict) and params.get("do_remote_decode"))

    def on_new_request(self, state: RequestState) -> None:
        if self.hands_over(state) and self._store.moves_objects and not self._is_trying():
            self._trial = self._threads.submit(self._try_a_write)

    def parameters(self, state: RequestState, tokens: int, last_failed_save: float) -> dict[str, Any]:
        """Returns the `kv_transfer_params` for a request of which `tokens` are stored or on their way."""
        if self._trial:
            self._lookups.wait_briefly(self._trial)
        self._is_trying()
        if self._took_last_trial and last_failed_save < state.arrived:
            return {HANDOVER: tokens}
        log.fault("The store refuses this prefill instance's saves, so decode instances compute the prompts.")
        return {HANDOVER: 0, HANDOVER_REFUSED: True}

    def _is_trying(self) -> bool:
        """Returns whether a trial is under way, and takes the outcome of one that has ended."""
        if self._trial and self._trial.done():
            self._took_last_trial, self._trial = bool(result_so_far(self._trial)), None
        return self._trial is not None

    def _try_a_write(self) -> bool:
        key = make_chunk_key(TABLE, secrets.token_bytes(CHUNK_BYTES)) + make_shard_suffix(RECORD_BYTES)
        try:
            if self._store.tiers[0] == MEMORY_TIER:
                # Room in memory is all that a save needs there, and a commit would reach the lower tiers.
                self._store.release(lease := self._store.reserve([key]))
                return lease.complete
            has_room = put_bytes(self._store, key, bytes(RECORD_BYTES))
        except StoreError:
            return False
        with suppress(StoreError):
            self._store.remove([key])
        return has_room
