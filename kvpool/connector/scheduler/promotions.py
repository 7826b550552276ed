"""Tells a store of several tiers what queued requests will load, so that it can fetch that meanwhile.

The scheduler's thread makes every call here, and the lookup threads pass the hints on.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.state import HitOffer, RequestState
from kvpool.sharing.translation import stored_keys
from kvpool.store import Store
from kvpool.utils.threads import PriorityThreadPool, completed


class Promotions:
    """Gives and withdraws one `Store.promote_ahead` hint for each request."""

    def __init__(self, store: Store, threads: PriorityThreadPool) -> None:
        self._store, self._threads = store, threads
        self._answered: deque[RequestState] = deque()
        self._hinted: set[RequestState] = set()
        self._last_call: Future[None] = completed(None)

    def watch(self, state: RequestState, lookup: RequestLookup) -> None:
        if len(self._store.tiers) > 1:
            lookup.answer_future.add_done_callback(lambda _: self._answered.append(state))

    def take_answered(self) -> list[RequestState]:
        """Returns the requests whose lookups have ended since the last call."""
        return [self._answered.popleft() for _ in range(len(self._answered))]

    def start(self, state: RequestState, lookup: RequestLookup, hit: HitOffer) -> None:
        self._hinted.add(state)
        self._call_in_order(partial(self._hint, state.request.request_id, lookup, hit))

    def withdraw(self, state: RequestState) -> None:
        if state in self._hinted:
            self._hinted.remove(state)
            self._call_in_order(partial(self._store.promote_ahead, state.request.request_id, []))

    def _call_in_order(self, call: Callable[[], None]) -> None:
        self._last_call = self._threads.submit_after(self._last_call, lambda _: call())

    def _hint(self, name: str, lookup: RequestLookup, hit: HitOffer) -> None:
        origins = lookup.origins(hit.start, hit.end)
        groups = [
            (n, each, each.chunks(hit.start, hit.end)) for n, each in lookup.layout.requirements.items()
        ]
        keys = (
            key
            for chunk in range(hit.start, hit.end)
            for group, required, chunks in groups
            if chunk in chunks
            for key in stored_keys([lookup.chunk_key(chunk)], required.suffixes, origins.get(group, {}))
        )
        self._store.promote_ahead(name, list(dict.fromkeys(keys)))
