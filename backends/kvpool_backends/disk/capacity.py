"""Decides how much a client lets the pool hold.

Only a server or an engine with `disk.capacity` in its settings may shrink a pool. It notes that value in
the directories. A command, or a client with the default, keeps at least what is noted and what it finds.
"""

import os
from contextlib import suppress

from kvpool.store import Role, StoreContext
from kvpool_backends.disk.directories import PoolDirectories
from kvpool_backends.disk.settings import DiskSettings

DRIVE_OVERHEAD = 64 * 2**10
"""What a drive's directories and small files take."""
SEGMENT_DIVISOR = 64
"""This fraction of the capacity is kept for the preallocated ends of the segments that are being filled."""
MAX_SEGMENT_BYTES = 2**30


class DiskCapacity:
    """The limit that one client keeps to."""

    def __init__(self, settings: DiskSettings, client: StoreContext, directories: PoolDirectories) -> None:
        self.limit = settings.capacity
        self._is_noted = client.role is not Role.TOOL
        self.may_shrink = self._is_noted and client.may_shrink and "capacity" in settings.model_fields_set
        self._directories = directories
        self._drives = len(directories.drives)
        self._is_settled = False

    @property
    def segment_bytes(self) -> int:
        return min(self.limit // SEGMENT_DIVISOR // self._drives, MAX_SEGMENT_BYTES)

    @property
    def for_objects(self) -> int:
        return max(self.limit - self._drives * (DRIVE_OVERHEAD + self.segment_bytes), self.limit // 2)

    def settle(self) -> None:
        """Sets the limit from what the directories hold when they are first read, and notes it in them."""
        if not self._is_settled:
            self._is_settled = True
            self.refresh()
            self._make_room_for(self._directories.used)
        if self._is_noted:
            for drive in self._directories.drives:
                with suppress(OSError):
                    if self._read_note(drive.path / "capacity") != self.limit:
                        draft = drive.path / f"capacity.{os.urandom(8).hex()}"
                        try:
                            draft.write_text(str(self.limit))
                            draft.replace(drive.path / "capacity")
                        finally:
                            draft.unlink(missing_ok=True)

    def refresh(self) -> None:
        """Follows a server or an engine that has raised the capacity, or a released one that has more."""
        if not self.may_shrink:
            notes = [self._read_note(drive.path / "capacity") for drive in self._directories.drives]
            self.limit = max(self.limit, *notes)
            self._make_room_for(sum(each.used for each in self._directories.released if each.is_writable))

    def _make_room_for(self, used: int) -> None:
        if not self.may_shrink and used > self.limit:
            self.limit = used + used // (SEGMENT_DIVISOR - 1) + self._drives * DRIVE_OVERHEAD + 1

    @staticmethod
    def _read_note(path: os.PathLike[str]) -> int:
        with suppress(OSError, ValueError), open(path, "rb") as note:
            return int(note.read(18))
        return 0
