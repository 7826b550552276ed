"""The arena: an anonymous file that the server creates and every client maps.

It has no name in any file system, so the kernel frees it with the last process that uses it.
"""

import ctypes
import mmap
import os
import platform
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.config import format_size
from kvpool.errors import ConfigError
from kvpool.server import host_memory
from kvpool.server.settings import LocalSettings
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.memory import (
    HUGE_PAGE_BYTES,
    claim_pages,
    collapse,
    create_memory_file,
    libc,
    map_file,
    populate,
)

log = RateLimitedLogger(__name__)

NAME = "kvpool-arena"
STEP_BYTES = 2**26
_MPOL_INTERLEAVE = 3
_MBIND = {"x86_64": 237, "aarch64": 235}


class ServerArena:
    """The server's own mapping of an arena, and the thread that allocates its pages."""

    def __init__(self, settings: LocalSettings, replaces_bytes: int = 0) -> None:
        """`replaces_bytes` is the size of an arena that will be freed as this one fills."""
        self.fd, self.memory, self.has_reserved_pages = create(settings, replaces_bytes)
        self.has_huge_pages = self.has_reserved_pages
        # Collapsing would undo a NUMA placement, because a huge page lies where its first small page did.
        self._collapses = settings.huge_pages == "auto" and not self.has_reserved_pages and not settings.numa
        self.is_warm = self._is_retired = False
        self._populating: threading.Thread | None = None

    def populate(self, done: Callable[[], None]) -> None:
        """Starts to allocate all pages, so that no request waits for a page fault. It then calls `done`."""

        def work() -> None:
            for start in range(0, len(self.memory), STEP_BYTES):
                if self._is_retired:
                    return
                self.allocate(start, start + STEP_BYTES)
            self.is_warm = True
            done()

        self._populating = threading.Thread(target=work, name="populate", daemon=True)
        self._populating.start()

    def allocate(self, start: int, end: int) -> None:
        """Allocates the pages of a range that starts on a huge page."""
        if self._collapses and len(self.memory) - start >= HUGE_PAGE_BYTES:
            self._collapses = self.has_huge_pages = collapse(self.memory[start:end])
        for _ in populate(self.memory[start:end], allocate=True):
            pass

    def retire(self) -> None:
        """Stops allocating pages, and closes the descriptor. The mapping stays."""
        self._is_retired = True
        if self._populating:
            self._populating.join()
        os.close(self.fd)

    def free(self, start: int, end: int) -> None:
        """Gives a range's pages back to the kernel, in every process. They read as zeros from then on."""
        if (part := self.memory[start:end]).size:
            libc.madvise(part.ctypes.data, part.size, mmap.MADV_REMOVE)


def check(settings: LocalSettings, huge_bytes: int) -> None:
    """Raises `ConfigError` if this host cannot give the arena. `huge_bytes` of huge pages are free."""
    size, limit = settings.memory, host_memory.memory_limit()
    if size >= limit and (settings.huge_pages == "off" or size > huge_bytes):
        raise ConfigError(
            f"local.memory is {format_size(size)}, but this host or container has {format_size(limit)} "
            "in all. Lower it, or raise the container's memory limit."
        )
    _numa_nodes(settings)


def create(settings: LocalSettings, replaces_bytes: int = 0) -> tuple[int, NDArray[np.uint8], bool]:
    """Returns the arena's descriptor, its mapping, and whether it has reserved huge pages."""
    size, available = settings.memory, host_memory.memory_available() + replaces_bytes
    if settings.huge_pages == "auto":
        with suppress(OSError):
            return *_create(settings, huge=True), True
    check(settings, huge_bytes=0)
    if size > available:
        log.warning(
            "local.memory is %s, but only %s is free here. The kernel may kill a process to make room.",
            format_size(size),
            format_size(available),
        )
    try:
        return *_create(settings, huge=False), False
    except OSError as error:
        raise ConfigError(f"local.memory: cannot map {format_size(size)}: {error.strerror}.") from None


def _create(settings: LocalSettings, huge: bool) -> tuple[int, NDArray[np.uint8]]:
    fd = create_memory_file(NAME, settings.memory, reserved_huge_pages=huge)
    try:
        memory = map_file(fd, settings.huge_pages == "auto")
        _interleave_over_numa_nodes(memory, settings)
        if huge:  # A container's limit on huge pages shows only when they are touched.
            claim_pages(memory, os.fstat(fd).st_blksize)
    except BaseException:
        os.close(fd)
        raise
    return fd, memory[: settings.memory]


def _numa_nodes(settings: LocalSettings) -> set[int]:
    present = sorted(
        int(node.name[4:])
        for node in Path("/sys/devices/system/node").glob("node*")
        if re.fullmatch(r"node\d+", node.name)
    )
    nodes = set(present if isinstance(settings.numa, str) else settings.numa)
    for node in nodes.difference(present):
        raise ConfigError(f"local.numa: there is no NUMA node {node}; this host has {present}.")
    return nodes


def _interleave_over_numa_nodes(memory: NDArray[np.uint8], settings: LocalSettings) -> None:
    if not settings.numa:
        return
    mask = sum(1 << node for node in _numa_nodes(settings)).to_bytes(128, "little")
    call = [_MBIND.get(platform.machine(), -1), memory.ctypes.data, len(memory), _MPOL_INTERLEAVE]
    if libc.syscall(*map(ctypes.c_long, call), mask, ctypes.c_long(8 * len(mask) + 1), ctypes.c_long(0)):
        raise ConfigError(
            f"local.numa: the kernel refused the placement: {os.strerror(ctypes.get_errno())}. "
            "A container needs the SYS_NICE capability for it."
        )
