"""kvpool on Pythons that were built for an old Linux, as conda's and uv's are, and on Linux 5.10."""

import ctypes
import errno
import json
import mmap
import os
import re
import subprocess
from pathlib import Path

import pytest

from kvpool.config import Settings
from kvpool.server import arena as server_arena
from kvpool.utils import memory as pages
from tests.ops.commands import WITHOUT_TORCH, config_file
from tests.support.servers import Master, StorageNode, Valkey, private_network

ROOT = Path(__file__).parents[1]

LACKING = {
    "os": r"memfd_create|MFD_\w+|pidfd_open|P_PIDFD|RWF_\w+|copy_file_range",
    "fcntl": r"F_\w*SEAL\w*",
    "mmap": r"MADV_FREE",
    "select": r"EPOLLEXCLUSIVE",
    "signal": r"pidfd_send_signal",
    "socket": r"IPPROTO_MPTCP|SO_INCOMING_CPU|TCP_NOTSENT_LOWAT",
}
"""By module, the names that conda-forge's Python 3.11 lacks."""

SITE_CUSTOMIZE = f"""
import re
for name, pattern in {LACKING}.items():
    module = __import__(name)
    for member in filter(re.compile(pattern).fullmatch, dir(module)):
        delattr(module, member)
"""


def test_no_source_uses_a_name_that_condas_python_lacks():
    uses = "|".join(
        rf"\b({module}\.|from {module} import .*)({names})\b" for module, names in LACKING.items()
    )
    files = [file for folder in ("kvpool", "backends") for file in (ROOT / folder).rglob("*.py")]
    assert len(files) > 100
    assert [str(file) for file in files if re.search(uses, file.read_text())] == []


@pytest.mark.slow
def test_every_store_works_in_processes_that_lack_those_names(runtime_dir, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    *python, code = WITHOUT_TORCH
    code = f"import os; assert not hasattr(os, 'memfd_create'); {code}"
    with private_network(), Master() as master, StorageNode(master, "64MB"), Valkey() as valkey:
        tiers = {
            "disk": {"path": tmp_path / "pool"},
            "valkey": {"url": valkey.url},
            "mooncake": master.section,
        }
        local = {"memory": "64MiB", "tiers": list(tiers)}
        file = config_file(tmp_path, backend="local", local=local, staging_memory="16MiB", **tiers)
        result = subprocess.run(
            [*python, code, "doctor", "--json", "-c", file],
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["checks"]
    assert [check["name"] for check in checks if check["bytes_per_second"]] == ["local", *tiers]


@pytest.fixture
def linux_5_10(monkeypatch):
    """A kernel that knows no advice from MADV_POPULATE_READ on. Small pages stand in for reserved ones."""
    madvise = pages.libc.madvise

    def old_madvise(address, length, advice):
        if advice < 22:
            return madvise(address, length, advice)
        ctypes.set_errno(errno.EINVAL)
        return -1

    monkeypatch.setattr(pages.libc, "madvise", old_madvise)
    monkeypatch.setattr(pages, "_MFD_HUGETLB", 0)


def create_arena():
    """Returns the arena, whether it has reserved huge pages, and how many of its bytes are allocated."""
    fd, arena, huge = server_arena.create(Settings.of({"local": {"memory": "4MiB"}}).section("local"))
    with open(fd, "rb"):
        return arena, huge, os.fstat(fd).st_blocks * 512


def test_linux_5_10_gets_its_reserved_huge_pages_at_once(linux_5_10):
    arena, huge, allocated = create_arena()
    assert (huge, allocated) == (True, 4 * 2**20) and not arena.any()


def test_huge_pages_that_are_refused_when_touched_give_way_to_small_ones(linux_5_10, monkeypatch):
    def create_file(name, size, reserved_huge_pages):
        """Unsealed, so that it can be cut short."""
        fd = pages.libc.memfd_create(name.encode(), 0)
        os.ftruncate(fd, size)
        limited.append(reserved_huge_pages)
        return fd

    def map_file(fd, transparent_huge_pages):
        """Like a page past a container's limit, one past the end of its file raises SIGBUS."""
        mapping = pages.map_file(fd, transparent_huge_pages)
        if limited[-1]:
            os.ftruncate(fd, len(mapping) - mmap.PAGESIZE)
        return mapping

    limited = []
    monkeypatch.setattr(server_arena, "create_memory_file", create_file)
    monkeypatch.setattr(server_arena, "map_file", map_file)
    arena, huge, _ = create_arena()
    assert (limited, huge) == ([True, False], False) and not arena.any()


def test_linux_5_10_populates_small_pages_and_changes_no_byte(linux_5_10):
    with open(pages.create_memory_file("test", 4 * 2**20), "rb") as file:
        arena = pages.map_file(file.fileno(), transparent_huge_pages=False)
        arena[5] = 7
        assert not pages.collapse(arena)
        list(pages.populate(arena, allocate=True))
        assert os.fstat(file.fileno()).st_blocks * 512 == len(arena) and arena.sum() == 7
