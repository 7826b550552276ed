"""Logging that shows up in an engine's output and cannot flood it."""

import logging
import sys
import time

REPEAT_SECONDS = 30.0


class RateLimitedLogger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, name: str) -> None:
        # vLLM configures only its own logger tree, so inside an engine ours hangs from it.
        super().__init__(logging.getLogger(f"vllm.{name}" if "vllm" in sys.modules else name))
        self._last: dict[str, float] = {}

    def fault(self, message: str, *args: object, exc_info: bool = False) -> None:
        """A warning that may recur at any rate: each message template is logged at most twice a minute."""
        now = time.monotonic()
        if now - self._last.get(message, -REPEAT_SECONDS) >= REPEAT_SECONDS:
            self._last[message] = now
            self.warning(message, *args, exc_info=exc_info, stacklevel=2)
