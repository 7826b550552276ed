"""Logging that shows up in an engine's output and cannot flood it.

A logger is always named after its module, and its lines go to the root logger as any library's do. vLLM
configures only its own tree of loggers, so in an engine each line also goes to the handlers of `vllm.NAME`,
at that logger's level. That is decided for each line, so the order of the imports does not matter.
"""

import logging
import sys
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

REPEAT_SECONDS = 30.0
MAX_REMEMBERED = 256
"""How many distinct faults a logger remembers. It forgets the one that it logged longest ago."""


@dataclass
class _LoggedFault:
    logged_at: float
    suppressed: int = 0


class RateLimitedLogger(logging.LoggerAdapter[logging.Logger]):
    """A module's logger, with methods for messages that recur.

    Any thread may log. There is no lock, which a fork could inherit while it is held, so threads that race
    may log a fault twice or miscount its repeats.
    """

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))
        self._in_vllm = logging.getLogger(f"vllm.{name}")
        # `getLogger` does not know this logger, so a logging configuration cannot disable it by omission.
        self._to_vllm = logging.Logger(name)
        self._to_vllm.addHandler(_VllmForwarder(self.logger, self._in_vllm))
        self._last: OrderedDict[tuple[str, Hashable], _LoggedFault] = OrderedDict()
        self._warned: set[str] = set()
        self._noted: set[str] = set()

    def log(self, level: int, msg: object, *args: object, stacklevel: int = 1, **options: Any) -> None:
        is_in_engine = "vllm" in sys.modules and self._in_vllm.hasHandlers()
        # With no handler at all, Python prints warnings itself, which would repeat vLLM's line.
        if not is_in_engine or self.logger.hasHandlers():
            self.logger.log(level, msg, *args, stacklevel=stacklevel + 1, **options)
        if is_in_engine and self._in_vllm.isEnabledFor(level):
            self._to_vllm.log(level, msg, *args, stacklevel=stacklevel + 1, **options)

    def fault(self, message: str, *args: object, subject: Hashable = None, exc_info: bool = False) -> None:
        """Logs a warning that may recur at any rate, at most twice a minute for each template and subject.

        `subject` names what has failed, such as a store, so that its fault does not hide another's. A line
        says how many repeats were suppressed since the one before.
        """
        now, key = time.monotonic(), (message, subject)
        last = self._last.get(key)
        if last and now - last.logged_at < REPEAT_SECONDS:
            last.suppressed += 1
            return
        self._last.pop(key, None)
        self._last[key] = _LoggedFault(now)
        if len(self._last) > MAX_REMEMBERED:
            self._last.popitem(last=False)
        if last and last.suppressed:
            message += f" ({last.suppressed} more suppressed since the last such line)"
        self.warning(message, *args, exc_info=exc_info, stacklevel=2)

    def warning_once(self, message: str, *args: object) -> None:
        """Logs a warning unless this process has logged the same text. It is meant for settings."""
        text = message % args if args else message
        if text not in self._warned:
            self._warned.add(text)
            self.warning("%s", text, stacklevel=2)

    def first(self, message: str, *args: object) -> None:
        """Logs the first event of a kind in this process, and none of the later ones."""
        if message not in self._noted:
            self._noted.add(message)
            self.info(message, *args, stacklevel=2)


class _VllmForwarder(logging.Handler):
    """Passes a logger's records to vLLM's handlers, except where the root logger has delivered them."""

    def __init__(self, logger: logging.Logger, in_vllm: logging.Logger) -> None:
        super().__init__()
        self._logger, self._in_vllm = logger, in_vllm

    def emit(self, record: logging.LogRecord) -> None:
        served = logging.root.handlers if self._logger.isEnabledFor(record.levelno) else []
        printed = any(_is_console(handler) and record.levelno >= handler.level for handler in served)
        for handler in _handlers_of(self._in_vllm):
            repeats = handler in served or (printed and _is_console(handler))
            if record.levelno >= handler.level and not repeats:
                handler.handle(record)


def _handlers_of(logger: logging.Logger) -> list[logging.Handler]:
    """Returns a logger's handlers, and those of the ancestors that it propagates to."""
    return logger.handlers + (_handlers_of(logger.parent) if logger.propagate and logger.parent else [])


def _is_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
