"""An anonymous memory file that the ranks of one host share: a small value under a lock, then plain memory.

It has no name in any file system, so it needs no room in /dev/shm and ends with its last process. Other ranks
open it through /proc, which only the same user may do. Any thread may call a `SharedValue`.
"""

import ctypes
import fcntl
import os
import secrets
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kvpool.utils.memory import create_memory_file, map_file

T = TypeVar("T")

VALUE_BYTES = 2**22
"""The start of the file, where the value lies."""
_HEADER = struct.Struct("QQ")
"""The length and the checksum of the encoded value."""
_LOCK_POLL_SECONDS = 0.0001
_CHANGE_POLL_SECONDS = 0.0005, 0.02
"""The shortest and the longest pause between two looks at a value. Each is a quarter of the wait so far."""

# These calls keep the GIL. To win it back takes milliseconds, for which all other ranks would wait.
_flock = ctypes.PyDLL(None).flock


class SharedFileAddress(NamedTuple):
    """How another process finds a shared file."""

    host: str
    """Equal for the processes that see one another in /proc."""
    path: str
    name: str


class SharedFile:
    """One process's descriptor of a shared file, which is closed with this object."""

    def __init__(self, descriptor: int, address: SharedFileAddress) -> None:
        self.descriptor, self.address = descriptor, address
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, memory_bytes: int) -> Self:
        """Returns a new file, whose pages are allocated as they are first written."""
        host, name = _host_id(), f"kvpool-fetch-{secrets.token_hex(8)}"
        descriptor = create_memory_file(name, VALUE_BYTES + memory_bytes)
        return cls(descriptor, SharedFileAddress(host, f"/proc/{os.getpid()}/fd/{descriptor}", name))

    @classmethod
    def open(cls, address: SharedFileAddress) -> Self:
        """Raises `OSError` if the file's creator has ended, or hides its descriptors."""
        _check_name(address.path, address.name)
        file = cls(os.open(address.path, os.O_RDWR), address)
        _check_name(f"/proc/self/fd/{file.descriptor}", address.name)
        return file

    def map(self) -> NDArray[np.uint8]:
        return map_file(self.descriptor, transparent_huge_pages=True)


class SharedValueError(Exception):
    """Another process has stopped while it held the lock, or has died while it wrote the value."""


class SharedValue(Generic[T]):
    """A value that several processes change in turns. The kernel frees the lock of one that dies."""

    def __init__(self, file: SharedFile, memory: NDArray[np.uint8], kind: type[T], timeout: float) -> None:
        """The value starts as `kind()`. `timeout` is the longest wait for its lock."""
        self._file, self._memory = file, memory[:VALUE_BYTES].data
        self._kind, self._decoder, self._timeout = kind, msgspec.msgpack.Decoder(kind), timeout
        self._thread_lock = threading.Lock()
        self._is_stuck = False
        """The last wait for the lock ran out, so none waits until the lock has been seen free."""

    def wait_for_change(self, seen: T, timeout: float) -> None:
        """Waits until the value differs from what the caller has last made of it, or the time runs out."""
        started, (shortest, longest) = time.monotonic(), _CHANGE_POLL_SECONDS
        header = _header_of(msgspec.msgpack.encode(seen))
        while self._memory[: _HEADER.size] == header and (waited := time.monotonic() - started) < timeout:
            time.sleep(min(max(waited / 4, shortest), longest))

    @contextmanager
    def locked(self) -> Iterator[T]:
        """Yields the value, and stores what the block makes of it. Raises `SharedValueError`."""
        with self._thread_lock:
            self._lock_file()
            try:
                yield (value := self._read())
                self._write(value)
            finally:
                _flock(self._file.descriptor, fcntl.LOCK_UN)

    def _lock_file(self) -> None:
        started = time.monotonic()
        while _flock(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if self._is_stuck or (waited := time.monotonic() - started) > self._timeout:
                self._is_stuck = True
                raise SharedValueError("another rank keeps the lock")
            time.sleep(max(waited / 4, _LOCK_POLL_SECONDS))
        self._is_stuck = False

    def _read(self) -> T:
        length, checksum = _HEADER.unpack_from(self._memory)
        if not length:
            return self._kind()
        encoded = self._memory[_HEADER.size :][:length]
        if xxhash.xxh3_64_intdigest(encoded) != checksum:
            raise SharedValueError("another rank has died")
        return self._decoder.decode(encoded)

    def _write(self, value: T) -> None:
        encoded = msgspec.msgpack.encode(value)
        self._memory[_HEADER.size : _HEADER.size + len(encoded)] = encoded
        self._memory[: _HEADER.size] = _header_of(encoded)


def _header_of(encoded: bytes) -> bytes:
    return _HEADER.pack(len(encoded), xxhash.xxh3_64_intdigest(encoded))


def _host_id() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _check_name(path: str, name: str) -> None:
    if name not in os.readlink(path):
        raise FileNotFoundError(f"{path} is another file by now")
