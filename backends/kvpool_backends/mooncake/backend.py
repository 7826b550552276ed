"""The Mooncake backend.

It has up to two Mooncake clients. The transfer client makes the calls, and is replaced after any fault. The
segment client holds the memory that this rank lends to the cluster, so that a fault elsewhere does not empty
it. Each runs in a child process, except that a transfer client which must see the device runs in this one:
see `in_process.py`.

The supervisor's reconnect thread starts and ends the clients; its call threads only call them.
"""

import glob
import os
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from kvpool import config
from kvpool.backend import Backend, GetResult, hide_secrets, name_of, prefix_of
from kvpool.config import format_size
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import Key
from kvpool.remote.child_process import address_of
from kvpool.remote.periods import PERIODS, PeriodNames, ending_of
from kvpool.store import Role, Store, StoreCapabilities, StoreContext, StoreInfo
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.mooncake import options
from kvpool_backends.mooncake.address import own_address
from kvpool_backends.mooncake.ascend import device_for_commands, uses_fabric_memory
from kvpool_backends.mooncake.child_process import ChildProcessClient
from kvpool_backends.mooncake.clients import MooncakeClient
from kvpool_backends.mooncake.cluster.figures import ClusterFigures
from kvpool_backends.mooncake.codes import (
    LEASE_EXPIRED,
    NO_SPACE,
    NOT_FOUND,
    NOT_READY,
    TRANSFER_FAILED,
    describe,
)
from kvpool_backends.mooncake.direct import DirectMooncakeStore
from kvpool_backends.mooncake.in_process import InProcessClient
from kvpool_backends.mooncake.names import ANY_OBJECT, listed_objects, tenant_pattern
from kvpool_backends.mooncake.nodes import NodeWatch
from kvpool_backends.mooncake.session import ON_SSD
from kvpool_backends.mooncake.settings import MooncakeSettings

TAINT_SECONDS = 1.0
"""A transfer that fails sooner met a closed port. One that fails later timed out, and may still write."""
FAILED_PUTS_KEPT = 16
NODE_SERVER_CONCURRENCY = 32
STATUS_SECONDS = 0.25
CLEAR_SECONDS = 600.0
START_SECONDS = 60.0
START_SECONDS_PER_GIB = 2.0
MASTER_ONLY = {"protocol": "rpc_only", "rdma_devices": ""}
RDMA_DEVICES = "/dev/infiniband/uverbs*"
NO_RDMA = (
    "mooncake.protocol is rdma, but there is no RDMA device in /dev/infiniband, so Mooncake falls back to "
    "TCP. Give this machine or container its devices, or set the protocol to tcp."
)
NO_ROOM_AT_ALL = "The cluster has no storage, as it seems: its master cannot place a single byte."
ALL_NODES_DOWN = "None of the cluster's storage nodes answers this machine."
REMEDY = (
    "Check that the master runs at mooncake.master_server_address, that a storage node or an "
    "engine lends it memory, and that each lender's address can be reached from here."
)

log = RateLimitedLogger(__name__)


