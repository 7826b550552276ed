"""One Mooncake client, made safe to call. Run as a script, it serves those calls to its parent process.

Any thread may call a session; `close` waits for them, because Mooncake crashes when a closed client is used.
This file imports next to nothing of kvpool, so that the process starts fast and stays small.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

from kvpool.utils.memory import map_file

NO_SPACE = -200
BAD_ARGUMENT = -600
NOT_READY = -703
NOT_FOUND = -704
LEASE_EXPIRED = -707
"""The bytes arrived, but so late that the master may have given their place to another object."""
TRANSFER_FAILED = -800
MASTER_FAILED = (-900, -901)

MAX_PIECES = 512
"""Per call. Mooncake 0.3.13 queues 2,048 pieces for a peer, and stays broken once it has had more."""
EVICTION_PAUSE, EVICTION_ROUNDS = 0.04, 8
"""A full cluster refuses a put at once, and only then evicts a little. It is asked again while that helps."""
POLLING_NICENESS = 10
"""Mooncake's caller spins until a transfer ends, and would take the CPU from the threads that do the work."""
MAX_DEAD_SOCKETS = 64
"""Mooncake never closes its sockets to a node that has gone. With so many, a client is replaced."""
TCP_CLOSE_WAIT, TCP_LISTEN = 8, 10


def _ports(state: int) -> list[int]:
    """Returns the local ports of this process's TCP sockets that are in `state`."""
    ports = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            probe = socket.socket(fileno=int(descriptor))
            try:
                if probe.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == state:
                    ports.append(probe.getsockname()[1])
            finally:
                probe.detach()
    return ports


