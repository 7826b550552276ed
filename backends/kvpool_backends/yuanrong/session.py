"""One Yuanrong client, in the child process that runs this file.

Any thread may call. The client holds the GIL while it waits, so only the copies run side by side. This file
imports next to nothing of kvpool, so that the process starts fast and stays small.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from kvpool.utils.memory import map_file

T = TypeVar("T")

Place = tuple[str, int, int]
"""An object's name, and its offset and length in the staging memory."""

MAX_KEYS = 1024
"""Per call. Yuanrong takes fewer than 2,000 in a put."""
MAX_OPEN_TRANSFERS = 4
"""The worker cannot evict the objects of a transfer under way, and more would only wait for the GIL."""
ABSENT = -1


class YuanrongSession:
    """Copies objects between the parent's staging memory and the memory of a worker."""

    tainted = False
    """Every copy ends before its call does."""

    def start(self, host: str, port: int, timeout: float, descriptor: int) -> None:
        """Connects, and maps the staging memory. Each later call fails after `timeout`."""
        from yr.datasystem import KVClient, WriteMode

        self._memory = map_file(descriptor, transparent_huge_pages=True)
        self._transfers = threading.Semaphore(MAX_OPEN_TRANSFERS)
        self._write_mode = WriteMode.NONE_L2_CACHE_EVICT  # The default is never evicted.
        connect_ms, request_ms = int(1000 * max(timeout, 1)), int(1000 * max(timeout, 0.1))
        with _short_errors():
            self._client = KVClient(host, port, connect_timeout_ms=connect_ms, req_timeout_ms=request_ms)
            self._client.init()

    def exists(self, names: Sequence[str]) -> bytes:
        with _short_errors():
            return b"".join(bytes(self._client.exist(batch)) for batch in _batches(names))

    def put(self, places: Sequence[Place], seconds: int = 0) -> int:
        """Stores objects in order, and returns how many went before the worker had no room.

        The worker removes them after so many `seconds`, if that is not 0.
        """
        stored = 0
        with self._transfers, _short_errors():
            for batch in _batches(places):
                names, _, sizes = map(list, zip(*batch, strict=True))
                try:
                    buffers = self._client.mcreate(names, sizes, self._write_mode, seconds)
                except RuntimeError:
                    # A full worker lets the call time out, as a frozen one does. Only it answers a lookup.
                    self._client.exist(names[:1])
                    break
                for buffer, (_, start, size) in zip(buffers, batch, strict=True):
                    np.frombuffer(buffer.MutableData(), np.uint8)[:] = self._memory[start : start + size]
                self._client.mset_buffer(buffers)
                stored += len(batch)
        return stored

    def get(self, places: Sequence[Place]) -> list[int]:
        """Reads the objects that have the expected length. Returns each one's length, or `ABSENT`."""
        with self._transfers, _short_errors():
            return [length for batch in _batches(places) for length in self._get(batch)]

    def remove(self, names: Sequence[str]) -> None:
        with _short_errors():
            if failed := sum(len(self._client.delete(batch)) for batch in _batches(names)):
                raise ConnectionError(f"the worker did not remove {failed} objects")

    def is_worn_out(self) -> bool:
        return False

    def sign_off(self) -> None:
        """The worker notices that the socket has closed."""

    def _get(self, places: Sequence[Place]) -> list[int]:
        try:
            buffers: list[Any] = self._client.get_read_only_buffers([name for name, _, _ in places])
        except RuntimeError as error:
            if "[Key not found]" not in str(error):  # It raises where every key misses.
                raise
            return [ABSENT] * len(places)
        lengths = []
        for buffer, (_, start, size) in zip(buffers, places, strict=True):
            value = None if buffer is None else np.frombuffer(buffer.immutable_data(), np.uint8)
            if value is not None and len(value) == size:
                self._memory[start : start + size] = value
            lengths.append(ABSENT if value is None else len(value))
        return lengths


def _batches(items: Sequence[T]) -> Iterator[list[T]]:
    return (list(items[start : start + MAX_KEYS]) for start in range(0, len(items), MAX_KEYS))


@contextmanager
def _short_errors() -> Iterator[None]:
    """Cuts Yuanrong's errors, which run over many lines, down to their code and their first line."""
    try:
        yield
    except RuntimeError as error:
        if not (match := re.match(r"code: \[(.*?)\], msg: \[(?:Thread ID \d+ )?(.*)", str(error))):
            raise
        raise ConnectionError(f"{match[1]}: {re.split(r' Detail:|, traceId', match[2])[0]}") from None


SERVER = YuanrongSession
"""What `kvpool.remote.child_server` runs."""
