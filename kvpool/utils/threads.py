"""A few threads that run tasks, lowest order first.

Any thread may submit. The condition guards the heap and the count; a task runs without it.
"""

import heapq
import itertools
import threading
from collections.abc import Callable

from kvpool.utils.log import Log

log = Log(__name__)

Task = Callable[[], object]


class Lane:
    GIVE_WAY_SECONDS = 0.1
    """How long a task waits for the lane ahead to fall idle. The bound keeps this lane from starving."""

    def __init__(self, name: str, threads: int, behind: "Lane | None" = None) -> None:
        self._behind = behind
        self._heap: list[tuple[int, int, Task]] = []
        self._sequence = itertools.count()
        self._unfinished = 0
        self._closed = False
        lock = threading.Lock()
        self._work = threading.Condition(lock)
        self._idle = threading.Condition(lock)
        for number in range(threads):
            threading.Thread(target=self._serve, name=f"kvpool-{name}-{number}", daemon=True).start()

    def submit(self, task: Task, order: int = 0) -> None:
        with self._work:
            heapq.heappush(self._heap, (order, next(self._sequence), task))
            self._unfinished += 1
            self._work.notify()

    def wait_idle(self, timeout: float) -> bool:
        with self._idle:
            return self._idle.wait_for(lambda: not self._unfinished, timeout)

    def close(self) -> None:
        """The threads end once no task is left."""
        with self._work:
            self._closed = True
            self._work.notify_all()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._work:
            self._work.wait_for(lambda: self._heap or self._closed)
            if not self._heap:
                return False
            task = heapq.heappop(self._heap)[2]
        try:
            if self._behind:
                self._behind.wait_idle(self.GIVE_WAY_SECONDS)
            task()
        except BaseException:
            log.fault("A kvpool task failed.", exc_info=True)
        with self._idle:
            self._unfinished -= 1
            if not self._unfinished:
                self._idle.notify_all()
        return True
