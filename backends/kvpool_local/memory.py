"""The arena: an anonymous file that the server creates and every client maps.

It has no name in any file system, so the kernel frees it with the last process that uses it.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.config import format_size
from kvpool.errors import ConfigError
from kvpool.log import Log
from kvpool_local import host
from kvpool_local.settings import LocalSettings

log = Log(__name__)

NAME = "kvpool-arena"
_STEP_BYTES = 2**24
_HUGE_PAGE_BYTES = 2**21
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MPOL_INTERLEAVE = 3
_MBIND = {"x86_64": 237, "aarch64": 235}

# Calls through ctypes release the GIL, which `mmap.madvise` does not.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p


def check(settings: LocalSettings, huge_bytes: int) -> None:
    """Raises for an arena that this host cannot give, with so much free in reserved huge pages."""
    size, limit = settings.memory, host.memory_limit()
    if size >= limit and (settings.huge_pages == "off" or size > huge_bytes):
        raise ConfigError(
            f"local.memory is {format_size(size)}, but this host or container has {format_size(limit)} "
            "in all. Lower it, or raise the container's memory limit."
        )
    _nodes(settings)


def create(settings: LocalSettings) -> tuple[int, NDArray[np.uint8], bool]:
    """Returns the arena's descriptor, its mapping, and whether it has reserved huge pages."""
    size, available = settings.memory, host.memory_available()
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
    fd = os.memfd_create(NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | (os.MFD_HUGETLB if huge else 0))
    try:
        page = os.fstat(fd).st_blksize
        os.ftruncate(fd, -(-settings.memory // page) * page)
        # No client can then shrink the file under the others' mappings.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        memory = map_file(fd, settings.huge_pages == "auto")
        _place(memory, settings)
        # A container's limit on huge pages shows only when they are touched, and as SIGBUS if not here.
        if huge and _libc.madvise(memory.ctypes.data, len(memory), _MADV_POPULATE_WRITE):
            raise OSError(ctypes.get_errno(), "too few huge pages")
    except BaseException:
        os.close(fd)
        raise
    return fd, memory[: settings.memory]


def map_file(fd: int, transparent_huge_pages: bool) -> NDArray[np.uint8]:
    """The mapping lasts as long as any view of it, and starts on a huge page's boundary."""
    file = os.fstat(fd)
    alignment = max(file.st_blksize, _HUGE_PAGE_BYTES)
    # Python cannot choose an address, so the file is laid over part of a larger mapping, which owns it.
    room = np.frombuffer(mmap.mmap(-1, file.st_size + alignment, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    memory = room[-room.ctypes.data % alignment :][: file.st_size]
    start, access = memory.ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(start, len(memory), access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for advice in (mmap.MADV_DONTDUMP, *([mmap.MADV_HUGEPAGE] if transparent_huge_pages else [])):
        _libc.madvise(start, len(memory), advice)
    return memory


def populate(memory: NDArray[np.uint8], allocate: bool) -> Iterator[None]:
    """Takes the page faults ahead of use, a step at a time, without the GIL and without changing a byte."""
    for start in range(0, len(memory), _STEP_BYTES):
        step = memory[start : start + _STEP_BYTES]
        advice = _MADV_POPULATE_WRITE if allocate else _MADV_POPULATE_READ
        if _libc.madvise(step.ctypes.data, len(step), advice) and ctypes.get_errno() == errno.EINVAL:
            step[:: mmap.PAGESIZE].sum()  # Linux before 5.14
        yield


def collapse(memory: NDArray[np.uint8]) -> bool:
    """Backs the arena with transparent huge pages, and changes no byte. False if the kernel ran out."""
    for page in range(len(memory) // _HUGE_PAGE_BYTES):
        start = memory.ctypes.data + page * _HUGE_PAGE_BYTES
        _libc.madvise(start, mmap.PAGESIZE, _MADV_POPULATE_WRITE)  # The kernel needs one page to start from.
        if _libc.madvise(start, _HUGE_PAGE_BYTES, _MADV_COLLAPSE) and ctypes.get_errno() != errno.EAGAIN:
            return False
    return len(memory) >= _HUGE_PAGE_BYTES


def _nodes(settings: LocalSettings) -> set[int]:
    present = sorted(
        int(node.name[4:])
        for node in Path("/sys/devices/system/node").glob("node*")
        if re.fullmatch(r"node\d+", node.name)
    )
    nodes = set(present if isinstance(settings.numa, str) else settings.numa)
    for node in nodes.difference(present):
        raise ConfigError(f"local.numa: there is no NUMA node {node}; this host has {present}.")
    return nodes


def _place(memory: NDArray[np.uint8], settings: LocalSettings) -> None:
    if not settings.numa:
        return
    mask = sum(1 << node for node in _nodes(settings)).to_bytes(128, "little")
    call = [_MBIND.get(platform.machine(), -1), memory.ctypes.data, len(memory), _MPOL_INTERLEAVE]
    if _libc.syscall(*map(ctypes.c_long, call), mask, ctypes.c_long(8 * len(mask) + 1), ctypes.c_long(0)):
        raise ConfigError(
            f"local.numa: the kernel refused the placement: {os.strerror(ctypes.get_errno())}. "
            "A container needs the SYS_NICE capability for it."
        )
