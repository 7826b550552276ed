"""The command line of Mooncake's master: its program, where it listens, and the flags that suit KV."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kvpool.errors import ConfigError, StoreError
from kvpool.tools.cluster import MasterOptions
from kvpool_backends.mooncake.address import DEFAULT_PORTS, endpoints
from kvpool_backends.mooncake.cluster.figures import metrics_port
from kvpool_backends.mooncake.settings import MooncakeSettings

KV_FLAGS = {
    # Until a dead node is forgotten, lookups promise its objects and their loads fail.
    "client_ttl": "5",
    # What a node does not keep in its own segment goes to the emptier ones, such as one that has come back.
    "allocation_strategy": "free_ratio_first",
    # A chunk that a dead writer left unfinished cuts its prefix short until another may write it.
    "put_start_discard_timeout_sec": "10",
}
_OWN_FLAGS = {
    "rpc_address": "--host",
    "rpc_interface": "--host",
    "metrics_host": "--host",
    "port": "--port",
    "rpc_port": "--port",
    "metrics_port": "mooncake.master_metrics_port",
}
"""The flags that the supervisor depends on, and how to set each instead."""


@dataclass(frozen=True)
class MasterCommand:
    """How to start the master, and where it will listen."""

    arguments: tuple[str, ...]
    host: str
    """An IP address, which may be the one for all interfaces."""
    port: int
    metrics_port: int

    @property
    def on_all_interfaces(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified

    @property
    def local_host(self) -> str:
        """The address at which this machine reaches the master."""
        return "127.0.0.1" if self.on_all_interfaces else self.host

    @property
    def address(self) -> str:
        return (
            f"[{self.local_host}]:{self.port}" if ":" in self.local_host else f"{self.local_host}:{self.port}"
        )

    def check_ports(self) -> None:
        """Raises if the master could not listen. Mooncake would share its port with another master."""
        for port, use in (self.port, "the master"), (self.metrics_port, "the master's metrics"):
            try:
                _bind(self.host, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise ConfigError(f"Cannot listen on port {port} for {use}: {error.strerror}.") from None
                raise StoreError(
                    f"Port {port}, for {use}, is in use. Is a master running already? "
                    "Stop what listens there, or choose another port with --port."
                ) from None


def mooncake_directory() -> Path:
    """Returns where Mooncake is installed, without loading its libraries."""
    spec = find_spec("mooncake")
    if spec is None or not spec.submodule_search_locations:
        raise ConfigError("A cluster needs Mooncake: pip install mooncake-transfer-engine-non-cuda.")
    return Path(next(iter(spec.submodule_search_locations)))


def master_command(settings: MooncakeSettings, options: MasterOptions) -> MasterCommand:
    address = settings.master_server_address
    if "://" in address:
        raise ConfigError(
            "mooncake.master_server_address names a coordinator, and `kvpool master` runs a single master. "
            "For high availability, run Mooncake's own mooncake_master."
        )
    for flag in options.flags:
        if flag.startswith("-") and (name := flag.lstrip("-").partition("=")[0]) in _OWN_FLAGS:
            raise ConfigError(f"kvpool sets Mooncake's --{name} itself. Use {_OWN_FLAGS[name]} instead.")
    if options.flags and not options.flags[0].startswith("-"):
        raise ConfigError(f"{options.flags[0]!r} is not a flag of Mooncake's. An address goes after --host.")
    named_host, named_port = endpoints(address)[0] if address else ("", DEFAULT_PORTS[""])
    host = _own_address(options.host) if options.host is not None else _address_in_settings(named_host)
    port = options.port or named_port
    figures_port = metrics_port(settings, port)
    if figures_port == port:
        raise ConfigError(f"mooncake.master_metrics_port must differ from the master's port, {port}.")
    flags = KV_FLAGS | {
        "rpc_address": host,
        "rpc_port": port,
        "metrics_host": host,
        "metrics_port": figures_port,
    }
    if settings.enable_ssd_offload:
        flags["enable_offload"] = "true"
    if "MC_LOG_LEVEL" not in os.environ:
        flags["minloglevel"] = 2  # Or it prints its figures every 10 s, and warns of each node that joins.
    # An older Mooncake may lack one of our flags. The user's come last, and so win.
    ours = [f"--undefok={','.join(KV_FLAGS)}", *(f"--{name}={value}" for name, value in flags.items())]
    return MasterCommand((str(_program()), *ours, *options.flags), host, port, figures_port)


def _program() -> Path:
    path = mooncake_directory() / "mooncake_master"
    with suppress(OSError):
        if not os.access(path, os.X_OK):  # Some wheels leave this to their launcher.
            path.chmod(0o755)
    if not os.access(path, os.X_OK):
        raise ConfigError(
            f"Mooncake's master, {path}, is missing or is not executable. Install Mooncake again."
        )
    return path


def _own_address(host: str) -> str:
    """Returns the first IP address of `host` on which this machine can listen."""
    with suppress(OSError, UnicodeError):
        for *_, (address, *_) in socket.getaddrinfo(host.strip("[] "), 0, type=socket.SOCK_STREAM):
            with suppress(OSError):
                _bind(str(address), 0)
                return str(address)
    raise ConfigError(f"--host {host!r} is not an address of this machine. A port goes after --port.")


def _address_in_settings(host: str) -> str:
    """Returns `host` if it is one of this machine's IP addresses, else the address for all interfaces.

    A name may mean the loopback here and another address elsewhere, or stand for a load balancer.
    """
    with suppress(OSError, ValueError):
        address = "127.0.0.1" if host == "localhost" else str(ipaddress.ip_address(host))
        _bind(address, 0)
        return address
    with suppress(OSError):
        _bind("::1", 0)
        return "::"  # Mooncake then listens on IPv4 too.
    return "0.0.0.0"


def _bind(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind((host, port))
