"""The files in which a server keeps its pins and the list of its hottest objects, for its next start.

Each is written beside the socket, and also to a directory that outlasts a reboot. One thread does all the
reading and writing, in order, so a disk that hangs never holds up the event loop.

That directory changes with the tiers, and one that comes back still has what was deleted in the meantime.
So a deletion leaves an empty file, which overrules any such copy. It leaves one beside the socket, and one
in a directory that outlasts a reboot and is the same for any tiers.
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
        self._near, self._fixed = with_suffix_added(local.socket, ".state"), _fixed_place(local)
        self._places = [self._near, *filter(None, [_lasting_place(settings)])]
        """Those that have a copy of each file."""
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
        if data is None:
            if not self._deletions % _KEPT_DELETIONS:
                _drop_old_deletions(self._near)
                _drop_old_deletions(self._fixed)
            self._deletions += 1
        if self._fixed not in self._places:
            self._note_in_fixed_place(name, is_deleted=data is None)
        problems = [self._write_copy(place, name, data) for place in self._places]
        return next(filter(None, problems), None)

    def _write_copy(self, place: Path, name: str, data: bytes | None) -> str | None:
        try:
            _write(place / name, (data or b"") if place in (self._near, self._fixed) else data)
        except OSError as error:
            problem = f"{place} cannot be written: {error.strerror}"
            log.fault("The node server's state may not outlast it: %s. Set local.state_dir.", problem)
            return problem
        return None

    def _note_in_fixed_place(self, name: str, is_deleted: bool) -> None:
        """A service often has no home that it can write to, and needs none while its tiers stay the same."""
        with suppress(OSError):
            _write(self._fixed / name, b"" if is_deleted else None)

    def _read_anywhere(self, pattern: str) -> list[bytes]:
        copies = {place: _read(place, pattern) for place in dict.fromkeys([*self._places, self._fixed])}
        deleted = {name: data for name, data in copies[self._fixed].items() if not data}
        found = copies[self._places[-1]] | deleted | copies[self._near]
        for place in self._places:
            for name, data in found.items():
                if bool(data) != bool(copies[place].get(name)):
                    self._write_copy(place, name, data or None)
        return list(filter(None, found.values()))


def _read(place: Path, pattern: str) -> dict[str, bytes]:
    found = {}
    with suppress(OSError):
        for path in place.glob(pattern):
            with suppress(OSError):
                found[path.name] = read_capped(path, 2 * MAX_BODY_BYTES)
    return found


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
    for name in local.tiers:
        if directory := capabilities_of(settings, name).directory:
            return Path(directory, _node_name())  # Several hosts may share the directory.
    return _fixed_place(local)


def _fixed_place(local: LocalSettings) -> Path:
    """Returns a directory that outlasts a reboot, and does not depend on the tiers."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = f"{_node_name()}-{xxhash.xxh3_64_hexdigest(os.fsencode(local.socket))}"
    return local.state_dir or Path(home, "kvpool", name)


def _node_name() -> str:
    return f"node-{quote(socket.gethostname(), safe='')}"


def _write(path: Path, data: bytes | None) -> None:
    if data is None:
        with suppress(FileNotFoundError):
            path.unlink()
            _sync_directory(path.parent)
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with (draft := path.with_name("draft")).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
