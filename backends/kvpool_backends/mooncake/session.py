"""One Mooncake client, made safe to call. `ChildServer` serves those calls in a child process.

Any thread may call a session; `close` waits for them, because Mooncake crashes when a closed client is used.
This file imports next to nothing of kvpool, so that the process starts fast and stays small.
"""

import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from kvpool.utils.memory import map_file
from kvpool_backends.mooncake.codes import BAD_ARGUMENT, NO_SPACE, RPC_FAILED, TRANSFER_FAILED, describe

MAX_PIECES = 512
"""Per call."""
QUEUE_VARIABLE, DEFAULT_QUEUE = "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", 1024
"""Mooncake 0.3.13 queues so many pieces for a peer, and stays broken once it has had twice as many."""
ON_SSD = "ssd"
"""In place of the node of an object that is only on an SSD. Mooncake does not tell whose that is."""
EVICTION_PAUSE, EVICTION_ROUNDS = 0.04, 8
"""A full cluster refuses a put at once, and only then evicts a little. It is asked again while that helps."""
POLLING_NICENESS = 10
"""Mooncake's caller spins until a transfer ends, and would take the CPU from the threads that do the work."""
MAX_DEAD_SOCKETS = 64
"""Mooncake never closes its sockets to a node that has gone. With so many, a client is replaced."""
OVERWRITE_BATCH = 64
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


def _endpoint(replica: Any) -> str | None:
    """Returns the node that has a copy in its memory."""
    if not replica.is_memory_replica():
        return None
    return str(replica.get_memory_descriptor().buffer_descriptor.transport_endpoint)


def _length_in_memory(replicas: Sequence[Any]) -> int | None:
    in_memory = (each.get_memory_descriptor() for each in replicas if each.is_memory_replica())
    return next((int(each.buffer_descriptor.size) for each in in_memory), None)


