"""How much memory the host, or the container, allows."""

import re
from collections.abc import Iterator
from pathlib import Path

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def memory_limit(root: Path = Path("/")) -> int:
    """Returns the most memory that this process could ever have."""
    return min(limit for limit, _ in _limits(root))


def memory_available(root: Path = Path("/")) -> int:
    """Returns the memory that this process could have now, once caches are dropped."""
    return max(0, min(available for _, available in _limits(root)))


def huge_pages_free(root: Path = Path("/")) -> int:
    """Returns the free bytes in reserved huge pages, which count against no memory limit."""
    host = _read(root / "proc/meminfo")
    return _field(host, "HugePages_Free:") * _field(host, "Hugepagesize:") * 1024


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the limit and what is left of it, for the host and for each cgroup of this process."""
    host = _read(root / "proc/meminfo")
    yield _field(host, "MemTotal:") * 1024, _field(host, "MemAvailable:") * 1024
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_field = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            directory = root / "sys/fs/cgroup" / controller / level
            limit, usage = _read(directory / limit_file), _read(directory / usage_file)
            if limit.isdigit() and usage.isdigit():
                cache = _field(_read(directory / "memory.stat"), cache_field)
                yield int(limit), int(limit) - int(usage) + cache


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0
