"""Keeps every test away from the user's own settings and node server. Imports nothing heavy."""

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import struct
import tempfile
from collections import Counter
from pathlib import Path

import pytest

SYS_PIDFD_OPEN = 434  # conda's Python has no `os.pidfd_open`.
TOGETHER = ("tests/ascend/", "tests/compat/", "tests/released/")
"""Each of these needs fork servers of its own, which every further worker would start again."""


def pytest_configure():
    os.environ.setdefault("ENGINES_SAVE_CPU", "1")  # See tests/support/forkserver.py.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from torch and vLLM, over which each full pass takes a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _unit_of(nodeid):
    """The tests that one worker runs together: those of a file, or of a directory in `TOGETHER`."""
    return next(filter(nodeid.startswith, TOGETHER), nodeid.partition("::")[0])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByUnit(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return _unit_of(nodeid)

    return ByUnit(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Hands out the units with the most slow tests first, so that the workers end together."""
    if hasattr(config, "workerinput"):
        slow = Counter(
            _unit_of(item.nodeid) for item in items if any(map(item.get_closest_marker, ("engine", "slow")))
        )
        items.sort(key=lambda item: -slow[_unit_of(item.nodeid)])


def servers_in(directory):
    """The ids of the processes that listen on a Unix socket under `directory`."""
    found = set()
    for path in filter(Path.is_socket, Path(directory).rglob("*")):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            probe.connect(str(path))
            found.add(struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return found - {0, os.getpid()}


def kill(pid):
    """Kills a process, which need not be a child, and waits until it has gone."""
    descriptor = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    if descriptor >= 0:
        with open(descriptor, "rb", buffering=0) as process:
            select.select([process], [], [], 30)


@contextlib.contextmanager
def _private_runtime_dir():
    directory = Path(tempfile.mkdtemp(prefix="kvpool-"))  # Short, for a socket's path holds 107 bytes.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", str(directory))
        patch.setenv("XDG_STATE_HOME", str(directory / "state"))
        patch.delenv("LD_PRELOAD", raising=False)  # vLLM sets it in this process, and ASan cannot follow it.
        patch.delenv("KVPOOL_CONFIG", raising=False)
        patch.delenv("MOONCAKE_CONFIG_PATH", raising=False)
        yield directory
    for pid in servers_in(directory):
        kill(pid)
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _session_runtime_dir():
    with _private_runtime_dir():
        yield


@pytest.fixture(scope="module", autouse=True)
def module_runtime_dir(_session_runtime_dir):
    """The tests of one file share a default node server, which ends with them."""
    with _private_runtime_dir() as directory:
        yield directory


@pytest.fixture
def runtime_dir():
    """A default node server for this test alone."""
    with _private_runtime_dir() as directory:
        yield directory


@pytest.fixture
def shows(record_property):
    """Notes a cell of the table in docs/reference/compatibility.md. It counts only if the test passes."""

    def note(vllm, device, column, outcome="stand-in"):
        record_property("shows", f"{vllm},{device},{column},{outcome}")

    return note
