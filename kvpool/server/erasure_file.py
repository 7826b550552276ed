"""The file beside the socket in which a server notes the erasures that it knows, and those that it owes.

The next server thus finishes what a tier that was down has missed, and takes no old erasure for news. Losing
the file with a reboot costs only that: each tier has its own log.
"""

from pathlib import Path

import msgspec

from kvpool.erasure import Erasure
from kvpool.server.endpoint import with_suffix_added
from kvpool.server.tier_eraser import Stage
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


class ErasureNotes(msgspec.Struct):
    """What one server leaves for the next."""

    known: list[Erasure] = []
    stages: dict[str, list[tuple[Erasure, Stage]]] = {}
    """By a digest of each tier's settings, so that no other store is swept in its place."""
    disks: list[str] = []
    """The digests of the disks that the node has or once had, the present ones last."""


def read(socket: Path) -> ErasureNotes:
    try:
        return msgspec.json.decode(_path(socket).read_bytes(), type=ErasureNotes)
    except (OSError, msgspec.MsgspecError):
        return ErasureNotes()


def write(socket: Path, notes: ErasureNotes) -> None:
    path = _path(socket)
    draft = with_suffix_added(path, ".new")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(msgspec.json.encode(notes))
        draft.replace(path)
    except OSError as error:
        log.fault("The node server cannot note its erasures in %s: %s", path, error.strerror)


def _path(socket: Path) -> Path:
    return with_suffix_added(socket, ".erasures")
