"""Holds a backend to `max_age`: it hides old objects, and has them removed. Any thread may call.

The backend keeps each object's date, so the object itself stays as every release reads it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, TypeVar

from kvpool.backend import Backend, GetResult
from kvpool.config.retention import Retention
from kvpool.errors import StoreError
from kvpool.keys import TABLE, Key
from kvpool.remote.supervisor import BackendSupervisor
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import run_in_thread

log = RateLimitedLogger(__name__)

T = TypeVar("T")

_SWEEP_SECONDS = 3600.0


class YoungObjects:
    """A backend's calls that take keys. An object that is old, or has no date, is absent.

    The pool's own records have no age.
    """

    def __init__(self, backend: Backend, retention: Retention) -> None:
        self._backend, self._retention = backend, retention
        self.remove, self.take_removed, self.list_keys = (
            backend.remove,
            backend.take_removed,
            backend.list_keys,
        )

    def written_at(self, keys: Sequence[Key]) -> Sequence[float]:
        """Returns when each object was first written, or 0 if it is absent."""

        def of_objects(own: list[Key], _: list[int]) -> list[float]:
            dates, cutoff = self._backend.written_at(own), self._retention.cutoff()
            return [date if date and date > cutoff else 0.0 for date in dates]

        return _by_kind(
            keys, lambda own, _: [time.time() * hit for hit in self._backend.exists(own)], of_objects
        )

    def exists(self, keys: Sequence[Key]) -> Sequence[bool]:
        return list(map(bool, self.written_at(keys)))

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[bool]:
        return self.put_dated(keys, buffers, [time.time()] * len(keys))

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> Sequence[bool]:
        """An object that the store would find old at once is left out, and counts as taken."""

        def put_objects(_: list[Key], at: list[int]) -> list[bool]:
            cutoff, taken = self._retention.cutoff(), dict.fromkeys(at, True)
            if young := [index for index in at if self._backend.kept_date(written[index]) > cutoff]:
                columns: list[list[Any]] = [[each[i] for i in young] for each in (keys, buffers, written)]
                taken.update(zip(young, self._backend.put_dated(*columns), strict=True))
            return list(taken.values())

        return _by_kind(keys, lambda own, at: self._backend.put(own, [buffers[i] for i in at]), put_objects)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[GetResult]:
        results = [GetResult.ABSENT] * len(keys)
        if young := list(compress(range(len(keys)), self.written_at(keys))):
            got = self._backend.get([keys[i] for i in young], [buffers[i] for i in young])
            for index, result in zip(young, got, strict=True):
                results[index] = result
        return results


class AgeSweeper:
    """Has a backend remove its old objects, on a thread of its own, from its start until `close`."""

    def __init__(self, backend: Backend, supervisor: BackendSupervisor, retention: Retention) -> None:
        self._backend, self._supervisor, self._retention = backend, supervisor, retention
        self._closed = threading.Event()
        run_in_thread(self._sweep_until_closed, f"{backend.name}-age")

    def close(self) -> None:
        self._closed.set()

    def _sweep_until_closed(self) -> None:
        while not self._closed.is_set():
            started, has_swept = time.monotonic(), False
            if self._supervisor.up:
                with suppress(StoreError):  # The supervisor has counted it.
                    self._supervisor.call("remove", self._sweep, timeout=_SWEEP_SECONDS)
                    has_swept = True
            pause = self._retention.sweep_seconds if has_swept else min(self._retention.sweep_seconds, 5.0)
            self._closed.wait(max(started + pause - time.monotonic(), pause / 2))

    def _sweep(self) -> None:
        self._backend.remove_older(self._retention.cutoff())


def _by_kind(
    keys: Sequence[Key],
    for_records: Callable[[list[Key], list[int]], Sequence[T]],
    for_objects: Callable[[list[Key], list[int]], Sequence[T]],
) -> list[T]:
    """Makes each call with its keys and their indices, and returns the results in the order of `keys`."""
    results: dict[int, T] = {}
    for call, are_records in (for_records, True), (for_objects, False):
        if at := [index for index, key in enumerate(keys) if key.startswith(TABLE) == are_records]:
            results.update(zip(at, call([keys[index] for index in at], at), strict=True))
    return [results[index] for index in range(len(keys))]
