"""Reads and writes the files of objects."""

import errno
import fcntl
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kvpool.backend import GetResult
from kvpool.utils.memory import PAGE, PAGED_BYTES, is_cached


def write(path: str, buffer: memoryview) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        while buffer:
            buffer = buffer[os.write(descriptor, buffer) :]
    finally:
        os.close(descriptor)


def read_all(paths: Sequence[str], buffers: Sequence[memoryview], direct: bool) -> list[GetResult]:
    """Reads each file into its buffer.

    With `direct`, the device fills the buffers itself where it can, which takes almost no CPU time.
    """
    reads = [
        (path, buffer, direct and len(buffer) >= PAGED_BYTES and _is_aligned(buffer))
        for path, buffer in zip(paths, buffers, strict=True)
    ]
    for path, _, directly in reads:
        if not directly:
            _read_ahead(path)
    with mmap.mmap(-1, PAGE) as last:
        return [_read(path, buffer, last if directly else None) for path, buffer, directly in reads]


def modified(path: str) -> float:
    """Returns the file's modification time, or 0 if it is gone."""
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return 0


def unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _is_aligned(buffer: memoryview) -> bool:
    return np.frombuffer(buffer, np.uint8).ctypes.data % PAGE == 0


def _read_ahead(path: str) -> None:
    """Starts reading a file, so that the device works on a whole batch at once. `_read` reports errors."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)


def _read(path: str, buffer: memoryview, last: mmap.mmap | None) -> GetResult:
    """Reads one file: directly if it is uncached and `last` gives room for its last, partial block."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return GetResult.ABSENT
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES):
            raise  # The trouble is this process's, and no reason to remove the object.
        return GetResult.FAILED
    try:
        if last and not is_cached(descriptor) and _fill_directly(descriptor, buffer, last):
            return GetResult.FILLED
        beyond = bytearray(1)
        while (count := os.readv(descriptor, [buffer, beyond])) and count < len(buffer):
            buffer = buffer[count:]
        return GetResult.FILLED if count == len(buffer) else GetResult.WRONG_LENGTH
    except OSError:
        return GetResult.FAILED
    finally:
        os.close(descriptor)


def _fill_directly(descriptor: int, buffer: memoryview, last: mmap.mmap) -> bool:
    """Reads a file with O_DIRECT.

    Returns False after any trouble. The file system may lack direct reads, so an ordinary read must decide.
    """
    body = len(buffer) // PAGE * PAGE
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        if os.preadv(descriptor, [buffer[:body], last], 0) == len(buffer):
            buffer[body:] = last[: len(buffer) - body]
            return True
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return False
