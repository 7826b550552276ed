"""A store that stands in for RDMA or an array of NVMe drives: a call takes time, and almost no CPU.

It moves no payload. It keeps each object's header, and delivers that over a payload of zeros, so only objects
of zeros pass their checksum. Their memory is zeros already, but for the marks by which kvpool sees progress.
"""

import time
from collections.abc import Sequence

from kvpool.backend import Backend, GetResult
from kvpool.config import SettingsSection
from kvpool.keys import Key
from kvpool.remote.arrival import MARK_STRIDE
from kvpool.remote.header import HEADER_BYTES
from kvpool.store import StoreContext


class LinkSettings(SettingsSection):
    call_rate: float = 0.0
    """The bytes a second of each call. Calls do not slow each other."""


class SimulatedLink(Backend):
    name = "link"
    Settings = LinkSettings
    batch_bytes = 32 * 2**20
    concurrency = 32

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        self._headers: dict[Key, bytes] = {}

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        return [key in self._headers for key in keys]

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        self._take_time(buffers)
        self._headers.update(zip(keys, (bytes(buffer[:HEADER_BYTES]) for buffer in buffers), strict=True))
        return [True] * len(keys)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        self._take_time(buffers)
        for key, buffer in zip(keys, buffers, strict=True):
            if header := self._headers.get(key):
                buffer[:HEADER_BYTES] = header
                marks = buffer[HEADER_BYTES::MARK_STRIDE]
                marks[:] = bytes(len(marks))
        return [GetResult.FILLED if key in self._headers else GetResult.ABSENT for key in keys]

    def remove(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._headers.pop(key, None)

    def _take_time(self, buffers: Sequence[memoryview]) -> None:
        if self.settings.call_rate:
            time.sleep(sum(map(len, buffers)) / self.settings.call_rate)
