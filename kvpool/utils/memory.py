"""Maps files, and allocates their pages ahead of use, as huge pages where possible."""

import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvpool.utils.rounding import round_up

HUGE_PAGE_BYTES = 2**21
PAGE = 4096
"""A direct read's addresses and lengths must be multiples of this."""
PAGED_BYTES = 2**17
"""A backend's buffers of this size or more start on a page and own the rest of their last one, so that a disk
can fill them directly. For smaller ones, that would waste too much memory."""
_STEP_BYTES = 2**24
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MFD_HUGETLB = 1, 2, 4
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4

# Calls through ctypes release the GIL, which `mmap.madvise` does not.
libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.mmap.restype = ctypes.c_void_p
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def create_memory_file(name: str, size: int, reserved_huge_pages: bool = False) -> int:
    """Returns the descriptor of an anonymous file of at least `size` bytes, which nobody can resize.

    It calls libc, because conda's and uv's Pythons are built without `memfd_create` and the seals.
    """
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING | (_MFD_HUGETLB if reserved_huge_pages else 0)
    fd: int = libc.memfd_create(name.encode(), flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        page = os.fstat(fd).st_blksize
        os.ftruncate(fd, round_up(size, page))
        # No process can then shrink the file under another's mapping.
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_file(fd: int, transparent_huge_pages: bool) -> NDArray[np.uint8]:
    """Maps a whole file, shared, on a huge page's boundary. The mapping lasts as long as any view of it."""
    file = os.fstat(fd)
    alignment = max(file.st_blksize, HUGE_PAGE_BYTES)
    # Python cannot choose an address, so the file is laid over part of a larger mapping, which owns it.
    room = np.frombuffer(mmap.mmap(-1, file.st_size + alignment, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    memory = room[-room.ctypes.data % alignment :][: file.st_size]
    start, access = memory.ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(start, len(memory), access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for advice in (mmap.MADV_DONTDUMP, *([mmap.MADV_HUGEPAGE] if transparent_huge_pages else [])):
        libc.madvise(start, len(memory), advice)
    return memory


def populate(memory: NDArray[np.uint8], allocate: bool) -> Iterator[None]:
    """Takes the page faults ahead of use, without the GIL and without changing a byte.

    It yields after each step, so that the caller can stop.
    """
    for start in range(0, len(memory), _STEP_BYTES):
        step = memory[start : start + _STEP_BYTES]
        advice = _MADV_POPULATE_WRITE if allocate else _MADV_POPULATE_READ
        if libc.madvise(step.ctypes.data, len(step), advice) and ctypes.get_errno() == errno.EINVAL:
            step[:: mmap.PAGESIZE].sum()  # Linux before 5.14
        yield


def prefault(regions: Iterable[NDArray[np.uint8]]) -> None:
    """Allocates the pages of each region in turn, as huge pages where the kernel has them."""
    for region in regions:
        collapse(region)
        for _ in populate(region, allocate=True):
            pass


def claim_pages(memory: NDArray[np.uint8], page_bytes: int) -> None:
    """Allocates every page of a new mapping, which holds zeros, and raises `OSError` if one is refused.

    The kernel writes a zero into each. It reports a failure where our own write would die of SIGBUS, and
    unlike MADV_POPULATE_WRITE this works before Linux 5.14.
    """
    with open("/dev/zero", "rb", buffering=0) as zeros:
        for start in range(0, len(memory), page_bytes):
            zeros.readinto(memory[start : start + 1].data)


def collapse(memory: NDArray[np.uint8]) -> bool:
    """Backs a mapping with transparent huge pages, and changes no byte. Returns False if there are none."""
    for page in range(len(memory) // HUGE_PAGE_BYTES):
        start = memory.ctypes.data + page * HUGE_PAGE_BYTES
        libc.madvise(start, mmap.PAGESIZE, _MADV_POPULATE_WRITE)  # The kernel needs one page to start from.
        if libc.madvise(start, HUGE_PAGE_BYTES, _MADV_COLLAPSE) and ctypes.get_errno() != errno.EAGAIN:
            return False
    return len(memory) >= HUGE_PAGE_BYTES


def is_cached(fd: int) -> bool:
    """Returns whether the page cache has the start of a file, or True if the kernel does not tell."""
    address, state = (
        libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0),
        ctypes.create_string_buffer(1),
    )
    if address == _MAP_FAILED:
        return True
    unknown = libc.mincore(address, 1, state)
    libc.munmap(address, 1)
    return bool(unknown or state.raw[0] & 1)
