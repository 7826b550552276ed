"""Finds out whether the master listens, and under which address the cluster can reach this machine."""

import fcntl
import ipaddress
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from kvpool.errors import StoreError
from kvpool.utils.log import RateLimitedLogger

DEFAULT_PORTS = {"": 50051, "etcd": 2379, "redis": 6379}
SIOCGIFADDR = 0x8915

log = RateLimitedLogger(__name__)


def endpoints(master: str) -> list[tuple[str, int]]:
    """Returns the hosts and ports in a master's address, or with high availability, its coordinator's."""
    scheme, _, rest = master.rpartition("://")
    found = []
    try:
        for part in re.split(r"[;,]", rest.rpartition("@")[2]):
            url = urlsplit(f"//{part}")
            if not url.hostname or re.search(r"\s", part) or url.port == 0 or scheme.startswith("http"):
                raise ValueError
            found.append((url.hostname, url.port or DEFAULT_PORTS.get(scheme, 0)))
    except ValueError:
        raise ValueError("write the master's address as host:port, such as 10.0.0.1:50051") from None
    return found


def own_address(master: str, configured: str, lends: bool, timeout: float) -> str:
    """Returns this machine's address for the cluster. Raises `StoreError` if no master answers."""
    facing = _address_facing(master, timeout)
    for address in filter(None, (configured, os.environ.get("VLLM_HOST_IP"))):
        if _is_usable(address, facing):
            return address
        log.fault("The Mooncake cluster could not reach this machine as %r, so it uses %s.", address, facing)
    if lends and _is_loopback(facing):
        # The master is on this machine, but those who read the lent memory may not be.
        return _outside_address() or facing
    return facing


def _address_facing(master: str, timeout: float) -> str:
    problem = ""
    for host, port in endpoints(master):
        if not port:  # A coordinator that is found by name, such as Kubernetes.
            return _outside_address() or "127.0.0.1"
        try:
            with _connect(host, port, timeout) as probe:
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError) as error:
            problem = f"no master answers at {host}:{port} ({error})"
    raise StoreError(problem)


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    """Tries IPv4 first where a name has both, as `localhost` may. Mooncake moves nothing between the two."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    *others, last = (str(each[4][0]) for each in sorted(found, key=lambda each: each[0] != socket.AF_INET))
    for address in others:
        with suppress(OSError):
            return socket.create_connection((address, port), timeout)
    return socket.create_connection((last, port), timeout)


def _is_usable(address: str, facing: str) -> bool:
    """Returns False for another machine's address, which a file copied between nodes may hold."""
    host = address.partition(":")[0] if address.count(":") == 1 else address
    try:
        family, kind, _, _, local = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(local)
    except (OSError, UnicodeError):
        return False
    found = str(local[0])
    return not ipaddress.ip_address(found).is_unspecified and (
        _is_loopback(facing) or not _is_loopback(found)
    )


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _outside_address() -> str | None:
    """Returns the address of the default route's interface, or else of the first other than the loopback."""
    routes = []
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]]
    for interface, *_ in sorted(routes, key=lambda route: route[1] != "00000000"):
        with suppress(OSError), socket.socket() as probe:
            request = interface.encode().ljust(40, b"\0")
            if not _is_loopback(address := socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, request)[20:24])):
                return address
    return None
