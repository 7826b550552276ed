"""Tells a decode instance what a prefill instance is saving for it, and so how much to wait for.

A prefill answers before its saves have ended. To promise nothing that cannot come, it tries a small write
while it computes the prompt. That runs on a lookup thread, as does asking a node server about its last tier.
"""

import math
import secrets
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm.v1.request import Request

from kvpool.connector.hosts.engine_store import EngineStore
from kvpool.connector.request_options import (
    HANDOVER,
    HANDOVER_CACHED,
    HANDOVER_FAMILY,
    HANDOVER_FORMAT_2,
    HANDOVER_NAMESPACE,
    HANDOVER_PLACE,
    HANDOVER_REFUSED,
    HANDOVER_TAIL,
    MAX_SAVE,
    SKIP_SAVE,
    RequestOptions,
)
from kvpool.connector.scheduler.lookup import AsyncLookup
from kvpool.connector.scheduler.state import RequestState
from kvpool.errors import StoreError
from kvpool.keys import CHUNK_BYTES, TABLE, make_chunk_key, make_shard_suffix
from kvpool.namespace.registry import RECORD_BYTES
from kvpool.store import MEMORY_TIER, put_bytes
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, completed, result_so_far

log = RateLimitedLogger(__name__)

TIER_CHECK_SECONDS = 1.0
"""A node server is asked at most this often whether its last tier takes writes."""


class OptionsReader:
    """Reads a request's options, less any promise of saves that stay out of this engine's reach."""

    def __init__(self, store: EngineStore, threads: PriorityThreadPool, lookups: AsyncLookup) -> None:
        self._store, self._threads, self._lookups = store, threads, lookups
        self._learning: Future[None] = completed(None)

    def read(self, request: Request) -> RequestOptions:
        options = RequestOptions.of(request)
        if options.handover_place is None or self._reaches(options.handover_place):
            return options
        log.warning_once(
            "A prefill instance's saves stay in the memory of another node server, so its prompts are "
            "computed again. Both node servers need a last tier that they share, and that takes writes."
        )
        return replace(options, handover_tokens=0, handover_tail=0, handover_refused=True)

    def _reaches(self, place: str) -> bool:
        """A store may read files to tell its place, so a lookup thread asks for it."""
        if not self._store.reaches(place) and self._learning.done():
            self._learning = self._threads.submit(self._store.learn_place)
            self._lookups.wait_briefly(self._learning)
        return self._store.reaches(place)


def count_cached_tokens(state: RequestState, chunk_tokens: int) -> None:
    """Notes how much of a prompt was reused, at the request's first step.

    What a prefill instance has just computed is no reuse, so a decode instance reports that instance's
    figure as `cached_tokens`. It trusts the figure only as far as it has itself been spared the work.
    """
    if state.cached_tokens is not None:
        return
    request, at_prefill = state.request, state.options.prefill_cached_tokens
    own = state.cached_tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
    if at_prefill is not None and request.prefill_stats:
        is_credible = at_prefill < min(own + chunk_tokens, request.num_prompt_tokens)
        request.prefill_stats.num_cached_tokens = at_prefill if is_credible else own


class HandoverPlanner:
    """Follows whether the store takes writes, and words what a finished prefill tells its decode instance."""

    def __init__(
        self, store: EngineStore, threads: PriorityThreadPool, lookups: AsyncLookup, is_producer: bool
    ) -> None:
        self._store, self._threads, self._lookups = store, threads, lookups
        self._is_producer = is_producer
        self._trial: Future[bool] | None = None
        self._took_last_trial = True
        self._tier_check: Future[str | None] | None = None
        self._tier_checked = -math.inf
        self._only_at: str | None = None
        """The node server's place, while saves get no further than its memory."""

    def hands_over(self, state: RequestState) -> bool:
        params = state.request.kv_transfer_params
        return self._is_producer or bool(isinstance(params, dict) and params.get("do_remote_decode"))

    def on_new_request(self, state: RequestState) -> None:
        if not (self.hands_over(state) and self._store.moves_objects):
            return
        if not self._is_trying():
            self._trial = self._threads.submit(self._try_a_write)
        is_due = state.arrived >= self._tier_checked + TIER_CHECK_SECONDS
        if is_due and self._store.tiers[0] == MEMORY_TIER and not self._is_checking_tier():
            self._tier_check, self._tier_checked = self._threads.submit(self._check_last_tier), state.arrived

    def parameters(
        self, state: RequestState, tokens: int, last_failed_save: float, lone_tail: int = 0
    ) -> dict[str, Any]:
        """Returns the `kv_transfer_params` for a request of which `tokens` are stored or on their way."""
        parameters, limit = self._promise(state, tokens, last_failed_save), state.options.save_limit
        if lone_tail and HANDOVER_REFUSED not in parameters:
            parameters[HANDOVER_TAIL] = lone_tail
        if state.cached_tokens:
            parameters[HANDOVER_CACHED] = state.cached_tokens
        if limit is not None:  # These parameters replace the client's own, whose opt-out must still hold.
            parameters |= {MAX_SAVE: limit} if limit else {SKIP_SAVE: True}
        return parameters

    def _promise(self, state: RequestState, tokens: int, last_failed_save: float) -> dict[str, Any]:
        if self._trial:
            self._lookups.wait_briefly(self._trial)
        self._is_trying()
        self._is_checking_tier()
        if not self._took_last_trial or last_failed_save >= state.arrived:
            log.fault(
                "The store refuses this prefill instance's saves, so decode instances compute the prompts."
            )
            return {HANDOVER: 0, HANDOVER_REFUSED: True}
        promise: dict[str, Any] = {HANDOVER: tokens}
        if lookup := state.admission.lookup:
            directory = lookup.directory
            promise |= {HANDOVER_NAMESPACE: directory.namespace.id.hex(), HANDOVER_FAMILY: directory.family}
            if any(peer.translation.theirs.key_format == 1 for peer in directory.peers):
                promise |= {HANDOVER: 0, HANDOVER_FORMAT_2: tokens}
        if self._only_at:
            promise[HANDOVER_PLACE] = self._only_at
        return promise

    def _is_trying(self) -> bool:
        """Returns whether a trial is under way, and takes the outcome of one that has ended."""
        if self._trial and self._trial.done():
            self._took_last_trial, self._trial = bool(result_so_far(self._trial)), None
        return self._trial is not None

    def _is_checking_tier(self) -> bool:
        if self._tier_check and self._tier_check.done():
            self._only_at, self._tier_check = result_so_far(self._tier_check), None
        return self._tier_check is not None

    def _check_last_tier(self) -> str | None:
        """Returns the node server's place if it has no tier, or its last one is down or refuses writes."""
        if len(self._store.tiers) == 1:  # An engine on several hosts has no one place.
            return None if self._store.invitations else self._store.info().place
        with suppress(StoreError):
            *_, last = self._store.status().get("tiers", {None: {}}).values()
            if last.get("refuses_writes") or not last.get("healthy", True):
                log.fault("The node server's last tier refuses writes, so other nodes compute the prompts.")
                return self._store.info().place
        return None

    def _try_a_write(self) -> bool:
        name = b"trial" + secrets.token_bytes(CHUNK_BYTES)
        key = make_chunk_key(TABLE, name) + make_shard_suffix(RECORD_BYTES)
        self._store.expect_handover()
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
