"""Finds the primary that a group of Sentinels watches."""

from contextlib import closing, suppress

from kvpool.errors import StoreError
from kvpool_backends.valkey.dialer import Address, Dialer
from kvpool_backends.valkey.resp import ErrorReply, NodeConnections, RespConnection, checked, info_fields
from kvpool_backends.valkey.settings import SENTINEL_PORT, SentinelSettings, parse_address


class SentinelGroup:
    """The Sentinels in the settings, and those that they have told of. One thread uses it at a time."""

    def __init__(self, settings: SentinelSettings, dialer: Dialer) -> None:
        self._settings, self._dialer = settings, dialer
        first = Address(dialer.host, dialer.port or SENTINEL_PORT)
        self._named = [first, *(Address(*parse_address(other)) for other in settings.others)]
        self._known = self._named
        """In the order in which they are asked: the last that answered comes first."""

    def primary(self) -> NodeConnections:
        """Returns connections to the primary. A new one fails if that server has become a replica."""
        problems = []
        for address in self._known:
            try:
                return self._primary_of(address)
            except Exception as error:
                problems.append(f"{address.host}:{address.port}: {error}")
        raise StoreError(f"no Sentinel leads to the primary. {'; '.join(problems)}")

    def _primary_of(self, address: Address) -> NodeConnections:
        name = self._settings.primary.encode()
        with closing(self._log_in(address)) as sentinel:
            found = checked(sentinel.ask(b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", name))
            others = sentinel.ask(b"SENTINEL", b"SENTINELS", name)
        if not found:
            raise StoreError(f"it watches no {self._settings.primary!r}; check valkey.sentinel.primary")
        rows = [] if isinstance(others, ErrorReply) else others
        states = [dict(zip(row[::2], row[1::2], strict=True)) for row in rows]
        told_of = [Address(state[b"ip"].decode(), int(state[b"port"])) for state in states]
        self._known = list(dict.fromkeys([address, *self._named, *told_of]))
        primary = self._dialer.node(Address(found[0].decode(), int(found[1])), _require_primary)
        with primary.connection():
            return primary

    def _log_in(self, address: Address) -> NodeConnections:
        """Uses the Sentinels' own password. Without one, it tries none, and then the primary's."""
        from valkey.exceptions import AuthenticationError

        if password := self._settings.password:
            username = self._settings.username
            return self._dialer.node(address, db=0, username=username, password=password.get_secret_value())
        anonymous = self._dialer.node(address, db=0, username=None, password=None)
        with suppress(AuthenticationError):
            reply = anonymous.ask(b"PING")
            if not (isinstance(reply, ErrorReply) and reply.code == "NOAUTH"):
                return anonymous
        anonymous.close()
        return self._dialer.node(address, db=0)


def _require_primary(connection: RespConnection) -> None:
    """Raises for a replica. Sentinel closes a demoted primary's connections, so clients come here."""
    connection.send([(b"INFO", b"replication")])
    if info_fields(connection.receive()).get("role", "master") != "master":
        raise StoreError("the primary has become a replica")
