"""Finds out which storage nodes do not answer, so that transfers can keep to the others.

The master goes on naming a frozen or dead node until its `client_ttl` has passed, and for ever if only this
machine cannot reach it. Mooncake waits a minute for such a node.

Any thread may call. A survey runs on a thread of its own and ends with one assignment. The lock guards its
start. Nothing is probed while transfers end in good time.
"""

import asyncio
import json
import math
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from kvpool.errors import StoreError
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import completed, run_in_thread
from kvpool_backends.mooncake.address import endpoints
from kvpool_backends.mooncake.cluster.figures import metrics_port, read_page
from kvpool_backends.mooncake.settings import MooncakeSettings

LONGEST_SILENCE_SECONDS = 3.0
"""A node is down after half of `timeout` without an answer, or after this long."""
PROBES_PER_NODE = 3
"""They start one after another, so that a lost packet decides nothing."""
RECHECK_SECONDS = 1.0
FRESH_SECONDS = 10.0

log = RateLimitedLogger(__name__)


@dataclass(frozen=True)
class _Survey:
    """What one round of probes found. A node is known by its endpoint, `host:port`."""

    ended: float = -math.inf
    down: frozenset[str] = frozenset()
    segments: Mapping[str, str] = field(default_factory=dict)
    """The node of each segment, by name. It is empty if the master's metrics port cannot be read."""


class NodeWatch:
    """Knows which nodes are down, as seen from this machine."""

    def __init__(self, settings: MooncakeSettings, timeout: float) -> None:
        self._settings = settings
        self._silence_seconds = min(timeout / 2, LONGEST_SILENCE_SECONDS)
        self._lock = threading.Lock()
        self._running: Future[None] = completed(None)
        self._latest = _Survey()
        self._all_surveyed = -math.inf

    @property
    def down(self) -> frozenset[str]:
        """The nodes to avoid. While there are any, asking has them probed again."""
        latest = self._latest
        if latest.down and (age := time.monotonic() - latest.ended) > RECHECK_SECONDS:
            self._start(lambda: latest.down, includes_all=False)
            return latest.down if age < FRESH_SECONDS else frozenset()
        return latest.down

    @property
    def all_are_down(self) -> bool:
        return bool(nodes := set(self._latest.segments.values())) and nodes <= self.down

    @property
    def may_hide_ssd(self) -> bool:
        """Whether the master still lists a node that is down, and so may name copies on its SSD."""
        return not self.down.isdisjoint(self._latest.segments.values())

    def live_segments(self, preferred: str) -> list[str]:
        """Returns the segments for a put to try in turn, or none if the master may choose among all."""
        down, segments = self.down, self._latest.segments
        if down.isdisjoint(segments.values()):
            return []
        live = [name for name, node in segments.items() if node not in down]
        return sorted(random.sample(live, len(live)), key=lambda name: name != preferred)

    def suspect(self, nodes: Callable[[], Iterable[str]]) -> None:
        """Starts a survey of these nodes and of all that the master lists, unless one has just been made."""
        if time.monotonic() - self._all_surveyed > self._silence_seconds:
            self._start(nodes, includes_all=True)

    def watcher(self, nodes: Callable[[], Iterable[str]]) -> Callable[[], None]:
        """Returns the `watch` of a transfer that starts now, which gives it up if a node is found down."""
        started, known = time.monotonic(), self.down

        def watch() -> None:
            if time.monotonic() - started > self._silence_seconds / 3:
                if found := self.down - known:
                    raise StoreError(f"the storage node {min(found)} does not answer")
                self.suspect(nodes)

        return watch

    def _start(self, nodes: Callable[[], Iterable[str]], includes_all: bool) -> None:
        # With a metadata service, the master does not know the ports of the nodes.
        if self._settings.metadata_server == "P2PHANDSHAKE":
            with self._lock:
                if self._running.done():
                    self._running = run_in_thread(
                        partial(self._survey, nodes, includes_all), "mooncake-nodes"
                    )

    def _survey(self, suspects: Callable[[], Iterable[str]], includes_all: bool) -> None:
        segments, before = self._segments(), self._latest.down
        nodes = {*before, *(segments.values() if includes_all else ())}
        if segments:
            nodes &= set(segments.values())
        else:
            with suppress(StoreError):
                nodes.update(suspects())
        down = asyncio.run(self._find_down(nodes))
        for node in down - before:
            log.fault("The Mooncake storage node %s does not answer, so it is avoided.", node, subject=node)
        self._latest = _Survey(time.monotonic(), down, segments)
        if includes_all:
            self._all_surveyed = time.monotonic()

    def _segments(self) -> dict[str, str]:
        if "://" not in (address := self._settings.master_server_address):
            ((host, master_port),) = endpoints(address)
            port = metrics_port(self._settings, master_port)
            with suppress(OSError, ValueError, KeyError, TypeError):
                page = read_page(host, port, "/get_segments_detail", self._silence_seconds / 4)
                return {each["segment_name"]: each["te_endpoint"] for each in json.loads(page)["segments"]}
        return {}

    async def _find_down(self, nodes: Collection[str]) -> frozenset[str]:
        """Returns the nodes that do not answer, or none if this machine's own link may be the cause."""
        seconds = self._silence_seconds
        masters = [each for each in endpoints(self._settings.master_server_address) if each[1]]
        places = [(host.strip("[]"), port) for node in nodes for host, _, port in [node.rpartition(":")]]
        link_is_quick, answers = await asyncio.gather(
            asyncio.gather(*(_answers(*master, seconds / 2) for master in masters)),
            asyncio.gather(*(_answers(*place, seconds) for place in places)),
        )
        if masters and not any(link_is_quick):
            return frozenset()
        return frozenset(node for node, answer in zip(nodes, answers, strict=True) if not answer)


async def _answers(host: str, port: int | str, seconds: float) -> bool:
    """Returns whether a server closes a connection that brings no request. A frozen one leaves it open."""

    async def probe(delay: float) -> bool:
        await asyncio.sleep(delay)
        with suppress(OSError, ValueError):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer), suppress(ConnectionResetError):
                writer.write_eof()
                await reader.read(1)
            return True
        return False

    probes = [asyncio.create_task(probe(n * seconds / (PROBES_PER_NODE + 1))) for n in range(PROBES_PER_NODE)]
    try:
        done, _ = await asyncio.wait(probes, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return any(each.result() for each in done)
    finally:
        for each in probes:
            each.cancel()
