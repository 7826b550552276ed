"""The latest requests' reports, which the estimate and each `kvpool record` read at their own pace."""

import secrets
import time
from typing import Annotated

import msgspec

from kvpool.traffic.report import RequestReport

MAX_LOG_BYTES = 2**25
MAX_LOG_SECONDS = 60.0
_ENTRY_BYTES = 1024
"""About what an entry takes beside its chunk ids."""


class LoggedRequest(msgspec.Struct):
    """A report, and when it came."""

    milliseconds: int
    """Since the log's start."""
    report: RequestReport


class LogCursor(msgspec.Struct, frozen=True):
    """How far a reader has got."""

    log: Annotated[str, msgspec.Meta(max_length=32)]
    """The log's id, which is new at each start of a server."""
    position: Annotated[int, msgspec.Meta(ge=0)]
    unreported: Annotated[int, msgspec.Meta(ge=0)]
    """How many reports the engines had dropped by then."""


class LogExcerpt(msgspec.Struct):
    """The requests that follow a cursor, and the cursor after them."""

    requests: list[LoggedRequest]
    cursor: LogCursor
    lost: int
    """Requests since the earlier cursor that the log no longer has, or never had."""
    waiting: int
    """Requests after the new cursor."""
    now: int
    """In milliseconds since the log's start."""


class RequestLog:
    """A bounded log. It waits for no reader: one that falls behind loses requests, and is told how many."""

    def __init__(self) -> None:
        self.unreported = 0
        """How many reports the engines have dropped."""
        self._id, self._started = secrets.token_hex(8), time.monotonic()
        self._entries: dict[int, LoggedRequest] = {}
        self._first = self._next = self._bytes = 0

    @property
    def end(self) -> LogCursor:
        return LogCursor(self._id, self._next, self.unreported)

    def add(self, report: RequestReport) -> None:
        entry = self._entries[self._next] = LoggedRequest(self._now(), report)
        self._next += 1
        self._bytes += _size(entry)
        self.trim()

    def trim(self) -> None:
        """Drops the oldest entries, until the log is within its bounds."""
        oldest = self._now() - 1000 * MAX_LOG_SECONDS
        while self._bytes > MAX_LOG_BYTES or (
            self._bytes and self._entries[self._first].milliseconds < oldest
        ):
            self._bytes -= _size(self._entries.pop(self._first))
            self._first += 1

    def read(self, cursor: LogCursor, room: int) -> LogExcerpt:
        """Returns about `room` bytes of what follows a cursor. One of another log reads from the start."""
        if cursor.log != self._id:
            cursor = LogCursor(self._id, 0, 0)
        position = min(max(cursor.position, self._first), self._next)
        lost = max(position - cursor.position + self.unreported - cursor.unreported, 0)
        requests = []
        while position < self._next and room > 0:
            requests.append(self._entries[position])
            position, room = position + 1, room - _size(requests[-1])
        after = LogCursor(self._id, position, self.unreported)
        return LogExcerpt(requests, after, lost, self._next - position, self._now())

    def _now(self) -> int:
        return round(1000 * (time.monotonic() - self._started))


def _size(entry: LoggedRequest) -> int:
    return len(entry.report.chunks) + _ENTRY_BYTES