class MooncakeSession:
    """Wraps Mooncake's client: splits large calls, retries a full cluster, and notices stuck transfers."""

    def __init__(self, setup: dict[str, Any], placement: dict[str, Any], taint_seconds: float) -> None:
        """Connects. A transfer that fails after `taint_seconds` or more counts as still under way."""
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        self._client = MooncakeDistributedStore()
        if code := self._client.setup(**setup):
            raise ConnectionError(f"Mooncake's setup failed with code {code}")
        self._placement = ReplicateConfig()
        for name, value in placement.items():
            own = name == "preferred_segment" and value is True
            setattr(self._placement, name, self.name() if own else value)
        self._taint_seconds = taint_seconds
        self._idle = threading.Condition()
        self._calls = 0
        self._closed = False
        self.tainted = False
        """Whether a failed transfer may yet write, here or in the cluster. Only closing stops it."""

    @property
    def at_rest(self) -> bool:
        return not (self._calls or self.tainted)

    def name(self) -> str:
        return str(self._client.get_hostname())

    def register(self, address: int, size: int) -> None:
        with self._use():
            if code := self._client.register_buffer(address, size):
                raise MemoryError(f"Mooncake cannot register {size} bytes (code {code})")

    def unregister(self, address: int) -> None:
        with self._use():
            self._client.unregister_buffer(address)

    def exists(self, names: Sequence[str]) -> bytes:
        return bytes(code == 1 for code in self._batch("batch_is_exist", names))

    def put(
        self, names: Sequence[str], addresses: Sequence[Any], sizes: Sequence[Any], overwrite: bool = False
    ) -> list[int]:
        """Stores objects, each a list of pieces. Returns 0 or Mooncake's error code for each.

        With `overwrite`, each is one buffer, and replaces even an object that was never finished.
        """
        method = "batch_upsert_from" if overwrite else "batch_put_from_multi_buffers"
        codes = self._transfer(method, names, addresses, sizes, self._placement)
        for _ in range(EVICTION_ROUNDS):
            if not (again := [index for index, code in enumerate(codes) if code == NO_SPACE]):
                break
            time.sleep(EVICTION_PAUSE)
            columns = ([column[index] for index in again] for column in (names, addresses, sizes))
            second = self._transfer(method, *columns, self._placement)
            for index, code in zip(again, second, strict=True):
                codes[index] = code
            if 0 not in second:
                break
        return codes

    def get(self, names: Sequence[str], addresses: Sequence[Any], sizes: Sequence[Any]) -> list[int]:
        """Reads objects, each into a buffer or a list of pieces. Returns each one's length or error code."""
        method = "batch_get_into" if isinstance(sizes[0], int) else "batch_get_into_multi_buffers"
        return self._transfer(method, names, addresses, sizes)

    def get_own(self, names: Sequence[str], addresses: Sequence[int], sizes: Sequence[int]) -> dict[int, int]:
        """Reads the objects in this client's own segment, which no other node can stall.

        Returns what `get` does, by index in `names`.
        """
        with self._use():
            replicas = self._client.batch_get_replica_desc(names)
        own = [index for index, name in enumerate(names) if self._holds_all(replicas.get(name))]
        if not own:
            return {}
        columns: list[list[Any]] = [[column[index] for index in own] for column in (names, addresses, sizes)]
        return dict(zip(own, self.get(*columns), strict=True))

    def remove(self, names: Sequence[str]) -> None:
        self._batch("batch_remove", names, True)  # By force: the lookup that found them has leased them.

    def clear(self, prefix: str) -> int:
        with self._use():
            count: int = self._client.remove_by_regex(f"^{prefix}", True)
        if count < 0:
            raise ConnectionError(f"the master failed to remove them (code {count})")
        return count

    def drain(self) -> None:
        """Waits until no call is under way."""
        with self._idle:
            self._idle.wait_for(lambda: not self._calls)

    def close(self) -> None:
        with self._idle:
            self._closed = True
        self.drain()
        self._client.close()

    @cached_property
    def _endpoints(self) -> set[str]:
        """The endpoints that a replica in our segment may name.

        Mooncake does not tell which port it chose.
        """
        host, ports = self.name().rpartition(":")[0], _ports(TCP_LISTEN)
        return {self.name(), *(f"{host}:{port}" for port in ports)}

    def _holds_all(self, replicas: Any) -> bool:
        return bool(replicas) and all(
            replica.is_memory_replica()
            and replica.get_memory_descriptor().buffer_descriptor.transport_endpoint in self._endpoints
            for replica in replicas
        )

    @contextmanager
    def _use(self) -> Iterator[None]:
        with self._idle:
            if self._closed:
                raise ConnectionError("the Mooncake client is closed")
            self._calls += 1
        try:
            yield
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _batch(self, method: str, *arguments: Any) -> list[int]:
        with self._use():
            start = time.monotonic()
            codes: list[int] = getattr(self._client, method)(*arguments)
            if TRANSFER_FAILED in codes and time.monotonic() - start >= self._taint_seconds:
                self.tainted = True
                raise ConnectionError("a storage node does not answer")
        if any(code in codes for code in MASTER_FAILED):
            raise ConnectionError("the master does not answer")
        return codes

    def _transfer(self, method: str, *arguments: Any) -> list[int]:
        names, addresses, sizes, *options = arguments
        step = max(1, MAX_PIECES // (1 if isinstance(sizes[0], int) else len(sizes[0])))
        codes = []
        for start in range(0, len(names), step):
            batch = slice(start, start + step)
            codes += self._batch(method, names[batch], addresses[batch], sizes[batch], *options)
        return codes


class ChildServer:
    """Answers the parent's calls in the child process, with a thread for each socket."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self.session: MooncakeSession | None = None
        self.lends = self.must_sign_off = False
        self._pollers = ThreadPoolExecutor(8, initializer=os.nice, initargs=(POLLING_NICENESS,))

    def start(self, setup: dict[str, Any], placement: dict[str, Any], taint_seconds: float) -> str:
        self.session = MooncakeSession(setup, placement, taint_seconds)
        self.lends = bool(setup["global_segment_size"])
        self.must_sign_off = self.lends or setup["metadata_server"] != "P2PHANDSHAKE"
        return self.session.name()

    def attach(self, descriptor: int) -> int:
        """Maps and registers the parent's staging memory, and returns its address here."""
        assert self.session is not None
        self._mapping = map_file(descriptor, transparent_huge_pages=True)
        self.session.register(self._mapping.ctypes.data, len(self._mapping))
        return self._mapping.ctypes.data

    def answer(self, channel: Connection) -> None:
        reply: tuple[Any, str | None]
        with suppress(EOFError, OSError):
            while True:
                method, arguments = channel.recv()
                try:
                    call = partial(
                        getattr(self if hasattr(self, method) else self.session, method), *arguments
                    )
                    reply = self._pollers.submit(call).result() if method in ("put", "get") else call(), None
                except Exception as error:
                    reply = None, str(error) or repr(error)
                channel.send((*reply, bool(self.session and self.session.tainted)))
        self.ended.set()


def main() -> None:
    parent, *descriptors = map(int, sys.argv[1:])
    server = ChildServer()
    for descriptor in descriptors:
        threading.Thread(target=server.answer, args=(Connection(descriptor),), daemon=True).start()
    # A fork of the parent can keep the sockets open after the parent has died.
    while not server.ended.wait(1) and os.getppid() == parent:
        if not server.lends and len(_ports(TCP_CLOSE_WAIT)) >= MAX_DEAD_SOCKETS:
            break
    if server.session and server.must_sign_off and server.session.at_rest:
        # Closing holds the GIL and waits for the master, so only the kernel can cut it short.
        signal.alarm(2)
        server.session.close()
    os._exit(0)


if __name__ == "__main__":
    main()
