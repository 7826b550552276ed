"""The Yuanrong backend. Its client holds the GIL while it waits, and so runs in a child process.

The supervisor's reconnect thread starts and ends that process; its call threads only call it.
"""

import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from kvpool import config
from kvpool.backend import Backend, GetResult, name_of
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import Key
from kvpool.remote.child_process import NO_GPUS, ChildProcess, address_of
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
        stored = self._call("put", self._places(keys, buffers))
        return [index < stored for index in range(len(keys))]

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        lengths = self._call("get", self._places(keys, buffers))
        return [_get_result(length, len(buffer)) for length, buffer in zip(lengths, buffers, strict=True)]

    def remove(self, keys: Sequence[Key]) -> None:
        self._call("remove", list(map(name_of, keys)))

    def why_refused(self) -> str:
        return "The worker found no room for them in time. Raise its shared_memory_size_mb."

    def info(self) -> StoreInfo:
        return StoreInfo(f"Yuanrong through the worker at {self.settings.worker_addr}")

    def _call(self, method: str, argument: Any) -> Any:
        if (child := self._child) is None:
            raise StoreError("the connection was shut")
        return child.call(method, argument)

    def _places(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[session.Place]:
        return [
            (name_of(key), address_of(buffer) - self._staging_address, len(buffer))
            for key, buffer in zip(keys, buffers, strict=True)
        ]


def _get_result(length: int, size: int) -> GetResult:
    if length == session.ABSENT:
        return GetResult.ABSENT
    return GetResult.FILLED if length == size else GetResult.WRONG_LENGTH
