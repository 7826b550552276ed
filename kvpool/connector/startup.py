"""How an engine's start reads kvpool's settings, and how kvpool stops it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvpool.config import Settings, load_settings
from kvpool.errors import KVPoolError
from kvpool.utils.released_paths import keep_released_names


class StartupError(SystemExit, KVPoolError):
    """Stops an engine's start. Uncaught, it ends the process with its message and no traceback."""


@contextmanager
def exit_on_startup_error() -> Iterator[None]:
    """Stops start-up with our message alone, where vLLM would bury an exception in a traceback."""
    try:
        yield
    except KVPoolError as error:
        raise StartupError(f"kvpool: {error}") from None


def settings_of(extra_config: Mapping[str, Any]) -> Settings:
    return load_settings(inline=extra_config)


keep_released_names(__name__)