class MooncakeSession:
    """Wraps Mooncake's client: splits large calls, retries a full cluster, and notices stuck transfers."""

    def __init__(
        self, setup: dict[str, Any], placement: dict[str, Any], taint_seconds: float, transfers: int = 4
    ) -> None:
        """Connects. A transfer that fails after `taint_seconds` or more counts as still under way.

        So many `transfers` may run at once.
        """
        from mooncake.store import MooncakeDistributedStore

        self._client = MooncakeDistributedStore()
        if code := self._client.setup(**setup):
            raise ConnectionError(f"Mooncake's setup failed: {describe(code)}")
        self._placement_fields = placement
        self._placement = self._replicate_config(placement)
        queue = os.environ.get(QUEUE_VARIABLE, "")
        self._max_pieces = min(MAX_PIECES, (int(queue) if queue.isdecimal() else DEFAULT_QUEUE) // transfers)
        self._taint_seconds, self._spills = taint_seconds, setup.get("enable_ssd_offload")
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
        codes = self._batch("batch_is_exist", names)
        if (code := min(codes, default=0)) < 0:
            raise ConnectionError(f"the master refuses lookups: {describe(code)}")
        return bytes(codes)

    def has_room(self) -> bool:
        """Returns whether the master can place one byte. Nothing is sent to a node."""
        names = [f"kvpool-probe-{os.urandom(8).hex()}"]
        if (code := self._batch("batch_put_session_start", names, [1])[0]) == 0:
            self._batch("batch_put_session_revoke", names)
        return code != NO_SPACE

    def nodes_of(self, names: Sequence[str]) -> dict[str, str]:
        """Returns by name the endpoint from which each object would be read, or `ON_SSD`."""
        with self._use():
            found = self._client.batch_get_replica_desc(names)
        return {name: next(filter(None, map(_endpoint, copies)), ON_SSD) for name, copies in found.items()}

    def put(
        self,
        names: Sequence[str],
        addresses: Sequence[Any],
        sizes: Sequence[Any],
        overwrite: bool = False,
        segments: Sequence[str] = (),
    ) -> list[int]:
        """Stores objects, each a list of pieces. Returns 0 or Mooncake's error code for each.

        With `overwrite`, each is one buffer, and replaces even an object that was never finished. The master
        tries any `segments` first, in their order.
        """
        placement = self._placement
        if segments:
            chosen = {"preferred_segment": "", "preferred_segments": segments}
            placement = self._replicate_config(self._placement_fields | chosen)
        method = "batch_upsert_from" if overwrite else "batch_put_from_multi_buffers"
        codes = self._transfer(method, names, addresses, sizes, placement)
        for _ in range(EVICTION_ROUNDS):
            if not (again := [index for index, code in enumerate(codes) if code == NO_SPACE]):
                break
            time.sleep(EVICTION_PAUSE)
            columns = ([column[index] for index in again] for column in (names, addresses, sizes))
            second = self._transfer(method, *columns, placement)
            for index, code in zip(again, second, strict=True):
                codes[index] = code
            if 0 not in second:
                break
        return codes

    def get(self, names: Sequence[str], addresses: Sequence[Any], sizes: Sequence[Any]) -> list[int]:
        """Reads objects, each into a buffer or a list of pieces. Returns each one's length or error code."""
        method = "batch_get_into" if isinstance(sizes[0], int) else "batch_get_into_multi_buffers"
        codes = self._transfer(method, names, addresses, sizes)
        for index in (index for index, code in enumerate(codes) if code == BAD_ARGUMENT):
            # An object that is too long gets the same code as a fault of ours. Only its length tells.
            wanted = sizes[index] if isinstance(sizes[index], int) else sum(sizes[index])
            with self._use():
                if (length := self._client.get_size(names[index])) > wanted:
                    codes[index] = length
        return codes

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

    def clear(self, pattern: str) -> int:
        """Removes the objects whose names start with a match of this regular expression."""
        with self._use():
            count: int = self._client.remove_by_regex(f"^{pattern}", True)
        if count < 0:
            raise ConnectionError(f"the master failed to remove them: {describe(count)}")
        return count

    def overwrite(self, lengths: Mapping[str, int], registers: bool) -> int:
        """Writes zeros over objects, where they lie. Returns how many it could not.

        One of another length has no checksum and is left alone: a reader would take the zeros for KV.
        """
        zeros = ctypes.create_string_buffer(max(lengths.values()))
        address, names, left = ctypes.addressof(zeros), list(lengths), 0
        if registers:
            self.register(address, len(zeros))
        for start in range(0, len(names), OVERWRITE_BATCH):
            with self._use():
                found = self._client.batch_get_replica_desc(names[start : start + OVERWRITE_BATCH])
            batch = [name for name, copies in found.items() if _length_in_memory(copies) == lengths[name]]
            sizes = [lengths[name] for name in batch]
            codes = self.put(batch, [address] * len(batch), sizes, overwrite=True) if batch else []
            left += len(found) - codes.count(0)
        return left

    def drain(self) -> None:
        """Waits until no call is under way."""
        with self._idle:
            self._idle.wait_for(lambda: not self._calls)

    def close(self) -> None:
        with self._idle:
            self._closed = True
        self.drain()
        # Closing alone leaves the master naming the copies on this node's SSD.
        if self._spills and hasattr(self._client, "unmount_local_disk_segment"):
            self._client.unmount_local_disk_segment()
        self._client.close()

    @cached_property
    def _endpoints(self) -> set[str]:
        """The endpoints that a replica in our segment may name.

        Mooncake does not tell which port it chose.
        """
        host, ports = self.name().rpartition(":")[0], _ports(TCP_LISTEN)
        return {self.name(), *(f"{host}:{port}" for port in ports)}

    def _holds_all(self, replicas: Any) -> bool:
        return bool(replicas) and self._endpoints.issuperset(map(_endpoint, replicas))

    def _replicate_config(self, fields: Mapping[str, Any]) -> Any:
        from mooncake.store import ReplicateConfig

        config = ReplicateConfig()
        for name, value in fields.items():
            setattr(config, name, self.name() if name == "preferred_segment" and value is True else value)
        return config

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
        if code := next((code for code in RPC_FAILED if code in codes), 0):
            if not method.startswith("batch_get"):
                raise ConnectionError(f"the master does not answer: {describe(code)}")
            self.exists(arguments[0][:1])  # If the master answers this, the fault was that of a node's SSD.
        return codes

    def _transfer(self, method: str, *arguments: Any) -> list[int]:
        names, addresses, sizes, *options = arguments
        step = max(1, self._max_pieces // (1 if isinstance(sizes[0], int) else len(sizes[0])))
        codes = []
        for start in range(0, len(names), step):
            batch = slice(start, start + step)
            codes += self._batch(method, names[batch], addresses[batch], sizes[batch], *options)
        return codes


class ChildServer:
    """A session in a child process. The parent's calls that this class lacks go to the session."""

    session: MooncakeSession | None = None

    def __getattr__(self, method: str) -> Any:
        return getattr(self.session, method)

    def start(
        self, setup: dict[str, Any], placement: dict[str, Any], taint_seconds: float, transfers: int
    ) -> str:
        self._setup = setup
        self._pollers = ThreadPoolExecutor(transfers, initializer=os.nice, initargs=(POLLING_NICENESS,))
        self.session = MooncakeSession(setup, placement, taint_seconds, transfers)
        return self.session.name()

    def attach(self, descriptor: int, registers: bool) -> int:
        """Maps the parent's staging memory, and returns its address here."""
        assert self.session is not None
        self._mapping = map_file(descriptor, transparent_huge_pages=True)
        if registers:
            self.session.register(self._mapping.ctypes.data, len(self._mapping))
        return self._mapping.ctypes.data

    def put(self, *arguments: Any) -> list[int]:
        assert self.session is not None
        return self._pollers.submit(self.session.put, *arguments).result()

    def get(self, *arguments: Any) -> list[int]:
        assert self.session is not None
        return self._pollers.submit(self.session.get, *arguments).result()

    # The hooks of `kvpool.remote.child_server`.

    @property
    def tainted(self) -> bool:
        return bool(self.session and self.session.tainted)

    def is_worn_out(self) -> bool:
        if self.session is None or self._setup["global_segment_size"]:
            return False
        return len(_ports(TCP_CLOSE_WAIT)) >= MAX_DEAD_SOCKETS

    def sign_off(self) -> None:
        if not (self.session and self.session.at_rest):
            return
        if self._setup["global_segment_size"] or self._setup["metadata_server"] != "P2PHANDSHAKE":
            # Closing holds the GIL and waits for the master, so only the kernel can cut it short.
            signal.alarm(2)
            self.session.close()


SERVER = ChildServer
"""What `kvpool.remote.child_server` runs."""
