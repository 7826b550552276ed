"""The cluster's nodes, capacity and use, as the master reports them on its metrics port."""

import re
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from kvpool.backend import hide_secrets
from kvpool.utils.threads import run_in_thread
from kvpool_backends.mooncake.address import DEFAULT_PORTS, endpoints
from kvpool_backends.mooncake.settings import MooncakeSettings

DEFAULT_METRICS_PORT = 9003
NO_STORAGE = "The cluster has no storage: no node lends it memory. Run `kvpool serve --join` on one."
MIXED_FAMILIES = (
    "Some nodes have IPv4 addresses and others IPv6, and Mooncake moves nothing between the two. "
    "Have them all join the same IP address of the master."
)

_READ_SECONDS = 3.0
_FRESH_SECONDS = 60.0
_MAX_PAGE_BYTES = 2**24
_SAMPLE = re.compile(r'^(\w+)(?:\{segment="([^"]*)"\})? (\d+)(?:\.0*)?$', re.MULTILINE)


def metrics_port(settings: MooncakeSettings, master_port: int) -> int:
    """Returns the port on which the master at `master_port` reports its figures.

    A master on another port than the usual one takes the next, so that one number is all that a node needs.
    """
    if settings.master_metrics_port:
        return settings.master_metrics_port
    return DEFAULT_METRICS_PORT if master_port == DEFAULT_PORTS[""] else master_port % 65535 + 1


def read_page(host: str, port: int, path: str, timeout: float) -> str:
    """Returns a page of the master's, or raises `OSError`. It never goes through a proxy."""
    try:
        with closing(HTTPConnection(host, port, timeout=timeout)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"it answers with HTTP status {response.status}")
            return response.read(_MAX_PAGE_BYTES).decode(errors="replace")
    except (HTTPException, UnicodeError):
        raise OSError("it does not answer in HTTP") from None


def read_figures(host: str, port: int, timeout: float) -> dict[str, Any]:
    """Returns the cluster's figures from the master's metrics port, or raises `OSError`."""
    samples: dict[str, dict[str, int]] = {}
    for name, segment, value in _SAMPLE.findall(read_page(host, port, "/metrics", timeout)):
        samples.setdefault(name, {})[segment] = int(value)

    def total(name: str) -> int:
        if name not in samples:
            raise OSError("what answers there is not a Mooncake master")
        return sum(samples[name].values())

    used = samples.get("segment_allocated_bytes", {})
    nodes = [
        {"address": segment, "capacity": capacity, "used": used.get(segment, 0)}
        for segment, capacity in sorted(samples.get("segment_total_capacity_bytes", {}).items())
        if capacity
    ]
    figures = {
        "capacity": total("master_total_capacity_bytes"),
        "used": total("master_allocated_bytes"),
        "objects": total("master_key_count"),
        "nodes": nodes,
    }
    if not figures["capacity"]:
        return figures | {"problem": NO_STORAGE}
    hosts = [str(node["address"]).rpartition(":")[0] for node in nodes]
    if any(":" in host for host in hosts) and any(re.fullmatch(r"[\d.]+", host) for host in hosts):
        return figures | {"problem": MIXED_FAMILIES}
    return figures


class ClusterFigures:
    """Reads the figures on a thread of its own, so that a firewall on their port never stalls a caller.

    Any thread may call. The lock guards the one read under way.
    """

    def __init__(self, settings: MooncakeSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._reading: Future[None] | None = None
        self._latest: tuple[float, dict[str, Any]] | None = None
        """When the latest read ended, and what it found."""

    def status(self, patience: float) -> dict[str, Any]:
        """Starts a read and waits up to `patience` for it. Returns the latest figures, or a `warning`."""
        address = self._settings.master_server_address
        status = {"master": hide_secrets(address)}
        if "://" in address:
            return status | {
                "warning": "Behind a coordinator, ask the master's own metrics port for figures."
            }
        ((host, master_port),) = endpoints(address)
        port = metrics_port(self._settings, master_port)
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = run_in_thread(lambda: self._read(host, port), "mooncake-figures")
            reading = self._reading
        wait([reading], patience)
        if (latest := self._latest) and time.monotonic() - latest[0] < _FRESH_SECONDS:
            return status | latest[1]
        return status | _unknown(port, "it has not answered yet")

    def _read(self, host: str, port: int) -> None:
        try:
            figures = read_figures(host, port, _READ_SECONDS)
        except OSError as error:
            figures = _unknown(port, error.strerror or str(error))
        self._latest = time.monotonic(), figures


def _unknown(port: int, cause: str) -> dict[str, Any]:
    return {
        "warning": f"The cluster's figures cannot be read from port {port} of its master ({cause}). "
        "Open that port to this machine, or name the right one in mooncake.master_metrics_port."
    }