class MooncakeBackend(Backend):
    """Stores objects in a Mooncake Store cluster, and can lend it memory."""

    name = "mooncake"
    Settings = MooncakeSettings
    settings: MooncakeSettings

    batch_bytes = 32 * 2**20
    concurrency = 4
    keeps_dates = True

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        settings = self.settings
        if not settings.master_server_address:
            raise ConfigError(
                "The mooncake store needs mooncake.master_server_address, such as 10.0.0.1:50051. "
                "MOONCAKE_MASTER or the file in MOONCAKE_CONFIG_PATH can give it too."
            )
        if not find_spec("mooncake"):
            raise ConfigError(
                "The mooncake store needs Mooncake: pip install mooncake-transfer-engine-non-cuda."
            )
        self._timeout = client.settings.timeout
        self._figures = ClusterFigures(settings)
        self._nodes = NodeWatch(settings, self._timeout)
        self._refusal = ""
        self._names = PeriodNames(client.settings.retention, lambda names: self.call("exists", names))
        self._oldest_kept = 0
        self._setup = options.setup_arguments(settings, client)
        self._segment_bytes = settings.global_segment_size if client.role is Role.WORKER else 0
        self._segment_setup: dict[str, Any] = {"global_segment_size": self._segment_bytes}
        if settings.protocol == "ascend" and client.role is Role.TOOL and client.device == "cpu":
            client = replace(client, device=device_for_commands())
        self._on_ascend = settings.protocol == "ascend" and client.device != "cpu"
        if self._on_ascend:
            self.concurrency = 2  # Nothing shows that its transport can take more.
        if self._on_ascend and uses_fabric_memory() and self._segment_bytes % 2**30:
            raise ConfigError(
                "With ASCEND_ENABLE_USE_FABRIC_MEM, mooncake.global_segment_size is in whole GiB."
            )
        self._ssd_locks: list[int] = []
        if self._segment_bytes and settings.enable_ssd_offload:
            path, claim = options.claim_ssd_directory(settings.ssd_offload_path)
            self._segment_setup |= {"enable_ssd_offload": True, "ssd_offload_path": path}
            self._ssd_locks.append(claim)
        self.in_process_client: InProcessClient | None = None
        if client.role is not Role.LOOKUP and (self._on_ascend or settings.transfer == "direct"):
            self.in_process_client = InProcessClient(client, self._on_ascend)
        elif client.node_memory:
            self.concurrency = NODE_SERVER_CONCURRENCY
        self._transfer_client: MooncakeClient | None = self.in_process_client
        self._segment_client: ChildProcessClient | None = None
        self._failed_puts = deque[set[Key]](maxlen=FAILED_PUTS_KEPT)
        """The keys that the latest failed puts left unfinished. For 30 s, a plain put of one does nothing."""

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(direct=settings.section(cls.name).transfer == "direct", remedy=REMEDY)

    @classmethod
    def open(cls, client: StoreContext) -> Store:
        if not cls.capabilities(client.settings).direct:
            return super().open(client)
        backend = cls(client)
        return DirectMooncakeStore(
            backend, backend._names, backend.call, backend.explain_refusal, backend.in_process_client
        )

    def register(self, memory: memoryview, descriptor: int) -> None:
        self._staging = address_of(memory), len(memory)
        self._staging_file = os.dup(descriptor)

    def connect(self) -> None:
        settings, lends = self.settings, bool(self._segment_bytes)
        address = own_address(settings.master_server_address, settings.local_hostname, lends, self._timeout)
        self._setup = setup = self._setup | {"local_hostname": address}
        if lends and not self._on_ascend:
            self._start_segment_client(setup)
        placement = options.placement(settings, self._segment_client.name if self._segment_client else lends)
        if self.in_process_client is None:
            self._transfer_client = self._spawn(setup, placement)
        elif not self.in_process_client.started:
            self._start_in_process(self.in_process_client, setup, placement)
        self.call("exists", [prefix_of(b"")])

    def disconnect(self) -> None:
        # A child process is replaced after any fault. The in-process client stays the transfer client.
        client, self._transfer_client = self._transfer_client, self.in_process_client
        if client:
            client.disconnect()

    def close(self) -> None:
        for client in filter(None, (self._segment_client, self.in_process_client)):
            client.close()
        for descriptor in (*self._ssd_locks, self._staging_file):
            os.close(descriptor)

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the transfer client's `MooncakeSession`."""
        if self._segment_client and not self._segment_client.alive:
            raise StoreError("the process that held this rank's segment has ended")
        return self._connected_client().call(method, *arguments)

    def exists(self, keys: Sequence[Key]) -> Sequence[bool]:
        found: Sequence[bool] = self.call("exists", list(map(name_of, keys)))
        return found

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        return self.put_dated(keys, buffers, None)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float] | None
    ) -> list[bool]:
        if not self.moves_objects:
            return [False] * len(keys)
        client = self._connected_client()
        unfinished = [failed for failed in self._failed_puts.copy() if not failed.isdisjoint(keys)]
        addresses, sizes = _places(client, buffers)
        if not unfinished:
            addresses, sizes = [[address] for address in addresses], [[size] for size in sizes]
        preferred = self.settings.preferred_segment
        if preferred is True and self._segment_client:
            preferred = self._segment_client.name
        names, segments = self._names.to_write(keys, written), self._nodes.live_segments(str(preferred))
        try:
            codes = self._transfer(client, "put", names, addresses, sizes, bool(unfinished), segments)
        except Exception:
            self._failed_puts.append(set(keys))
            raise
        for failed in unfinished:
            failed.difference_update(keys)
        if any(codes):
            self._refusal = self.explain_refusal(codes)
        return [code == 0 for code in codes]

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        if not self.moves_objects:
            return [GetResult.ABSENT] * len(keys)
        # Taken first: the supervisor frees a failed call's buffers once the call's own connection has ended.
        client = self._connected_client()
        names, codes = self._names.to_read(keys), dict[int, int]()
        if (own := self._segment_client) and self.settings.protocol == "tcp":  # It copies without a socket.
            codes = own.call("get_own", names, *_places(own, buffers))
        if down := self._nodes.down:
            avoided, nodes = (
                down | ({ON_SSD} if self._nodes.may_hide_ssd else set()),
                self.call("nodes_of", names),
            )
            codes = {i: TRANSFER_FAILED for i, name in enumerate(names) if nodes.get(name) in avoided} | codes
        if rest := [index for index in range(len(keys)) if index not in codes]:
            places = _places(client, [buffers[i] for i in rest])
            codes.update(
                zip(rest, self._transfer(client, "get", [names[i] for i in rest], *places), strict=True)
            )
        results = [_get_result(codes[index], len(buffer)) for index, buffer in enumerate(buffers)]
        if GetResult.FAILED in results:
            code = codes[results.index(GetResult.FAILED)]
            log.fault("Mooncake did not deliver objects that it has: %s.", describe(code), subject=code)
        return results

    def remove(self, keys: Sequence[Key]) -> None:
        self.call("remove", self._names.to_remove(keys))

    def clear(self, namespace: bytes) -> int:
        return self._clear(prefix_of(namespace))

    def clear_tenant(self, tenant: bytes) -> int:
        try:
            self._overwrite(tenant_pattern(tenant))
        except (OSError, StoreError) as error:
            log.warning("The tenant's bytes stay in Mooncake's free memory until that is reused: %s", error)
        return self._clear(tenant_pattern(tenant))

    def clear_all(self) -> int:
        return self._clear(ANY_OBJECT)

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        return self._names.written_at(keys)

    def kept_date(self, written: float) -> float:
        return self._names.start_of(written) / 1000

    def remove_older(self, cutoff: float) -> None:
        # The periods ahead are those of writers whose clocks are, and of writes during a long sweep.
        kept = self._names.young_periods(ahead=PERIODS)
        if kept[-1] != self._oldest_kept:
            self._clear(f"{ANY_OBJECT}(?!({'|'.join(map(ending_of, kept))})$)")
            self._oldest_kept = kept[-1]

    def why_refused(self) -> str:
        return self._refusal or super().why_refused()

    def explain_refusal(self, codes: Sequence[int]) -> str:
        """Returns a sentence on why a put with these codes stored less than all. It may ask the master."""
        if code := next((code for code in codes if code not in (0, NO_SPACE)), 0):
            return f"The cause: {describe(code)}."
        status = self.status()
        if "problem" in status:
            return str(status["problem"])
        use = (
            f": {format_size(status['used'])} of {format_size(status['capacity'])} are in use"
            if "used" in status
            else ""
        )
        return f"It may be full{use}. Mooncake evicts no object whose lease is running."

    def info(self) -> StoreInfo:
        settings, ranks = self.settings, self.client.ranks
        lends = "lends no memory"
        # A scheduler lends none itself, and speaks for its workers.
        if (lent := settings.global_segment_size) and self.client.role is not Role.TOOL:
            lends = f"lends {format_size(lent)} per rank, {format_size(lent * ranks)} in all"
        master = hide_secrets(settings.master_server_address)
        return StoreInfo(
            f"Mooncake at {master} over {settings.protocol}, {settings.transfer}; {lends}",
            warnings=(NO_RDMA,) if settings.protocol == "rdma" and not glob.glob(RDMA_DEVICES) else (),
        )

    def status(self) -> dict[str, Any]:
        # A node server waits half a second for a tier's status, and a command waits `timeout`.
        status = self._figures.status(self._timeout / 2 if self.client.role is Role.TOOL else STATUS_SECONDS)
        if "capacity" not in status and not self.call("has_room"):
            return status | {"problem": NO_ROOM_AT_ALL}
        return ({"problem": ALL_NODES_DOWN} if self._nodes.all_are_down else {}) | status

    @property
    def moves_objects(self) -> bool:
        return (
            self.in_process_client.has_staging
            if self.in_process_client
            else self._setup["protocol"] != "rpc_only"
        )

    def _connected_client(self) -> MooncakeClient:
        if client := self._transfer_client:
            return client
        raise StoreError("the connection was shut")

    def _transfer(self, client: MooncakeClient, method: str, names: list[str], *arguments: Any) -> list[int]:
        """Makes a put or a get, and has the nodes probed if it is slow or fails."""

        def nodes() -> Iterable[str]:
            return set(self.call("nodes_of", names).values()) - {ON_SSD}

        codes: list[int] = client.call(method, names, *arguments, watch=self._nodes.watcher(nodes))
        if TRANSFER_FAILED in codes:
            self._nodes.suspect(nodes)
        return codes

    def _clear(self, pattern: str) -> int:
        """Uses a client that waits longer than `timeout`, because the master goes through all its keys."""
        self.call("exists", [prefix_of(b"")])
        with closing(self._spawn(self._setup | MASTER_ONLY, {}, CLEAR_SECONDS)) as client:
            return int(client.call("clear", pattern))

    def _overwrite(self, pattern: str) -> None:
        """Writes zeros over these objects, since Mooncake only marks the memory of a removed one as free."""
        self.call("exists", [prefix_of(b"")])
        if self.settings.protocol == "ascend":
            raise StoreError("only a device can write over the ascend protocol")
        if lengths := dict(listed_objects(self.settings, pattern, CLEAR_SECONDS)):
            with closing(self._spawn(self._setup, {}, CLEAR_SECONDS)) as client:
                if left := client.call("overwrite", lengths, self._setup["protocol"] != "tcp"):
                    raise StoreError(f"{left} objects could not be overwritten")

    def _start_segment_client(self, setup: dict[str, Any]) -> None:
        """Starts the process that holds this rank's segment, unless it is running."""
        if self._segment_client:
            if self._segment_client.alive:
                return
            self._segment_client.kill()
        self._segment_client = self._spawn(setup | self._segment_setup, {})
        if self.in_process_client and self.settings.preferred_segment is True:
            self.in_process_client.close()  # Its placement names the old segment.

    def _start_in_process(
        self, client: InProcessClient, setup: dict[str, Any], placement: dict[str, Any]
    ) -> None:
        # Mooncake's setup holds the GIL while the master is silent, so a child process tries it first.
        self._spawn(setup | MASTER_ONLY, {}).close()
        if self._on_ascend:
            # This client also holds the rank's segment, so only a transfer that timed out taints it.
            client.start(setup | self._segment_setup, placement, TAINT_SECONDS, self._staging)
        else:
            # One failed piece can end a direct call while others are under way, so any failure taints it.
            client.start(setup, placement, 0.0, self._staging)

    def _spawn(
        self, setup: dict[str, Any], placement: dict[str, Any], rpc_seconds: float = 0
    ) -> ChildProcessClient:
        """Starts a client in a child process, and has it map the staging memory if it moves objects."""
        environment = options.child_environment(setup, rpc_seconds or self._timeout)
        process = ChildProcessClient(environment, (*self._ssd_locks, self._staging_file), self.concurrency)
        start, size = self._staging
        timeout = START_SECONDS + START_SECONDS_PER_GIB * (setup["global_segment_size"] + size) / 2**30
        try:
            process.name = process.call(
                "start", setup, placement, TAINT_SECONDS, self.concurrency, timeout=timeout
            )
            if setup["protocol"] != "rpc_only":
                # TCP needs no registration, which would open the memory to anybody who reaches the client.
                registers = setup["protocol"] != "tcp" or "MC_MS_AUTO_DISC" in environment
                process.address_shift = (
                    process.call("attach", self._staging_file, registers, timeout=timeout) - start
                )
        except StoreError as error:
            process.kill()
            raise StoreError("; ".join([str(error), *process.errors()])) from None
        return process


def _places(client: MooncakeClient, buffers: Sequence[memoryview]) -> tuple[list[Any], list[Any]]:
    """Returns the buffers' addresses, as the client sees them, and their sizes."""
    return [address_of(buffer) + client.address_shift for buffer in buffers], list(map(len, buffers))


def _get_result(code: int, size: int) -> GetResult:
    if code in (NOT_FOUND, NOT_READY):
        return GetResult.ABSENT
    if code == LEASE_EXPIRED:
        return GetResult.FILLED  # The checksum decides whether the bytes are still this object's.
    if code >= 0:
        return GetResult.FILLED if code == size else GetResult.WRONG_LENGTH
    return GetResult.FAILED
