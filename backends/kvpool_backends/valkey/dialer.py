"""Opens connections as `valkey.url` says, to the server that it names or to others of the same deployment."""

import ssl
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from kvpool.errors import ConfigError, StoreError
from kvpool_backends.valkey.resp import NodeConnections, RespConnection
from kvpool_backends.valkey.settings import ValkeySettings


class Address(NamedTuple):
    """Where a server listens, and the host name that it announces besides."""

    host: str
    port: int
    hostname: str = ""


class Dialer:
    """The connection options of `valkey.url`, checked, as valkey-py takes them."""

    def __init__(self, settings: ValkeySettings, timeout: float) -> None:
        if not settings.url:
            raise ConfigError("The valkey store needs valkey.url, such as valkey://10.0.0.1:6379.")
        if not find_spec("valkey"):
            raise ConfigError("The valkey store needs valkey-py: pip install valkey.")
        from valkey import ConnectionPool, SSLConnection

        password = settings.password and settings.password.get_secret_value()
        try:
            pool = ConnectionPool.from_url(settings.url, password=password)  # type: ignore[no-untyped-call]
            self._connection_class = pool.connection_class
            self._arguments = {"socket_timeout": timeout + 1, **pool.connection_kwargs, "protocol": 2}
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
        self.host: str = self._arguments.get("host", "localhost")
        self.port: int | None = self._arguments.get("port")
        self.pipeline_timeout: float | None = pool.connection_kwargs.get("socket_timeout")
        """A call with keys has no deadline unless the URL sets one: a slow link may need any time to drain a
        socket, and `disconnect` breaks off what the supervisor gives up."""

    def node(
        self,
        address: Address | None = None,
        check: Callable[[RespConnection], None] | None = None,
        **overrides: Any,
    ) -> NodeConnections:
        """Returns a pool of connections to `address`, or to the URL's server. It connects when it is used.

        A node's certificate may name the address, the host name that it announces, or the URL's host.
        """
        arguments, connection_class = self._arguments | overrides, self._connection_class
        if address:
            arguments |= {"host": address.host, "port": address.port}
            if arguments.get("ssl_check_hostname"):
                names = filter(None, (address.hostname, address.host, self.host))
                arguments["certificate_names"] = list(dict.fromkeys(names))
                connection_class = _tls_connection_class()
        return NodeConnections(connection_class, arguments, check)


@cache
def _tls_connection_class() -> type:
    """Returns the class, which is defined late because valkey-py is optional."""
    from valkey import SSLConnection

    class AliasedTlsConnection(SSLConnection):
        """Connects to one address, and accepts a certificate for any of several names."""

        def __init__(self, certificate_names: Sequence[str], **arguments: Any) -> None:
            super().__init__(**arguments)  # type: ignore[no-untyped-call]
            self._names = certificate_names

        def _connect(self) -> Any:
            for name in self._names:
                self._name = name
                try:
                    return super()._connect()  # type: ignore[no-untyped-call]
                except ssl.SSLCertVerificationError as error:
                    problem = error.verify_message
            raise StoreError(
                f"the certificate of {self.host}:{self.port} is not valid for {' or '.join(self._names)}: "
                f"{problem} Have the nodes announce the names in their certificates."
            )

        def _wrap_socket_with_ssl(self, sock: Any) -> Any:
            address, self.host = self.host, self._name  # valkey-py checks the certificate against `host`.
            try:
                return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
            finally:
                self.host = address

    return AliasedTlsConnection
