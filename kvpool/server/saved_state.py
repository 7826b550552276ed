"""The files in which a server keeps its pins and the list of its hottest objects, for its next start.

Each is written beside the socket, and also to a directory that outlasts a reboot. One thread does all the
reading and writing, in order, so a disk that hangs never holds up the event loop.

That directory changes with the tiers, and one that comes back still has what was deleted in the meantime.
So a deletion leaves an empty file beside the socket, which overrules any such copy.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import xxhash

from kvpool.config import Settings
from kvpool.config.files import read_capped
from kvpool.server.endpoint import with_suffix_added
from kvpool.server.protocol import MAX_BODY_BYTES
from kvpool.server.settings import LocalSettings
from kvpool.store import capabilities_of
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool

log = RateLimitedLogger(__name__)

T = TypeVar("T")

_KEPT_DELETIONS = 2**14


class SavedState:
    """Small files by name. A failure is logged and reported, and never raised."""

    def __init__(self, settings: Settings) -> None:
        local: LocalSettings = settings.section("local")
        self._places = [with_suffix_added(local.socket, ".state"), *filter(None, [_lasting_place(settings)])]
        self._timeout = settings.timeout
        self._thread = PriorityThreadPool("state", 1, on_demand=True)
        self._deletions = 0

    def write(self, name: str, data: bytes | None) -> "asyncio.Future[str | None]":
        """Starts to replace a file, or with None to delete it. The result is what went wrong, if anything."""
        return self._start(partial(self._write_everywhere, name, data))

    async def written(self, writing: "asyncio.Future[str | None]") -> str | None:
        """Waits for a write, though not for a disk that hangs, and returns what went wrong."""
        await asyncio.wait([writing], timeout=self._timeout)
        return writing.result() if writing.done() else f"{self._places[-1]} has not answered in time"

    def read(self, pattern: str) -> "asyncio.Future[list[bytes]]":
        """Starts to read the files that match. One that any place lacks is copied there."""
        return self._start(partial(self._read_anywhere, pattern))

    async def close(self) -> None:
        await self.written(self._start(lambda: None))
        self._thread.close()

    def _start(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._thread.submit(work))

    def _write_everywhere(self, name: str, data: bytes | None) -> str | None:
        near, *lasting = self._places
        if data is None:
            if not self._deletions % _KEPT_DELETIONS:
                _drop_old_deletions(near)
            self._deletions += 1
        problems = [_write(near / name, data or b""), *(_write(place / name, data) for place in lasting)]
        return next(filter(None, problems), None)

    def _read_anywhere(self, pattern: str) -> list[bytes]:
        found: dict[str, bytes] = {}
        for place in reversed(self._places):
            with suppress(OSError):
                for path in place.glob(pattern):
                    with suppress(OSError):
                        found[path.name] = read_capped(path, 2 * MAX_BODY_BYTES)
        for place in self._places:
            for name, data in found.items():
                if data and not os.path.exists(place / name):
                    _write(place / name, data)
                elif not data and place is not self._places[0]:
                    _write(place / name, None)
        return list(filter(None, found.values()))


def _drop_old_deletions(place: Path) -> None:
    with suppress(OSError):
        empty = [(info.st_mtime, path) for path in place.iterdir() if not (info := path.stat()).st_size]
        for _, path in sorted(empty)[:-_KEPT_DELETIONS]:
            path.unlink()


def _lasting_place(settings: Settings) -> Path | None:
    """Returns a directory that outlasts a reboot, unless no object does."""
    local: LocalSettings = settings.section("local")
    if local.state_dir or not local.tiers:
        return local.state_dir
    host = quote(socket.gethostname(), safe="")
    for name in local.tiers:
        if directory := capabilities_of(settings, name).directory:
            return Path(directory, f"node-{host}")  # Several hosts may share the directory.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "kvpool", f"node-{host}-{xxhash.xxh3_64_hexdigest(os.fsencode(local.socket))}")


def _write(path: Path, data: bytes | None) -> str | None:
    try:
        if data is None:
            with suppress(FileNotFoundError):
                path.unlink()
                _sync_directory(path.parent)
            return None
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with (draft := path.with_name("draft")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_directory(path.parent)
    except OSError as error:
        problem = f"{path.parent} cannot be written: {error.strerror}"
        log.fault("The node server's state may not outlast it: %s. Set local.state_dir.", problem)
        return problem
    return None


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
