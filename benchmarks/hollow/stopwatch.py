"""Times a connector in the scheduler's thread."""

import time
from collections.abc import Callable
from typing import Any


class Stopwatch:
    """Stands between vLLM's scheduler and its connector, and adds up the time that the calls take."""

    def __init__(self, connector: Any) -> None:
        self.seconds = 0.0
        self.news = False
        """Set by a first question about a request, by its answer, and by a report. The rest is polling."""
        self._asked: set[str] = set()
        for name in dir(type(connector)):
            if not name.startswith("_") and callable(getattr(type(connector), name)):
                setattr(connector, name, self._timed(getattr(connector, name)))
        self._inside = False

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return method(*args, **kwargs)
            self._inside, started = True, time.perf_counter()
            try:
                result = method(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - started
                self._inside = False
            if method.__name__ == "get_num_new_matched_tokens":
                self.news |= result[0] is not None or args[0].request_id not in self._asked
                self._asked.add(args[0].request_id)
            self.news |= method.__name__ == "update_connector_output"
            return result

        return timed
