"""Reads files that a user names, with a limit on their size."""

import errno
from pathlib import Path

from kvpool.config.values import format_size


def read_capped(path: Path, limit: int) -> bytes:
    """Returns a file's bytes. Raises `OSError` past `limit`, so that a wrong path cannot exhaust memory."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {format_size(limit)}")
    return data
