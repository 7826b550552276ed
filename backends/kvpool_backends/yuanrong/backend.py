"""The Yuanrong backend. Its client holds the GIL while it waits, and so runs in a child process.

The supervisor's reconnect thread starts and ends that process; its call threads only call it.
"""

import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from kvpool import config
from kvpool.backend import Backend, GetResult, name_of
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import Key
from kvpool.remote.child_process import NO_GPUS, ChildProcess, address_of
from kvpool.remote.periods import PeriodNames
from kvpool.store import StoreCapabilities, StoreContext, StoreInfo
from kvpool_backends.yuanrong import session
from kvpool_backends.yuanrong.settings import YuanrongSettings

NODE_SERVER_CONCURRENCY = 32
START_SECONDS = 60.0
REQUEST_SHARE = 0.75
"""Yuanrong gives up after this share of `timeout`. The rest is to tell a full worker from a frozen one."""
TUNING = {"DATASYSTEM_LOG_MONITOR_ENABLE": "false"}
"""Defaults for variables that Yuanrong reads. Otherwise it writes a line to a file for each call."""
REMEDY = "Check that a datasystem_worker runs at yuanrong.worker_addr, and that its cluster's others answer."


class YuanrongBackend(Backend):
    """Stores objects in a Yuanrong cluster, through one of its workers."""

    name = "yuanrong"
    Settings = YuanrongSettings
    settings: YuanrongSettings

    keeps_dates = True

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        if not self.settings.worker_addr:
            raise ConfigError(
                "The yuanrong store needs yuanrong.worker_addr, such as 10.0.0.1:31501. "
                "The file in YR_CONFIG_PATH can give it too."
            )
        if not find_spec("yr"):
            raise ConfigError("The yuanrong store needs its client: pip install openyuanrong-datasystem.")
        if client.node_memory:
            self.concurrency = NODE_SERVER_CONCURRENCY
        self._child: ChildProcess | None = None
        self._names = PeriodNames(client.settings.retention, lambda names: self._call("exists", names))

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(remedy=REMEDY)

    def register(self, memory: memoryview, descriptor: int) -> None:
        self._staging_address, self._staging_file = address_of(memory), os.dup(descriptor)

    def connect(self) -> None:
        address, timeout = self.settings.host_and_port, self.client.settings.timeout
        try:  # Yuanrong would wait out its timeout, in a process started for nothing.
            socket.create_connection(address, timeout).close()
        except (OSError, UnicodeError) as error:
            raise StoreError(f"no worker answers at {self.settings.worker_addr} ({error})") from None
        environment = TUNING | dict(os.environ) | NO_GPUS
        self._child = ChildProcess(
            "Yuanrong", session.__file__, environment, [self._staging_file], self.concurrency
        )
        self._child.call(
            "start", *address, REQUEST_SHARE * timeout, self._staging_file, timeout=START_SECONDS + timeout
        )

    def disconnect(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        os.close(self._staging_file)

    def exists(self, keys: Sequence[Key]) -> Sequence[bool]:
        found: Sequence[bool] = self._call("exists", list(map(name_of, keys)))
        return found

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        return self._put(self._places(self._names.to_write(keys), buffers), 0)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> list[bool]:
        retention = self.client.settings.retention
        assert retention is not None
        places, stored = self._places(self._names.to_write(keys, written), buffers), list[bool]()
        for _, period in groupby(written, self._names.start_of):
            times = list(period)
            seconds = max(int(min(times) - retention.cutoff()), 1)
            stored += self._put(places[len(stored) : len(stored) + len(times)], seconds)
        return stored

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        return self._names.written_at(keys)

    def kept_date(self, written: float) -> float:
        return self._names.start_of(written) / 1000

    def remove_older(self, cutoff: float) -> None:
        """The worker removes a dated object by itself, and nothing can list the others."""

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        lengths = self._call("get", self._places(self._names.to_read(keys), buffers))
        return [_get_result(length, len(buffer)) for length, buffer in zip(lengths, buffers, strict=True)]

    def remove(self, keys: Sequence[Key]) -> None:
        self._call("remove", self._names.to_remove(keys))

    def why_refused(self) -> str:
        return "The worker found no room for them in time. Raise its shared_memory_size_mb."

    def info(self) -> StoreInfo:
        return StoreInfo(f"Yuanrong through the worker at {self.settings.worker_addr}")

    def _put(self, places: list[session.Place], seconds: int) -> list[bool]:
        stored = self._call("put", places, seconds)
        return [index < stored for index in range(len(places))]

    def _call(self, method: str, *arguments: Any) -> Any:
        if (child := self._child) is None:
            raise StoreError("the connection was shut")
        return child.call(method, *arguments)

    def _places(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[session.Place]:
        return [
            (name, address_of(buffer) - self._staging_address, len(buffer))
            for name, buffer in zip(names, buffers, strict=True)
        ]


def _get_result(length: int, size: int) -> GetResult:
    if length == session.ABSENT:
        return GetResult.ABSENT
    return GetResult.FILLED if length == size else GetResult.WRONG_LENGTH
