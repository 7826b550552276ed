"""The deadline of one backend call. It measures the time without progress, and tells slow from dead.

The call's caller waits here. The caller of an earlier call may renew the deadline, by a single assignment.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from enum import Enum
from typing import Any

from kvpool.keys import Key
from kvpool.remote.batches import BatchedWork
from kvpool.utils.threads import has_succeeded

LOOKS_PER_TIMEOUT = 8
PROBE_AFTER = 1 / 3
"""The fraction of `timeout` after which a silent call's store is asked whether it still answers."""


class CallEnd(Enum):
    """How the wait for a call ended."""

    ANSWERED = "answered"
    """The call returned or raised."""
    TOO_LARGE = "too large"
    """It ran out of time on a store that answers lookups, where a smaller batch may pass."""
    STALLED = "stalled"
    """It ran out of time, and its size is no excuse."""


class ProgressDeadline:
    """Runs out once a call has shown no progress for `timeout`."""

    def __init__(self, work: Callable[[], Any], timeout: float) -> None:
        self._batched = work if isinstance(work, BatchedWork) else None
        self._timeout = timeout
        self._renewed_at = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._renewed_at

    def renew(self) -> None:
        self._renewed_at = time.monotonic()

    def wait(
        self,
        result: Future[Any],
        on_progress: Callable[[], None],
        look_up: Callable[[Sequence[Key]], Future[Any] | None],
    ) -> CallEnd:
        """Waits for the call. `look_up` starts a lookup beside it, if it can."""
        work, timeout = self._batched, self._timeout
        if work is None:
            return CallEnd.ANSWERED if wait([result], timeout).done else CallEnd.STALLED
        progress = 0
        probe: Future[Any] | None = None
        while not wait([result], timeout / LOOKS_PER_TIMEOUT).done:
            if progress != (progress := work.progress()):
                on_progress()
            store_answers = probe is not None and has_succeeded(probe)
            if self.silent_seconds < timeout * PROBE_AFTER:
                probe = None if store_answers else probe  # An answer counts only for the present silence.
            elif self.silent_seconds >= timeout * (work.timeouts_allowed if store_answers else 1):
                work.start_small()
                return CallEnd.TOO_LARGE if store_answers and work.can_shrink else CallEnd.STALLED
            elif probe is None and (work.can_shrink or work.timeouts_allowed > 1):
                probe = look_up(work.batch_keys[:1])
        return CallEnd.ANSWERED
