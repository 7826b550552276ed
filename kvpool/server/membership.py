"""The file beside the socket which says that this node has joined a cluster.

It outlasts the server. While that restarts, an engine would otherwise start a server of its own, which would
take the socket and be outside the cluster.
"""

import shlex
from pathlib import Path

import msgspec

from kvpool.errors import ConfigError
from kvpool.server.endpoint import with_suffix_added


class Membership(msgspec.Struct, frozen=True):
    """The cluster that a node has joined."""

    tier: str
    master: str
    """The master's address, with no secret in it."""

    @property
    def command(self) -> str:
        return f"kvpool serve --join {shlex.quote(self.master)}"


def read(socket: Path) -> Membership | None:
    """Returns the cluster of the node whose server listens at `socket`, or None if it has joined none."""
    try:
        return msgspec.json.decode(_path(socket).read_bytes(), type=Membership)
    except (OSError, msgspec.MsgspecError):
        return None


def write(socket: Path, membership: Membership | None) -> None:
    """Records the node's cluster, or with None that it has left."""
    path = _path(socket)
    try:
        if membership is None:
            path.unlink(missing_ok=True)
            return
        draft = with_suffix_added(path, ".new")
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(msgspec.json.encode(membership))
        draft.chmod(0o644)  # Engines may run as other users.
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"local.socket: cannot change {path}: {error.strerror}.") from None


def _path(socket: Path) -> Path:
    return with_suffix_added(socket, ".joined")
