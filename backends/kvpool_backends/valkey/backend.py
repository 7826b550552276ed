"""The Valkey backend. `connect` maps the hash slots to nodes; one server is a cluster with all slots."""

from binascii import crc_hqx
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from kvpool import config
from kvpool.backend import Backend, GetResult, hide_secrets, name_of, prefix_of
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import Key
from kvpool.store import StoreCapabilities, StoreContext, StoreInfo
from kvpool_backends.valkey.resp import Command, ErrorReply, NodeConnections
from kvpool_backends.valkey.settings import ValkeySettings

REMEDY = (
    "Check that the server runs at valkey.url, that the password is right, that TLS is on for "
    "valkeys:// alone, and that its maxmemory-policy evicts."
)
SLOTS = 16384
KEY_ERRORS = ("ASK", "TRYAGAIN", "OOM", "WRONGTYPE")
"""Error replies that concern one key. Any other, such as MOVED or READONLY, calls for a new connection."""


class ValkeyBackend(Backend):
    """Stores each object as a string in Valkey or Redis."""

    name = "valkey"
    Settings = ValkeySettings
    settings: ValkeySettings

    concurrency = 8

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        if not self.settings.url:
            raise ConfigError("The valkey store needs valkey.url, such as valkey://10.0.0.1:6379.")
        if not find_spec("valkey"):
            raise ConfigError("The valkey store needs valkey-py: pip install valkey.")
        from valkey import ConnectionPool, SSLConnection

        password = self.settings.password
        try:
            pool = ConnectionPool.from_url(  # type: ignore[no-untyped-call]
                self.settings.url, password=password and password.get_secret_value()
            )
            self._connection_class = pool.connection_class
            # This deadline ends `connect`. A call with keys has none unless the URL sets one: a slow link
            # may need any time to drain a socket, and `disconnect` breaks off what the supervisor gives up.
            self._pipeline_timeout: float | None = pool.connection_kwargs.get("socket_timeout")
            self._arguments = {"socket_timeout": client.settings.timeout + 1, **pool.connection_kwargs}
            self._arguments["protocol"] = 2
            if pool.connection_class is SSLConnection and self._arguments.get("ssl_cert_reqs") != "none":
                # Or valkey-py would take any trusted certificate, whoever it was issued to.
                self._arguments.setdefault("ssl_check_hostname", True)
            self._connection_class(**self._arguments)
        except TypeError:  # Its message names the option, which may be the tail of a password.
            raise ConfigError(
                "Bad kvpool setting: valkey.url has an option that valkey-py does not know. "
                "Percent-encode ? and & in a password, or set valkey.password."
            ) from None
        except ValueError as error:
            raise ConfigError(
                f"Bad kvpool setting: valkey.url has an option that is wrong: {error}"
            ) from None
        expiry = self.settings.expiry
        self._expiry = (b"PX", b"%d" % round(1000 * expiry)) if expiry else ()
        self._nodes: list[NodeConnections] = []
        self._owners: list[NodeConnections | None] = []
        self._primaries: list[tuple[str, int]] = []
        """The primaries, where the server is part of a cluster."""
        self._capacity: int | None = None
        self._warnings: tuple[str, ...] = ()

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(remedy=REMEDY)

    def connect(self) -> None:
        seeds = [{}, *({"host": host, "port": port} for host, port in self._primaries)]
        for seed in seeds:  # The node in the URL may be the one that failed.
            try:
                return self._map_slots(self._arguments | seed)
            except Exception:
                self.disconnect()
                if seed is seeds[-1]:
                    raise

    def disconnect(self) -> None:
        while self._nodes:
            self._nodes.pop().close()

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        return [reply == 1 for reply in self._run([(b"EXISTS", _name(key)) for key in keys])]

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        commands: list[Command] = [
            (b"SET", _name(key), value, *self._expiry) for key, value in zip(keys, buffers, strict=True)
        ]
        return [reply == b"OK" for reply in self._run(commands)]

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        verb = b"GETEX" if self._expiry else b"GET"
        replies = self._run([(verb, _name(key), *self._expiry) for key in keys], buffers)
        return [_get_result(reply, len(buffer)) for reply, buffer in zip(replies, buffers, strict=True)]

    def remove(self, keys: Sequence[Key]) -> None:
        self._run([(b"UNLINK", _name(key)) for key in keys])

    def clear(self, namespace: bytes) -> int:
        pattern, removed = f"{prefix_of(namespace)}*".encode(), 0
        for node in list(self._nodes):
            cursor = None
            while cursor != b"0":
                cursor, names = _checked(
                    node.ask(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", b"2000")
                )
                removed += self._run([(b"UNLINK", name) for name in names]).count(1)
        return removed

    def info(self) -> StoreInfo:
        nodes = f", a cluster of {len(self._primaries)}" if self._primaries else ""
        description = f"Valkey at {hide_secrets(self.settings.url)}{nodes}"
        return StoreInfo(description, self._capacity, warnings=self._warnings)

    def status(self) -> dict[str, Any]:
        used = sum(int(_memory_info(node).get("used_memory", 0)) for node in list(self._nodes))
        return {"used": used, "capacity": self._capacity}

    def _map_slots(self, arguments: dict[str, Any]) -> None:
        """Asks the node in `arguments` for the owner of each hash slot, and reads the memory limits."""
        self._nodes = [seed := NodeConnections(self._connection_class, arguments)]
        _checked(seed.ask(b"EXISTS", prefix_of(b"").encode()), "MOVED", "ASK", "CLUSTERDOWN")
        ranges = seed.ask(b"CLUSTER", b"SLOTS")
        owners: list[NodeConnections | None] = [seed] * SLOTS
        if not isinstance(ranges, ErrorReply):
            self.disconnect()
            owners, nodes = [None] * SLOTS, dict[tuple[str, int], NodeConnections]()
            for first, last, (name, port, *_), *_ in ranges:
                host = name.decode() if name and name != b"?" else arguments["host"]
                if (host, port) not in nodes:
                    nodes[host, port] = NodeConnections(
                        self._connection_class, arguments | {"host": host, "port": port}
                    )
                owners[first : last + 1] = [nodes[host, port]] * (last + 1 - first)
            self._nodes, self._primaries = list(nodes.values()), list(nodes)
        self._owners = owners
        memories = [_memory_info(node) for node in self._nodes]
        limits = [int(memory.get("maxmemory", 0)) for memory in memories]
        self._capacity = sum(limits) if limits and all(limits) else None
        evicting = ("allkeys", "volatile") if self._expiry else ("allkeys",)
        self._warnings = ()
        if any(
            m and not (self._capacity and m.get("maxmemory_policy", "").startswith(evicting))
            for m in memories
        ):
            self._warnings = (
                "The server will not evict: set its maxmemory, and maxmemory-policy allkeys-lru.",
            )

    def _run(self, commands: Sequence[Command], buffers: Sequence[memoryview] | None = None) -> list[Any]:
        """Sends every node its commands, each with its key second, and then gathers the replies."""
        owners, shares = self._owners, defaultdict[NodeConnections | None, list[int]](list)
        for index, command in enumerate(commands):
            shares[owners[crc_hqx(command[1], 0) % SLOTS]].append(index)
        replies: list[Any] = [None] * len(commands)
        with ExitStack() as stack:
            connections = []
            for node, share in shares.items():
                if node is None:
                    raise StoreError("some of the cluster's slots have no node")
                connections.append(connection := stack.enter_context(node.connection()))
                connection.set_timeout(self._pipeline_timeout)
                connection.send([commands[index] for index in share])
            for connection, share in zip(connections, shares.values(), strict=True):
                for index in share:
                    replies[index] = _checked(
                        connection.receive(buffers[index] if buffers else None), *KEY_ERRORS
                    )
        return replies


def _name(key: Key) -> bytes:
    return name_of(key).encode()


def _checked(reply: Any, *tolerated: str) -> Any:
    """Returns the reply, and raises if it is an error whose code is not tolerated."""
    if isinstance(reply, ErrorReply) and reply.code not in tolerated:
        raise StoreError(f"the server says: {reply.message}")
    return reply


def _get_result(reply: Any, size: int) -> GetResult:
    if isinstance(reply, int):
        return GetResult.FILLED if reply == size else GetResult.WRONG_LENGTH
    return (
        GetResult.FAILED if isinstance(reply, ErrorReply) and reply.code == "WRONGTYPE" else GetResult.ABSENT
    )


def _memory_info(node: NodeConnections) -> dict[str, str]:
    """Returns the fields of `INFO memory`, or none if the user may not run it."""
    reply = node.ask(b"INFO", b"memory")
    lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else []
    return dict(line.partition(":")[::2] for line in lines)
