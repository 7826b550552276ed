"""The node server's `/metrics` and `/health`.

HTTP threads ask the event loop for its status, so a stuck loop shows as an unhealthy server.
"""

import asyncio
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvpool.errors import ConfigError
from kvpool.server.traffic import TrafficMonitor
from kvpool.server.traffic.metrics import TrafficCollector

PREFIX = "kvpool_node_"
_ANSWER_SECONDS = 3.0

# Per metric: its field in the status, and its help. A name that ends in _total is a counter.
# A list is reported by its length.
SERVER = {
    "capacity_bytes": ("capacity", "Size of the pool's memory."),
    "used_bytes": ("used", "Memory that holds objects."),
    "free_bytes": ("free", "Memory that is neither used nor reserved."),
    "reserved_bytes": ("reserved", "Memory that is being written."),
    "leased_bytes": ("leased", "Used memory that is being read."),
    "index_bytes": ("index_bytes", "Size of the index and its history."),
    "objects": ("objects", "Objects in memory."),
    "leases": ("leases", "Reads of objects under way."),
    "clients": ("clients", "Attached clients."),
    "hints": ("hints", "Hits that queued requests will load."),
    "warm": ("warm", "1 once the memory is populated."),
    "uptime_seconds": ("uptime", "Time since the server started."),
    "misses_total": ("misses", "Keys looked up and found in no tier."),
    "evicted_total": ("evicted", "Objects evicted from memory."),
    "expired_total": ("expired", "Objects that expired in memory."),
    "refused_total": ("refused", "Objects for which memory had no room."),
    "declined_total": ("declined", "Objects that were not admitted, since memory held better ones."),
    "checksum_rejections_total": ("checksum_rejections", "Objects that came damaged from a tier."),
    "bad_requests_total": ("bad_requests", "Malformed or oversized messages."),
}
BY_TIER = {
    "hits_total": ("hits", "Keys looked up and found."),
    "tier_healthy": ("healthy", "1 while the tier answers in time, and reports no problem."),
    "tier_used_bytes": ("used", "Bytes in the tier, where it can tell."),
    "tier_capacity_bytes": ("capacity", "Size of the tier, where it can tell."),
    "tier_nodes": ("nodes", "Nodes that lend memory to the tier, if it is a cluster."),
    "tier_backlog_bytes": ("backlog", "Bytes that wait to be written."),
    "tier_written_total": ("written", "Objects written down."),
    "tier_dropped_total": ("dropped", "Objects that were not written down."),
    "tier_lost_total": ("lost", "Objects in use that the tier no longer had."),
    "tier_fetched_total": ("fetched", "Objects fetched into memory."),
    "tier_errors_total": ("errors", "Failed calls."),
    "tier_store_errors_total": ("store_errors", "Faults of the tier's store, unreadable objects included."),
    "tier_checksum_rejections_total": ("checksum_rejections", "Objects that came damaged from the tier."),
    "tier_breaker_open": ("breaker_open", "1 while the server treats the tier's store as down."),
    "tier_late_total": ("late", "Lookups answered without the tier."),
}
BY_NAMESPACE = {
    "namespace_used_bytes": ("used", "Memory that the namespace uses or has reserved."),
    "namespace_objects": ("objects", "Its objects in memory."),
    "namespace_clients": ("clients", "Attached clients that have used it."),
}


class StatusSource(Protocol):
    """What the HTTP endpoints need from the server. They use it only on the event loop."""

    traffic: TrafficMonitor

    @property
    def serving(self) -> bool: ...

    async def status(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class _StatusCollector(Collector):
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        for table, labels, rows in (
            (SERVER, [], {"": self.status}),
            (BY_TIER, ["tier"], self.status["tiers"]),
            (BY_NAMESPACE, ["kv_namespace"], self.status["namespaces"]),
        ):
            for name, (field, text) in table.items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(PREFIX + name, text, labels=labels)
                for label, row in rows.items():
                    value = row.get(field)
                    if isinstance(value, int | float | list):
                        family.add_metric([label], len(value) if isinstance(value, list) else value)
                yield family


def serve(host: str, port: int, server: StatusSource, loop: asyncio.AbstractEventLoop) -> None:
    """Starts a thread that answers HTTP requests. Raises `ConfigError` if it cannot listen."""

    async def answer(path: str) -> tuple[HTTPStatus, bytes]:
        if not server.serving:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"starting or stopping\n"
        if path == "/health":
            return HTTPStatus.OK, b"ok\n"
        if path != "/metrics":
            return HTTPStatus.NOT_FOUND, b"The paths are /metrics and /health.\n"
        registry = CollectorRegistry()
        registry.register(_StatusCollector(await server.status()))
        registry.register(TrafficCollector(PREFIX, server.traffic.status()))
        return HTTPStatus.OK, generate_latest(registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            pending = asyncio.run_coroutine_threadsafe(answer(self.path.partition("?")[0]), loop)
            try:
                code, body = pending.result(_ANSWER_SECONDS)
            except TimeoutError:
                code, body = HTTPStatus.SERVICE_UNAVAILABLE, b"stalled\n"
            self.send_response(code)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Logs nothing, because probes would fill the log."""

    # The standard HTTP server would ask DNS for its own name, which can hold up the start.
    class HttpServer(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        http = HttpServer((host, port), Handler)
    except (OSError, TypeError, UnicodeError) as error:
        raise ConfigError(f"local.metrics_port: cannot listen on {host!r} port {port}: {error}.") from None
    threading.Thread(target=http.serve_forever, name="metrics", daemon=True).start()
