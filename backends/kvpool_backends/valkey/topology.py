"""Maps the hash slots to nodes. One server, or the primary behind Sentinel, is a cluster with all slots."""

from binascii import crc_hqx
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kvpool.backend import prefix_of
from kvpool.errors import StoreError
from kvpool_backends.valkey.dialer import Address, Dialer
from kvpool_backends.valkey.resp import ErrorReply, NodeConnections, checked
from kvpool_backends.valkey.sentinel import SentinelGroup
from kvpool_backends.valkey.settings import ValkeySettings

SLOTS = 16384
UNUSED_NAME = prefix_of(b"").encode()
"""A name that an ACL for kvpool allows, and that no object has."""


class Topology:
    """The nodes of a deployment. One thread calls `discover` and `close`; any may call the rest."""

    def __init__(self, settings: ValkeySettings, dialer: Dialer) -> None:
        self._dialer = dialer
        self._sentinels = settings.sentinel and SentinelGroup(settings.sentinel, dialer)
        self._owners: list[NodeConnections | None] = [None] * SLOTS
        self.nodes: list[NodeConnections] = []
        self.cluster: list[Address] = []
        """The primaries that were last seen, where the server is part of a cluster."""

    def discover(self) -> None:
        seeds = [None, *self.cluster]
        for seed in seeds:  # The node in the URL may be the one that failed.
            try:
                self.nodes = [self._sentinels.primary() if self._sentinels else self._dialer.node(seed)]
                return self._map_slots(self.nodes[0], seed.host if seed else self._dialer.host)
            except Exception:
                self.close()
                if seed is seeds[-1]:
                    raise

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def shares(self, names: Sequence[bytes]) -> Mapping[NodeConnections, Sequence[int]]:
        """Returns for each node the indices of its names."""
        owners, shares = self._owners, defaultdict[NodeConnections, list[int]](list)
        if owners[0] and not self.cluster:
            return {owners[0]: range(len(names))}
        for index, name in enumerate(names):
            if not (owner := owners[crc_hqx(name, 0) % SLOTS]):
                raise StoreError("some of the cluster's slots have no node")
            shares[owner].append(index)
        return shares

    def _map_slots(self, seed: NodeConnections, seed_host: str) -> None:
        reply = seed.ask(b"EXISTS", UNUSED_NAME)
        if isinstance(reply, ErrorReply) and "unknown command" in reply.message:
            raise StoreError("it holds no data. If it is a Sentinel, set valkey.sentinel.primary")
        checked(reply, "MOVED", "ASK", "CLUSTERDOWN")
        ranges = seed.ask(b"CLUSTER", b"SLOTS")
        if isinstance(ranges, ErrorReply):
            self._owners, self.cluster = [seed] * SLOTS, []
            return
        seed.close()
        owners: list[NodeConnections | None] = [None] * SLOTS
        nodes: dict[Address, NodeConnections] = {}
        for first, last, primary, *_ in ranges:
            address = _address_of(primary, seed_host)
            if address not in nodes:
                nodes[address] = self._dialer.node(address)
            owners[first : last + 1] = [nodes[address]] * (last + 1 - first)
        self._owners, self.nodes, self.cluster = owners, list(nodes.values()), list(nodes)


def _address_of(node: Sequence[Any], seed_host: str) -> Address:
    """Reads a node in the reply to CLUSTER SLOTS. One that does not know its address is where the seed is."""
    host, port = node[:2]
    pairs = node[3] if len(node) > 3 else []
    hostname = dict(zip(pairs[::2], pairs[1::2], strict=True)).get(b"hostname", b"")
    return Address(host.decode() if host and host != b"?" else seed_host, port, hostname.decode())
