"""Regular expressions for the names of objects, and the master's list of all names."""

import re
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from kvpool.backend import prefix_of
from kvpool.keys import AFTER_NAMESPACE, CHUNK_KEY, NAMESPACE_BYTES, TABLE, TENANT
from kvpool.remote.envelope import HEADER_BYTES
from kvpool_backends.mooncake.address import endpoints
from kvpool_backends.mooncake.cluster.figures import metrics_port
from kvpool_backends.mooncake.settings import MooncakeSettings

_ANY_NAMESPACE = prefix_of(bytes(NAMESPACE_BYTES)).replace(
    "00" * NAMESPACE_BYTES, f".{{{2 * NAMESPACE_BYTES}}}"
)
_KEY_END = len(prefix_of(TABLE)) + 2 * (AFTER_NAMESPACE.stop - AFTER_NAMESPACE.start)

ANY_OBJECT = f"(?!{prefix_of(TABLE)}){_ANY_NAMESPACE}[0-9a-f]{{{_KEY_END - len(prefix_of(TABLE))}}}"
"""Matches the start of any name but those of the pool's own records."""


def tenant_pattern(tenant: bytes) -> str:
    before, after = TENANT.start - AFTER_NAMESPACE.start, CHUNK_KEY.stop + 1 - TENANT.stop
    # After the stage comes the section, whose top bit marks a key that has a tenant.
    return f"{_ANY_NAMESPACE}.{{{2 * before}}}{tenant.hex()}.{{{2 * after}}}[89a-f]"


def listed_objects(settings: MooncakeSettings, pattern: str, timeout: float) -> Iterator[tuple[str, int]]:
    """Yields the name of each matching object, and the length that it has with a header.

    Only the master's metrics port lists names. Raises `OSError` if that cannot be read.
    """
    if "://" in settings.master_server_address:
        raise OSError("the master is behind a coordinator")
    ((host, master_port),) = endpoints(settings.master_server_address)
    wanted = re.compile(f"(?={ANY_OBJECT}){pattern}")
    try:
        with closing(
            HTTPConnection(host, metrics_port(settings, master_port), timeout=timeout)
        ) as connection:
            connection.request("GET", "/get_all_keys")
            if (response := connection.getresponse()).status != 200:
                raise OSError(f"its metrics port answers with HTTP status {response.status}")
            for line in response:
                if wanted.match(name := line.decode(errors="replace").strip()):
                    yield name, HEADER_BYTES + int(name[_KEY_END - 8 : _KEY_END], 16)
    except HTTPException:
        raise OSError("its metrics port does not answer in HTTP") from None
