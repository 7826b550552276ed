"""The test's side of the fork server: a process with vLLM imported, in which functions can be run."""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Client
from pathlib import Path

import cloudpickle
import psutil
import torchcpu

ROOT = Path(__file__).parents[2]
PATIENCE = 400
"""Seconds. No test depends on speed, so this only has to end a hang."""

PR_SET_PDEATHSIG = 1
SHUTDOWN = "[shutdown] API server: shutdown triggered"

_numbers = itertools.count()


class EngineError(Exception):
    """A call raised in the engine's process, or that process died. `log` is all that it printed."""

    def __init__(self, message, log):
        super().__init__(message)
        self.log = log
        self.add_note(f"--- the end of the engine's log ---\n{log[-6000:]}")


def wait_until(condition, what="the condition", timeout=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {timeout} s for {what}"
        time.sleep(0.05)
    return value


def tracebacks(log):
    """Those in an engine's log. Once `vllm serve` is told to stop, only those that pass through kvpool count:
    vLLM kills its own processes and then inspects them, which now and then raises."""
    serving, _, stopping = log.partition(SHUTDOWN)
    ours = [f'File "{ROOT / source}/' for source in ("kvpool", "backends")]
    late = [text for text in stopping.split("Traceback")[1:] if any(frame in text for frame in ours)]
    return serving.split("Traceback")[1:] + late


def environment(extra=()):
    env = os.environ | torchcpu.ENVIRONMENT | {"PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
    env |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "TOKENIZERS_PARALLELISM": "false"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling vLLM anew would double each import.
    return env | {name: str(value) for name, value in dict(extra).items()}


@functools.cache
def _fork_server(python, import_env, module):
    directory = Path(tempfile.mkdtemp(prefix="engines-"))
    with socket.socket(socket.AF_UNIX) as listener, open(directory / "log", "w") as log:
        listener.bind(str(directory / "socket"))
        listener.listen()
        server = subprocess.Popen(
            [*python, "-m", module, str(listener.fileno())],
            cwd=ROOT,
            env=environment(import_env),
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # It ends when this closes, so also when the tests are killed.
            stdout=log,
            stderr=log,
        )
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    atexit.register(server.communicate)
    return directory


class Process:
    """`env` is added to the test's environment. What must be set before vLLM is imported, such as
    `VLLM_LOGGING_LEVEL` or `PYTHONHASHSEED`, goes in `import_env`, and costs a fork server of its own.
    The process is in the network namespace that `netns` names, or else in that of the calling thread."""

    fork_server = "tests.support.forkserver"

    def __init__(self, env=None, netns=None, import_env=None):
        directory = _fork_server(self.python(), tuple(sorted((import_env or {}).items())), self.fork_server)
        self._log = directory / "log"
        self._connection = Client(str(directory / "socket"))
        self.pid = self._receive()
        self._process = psutil.Process(self.pid)
        self._log = directory / f"{next(_numbers)}.log"
        self._log.touch()
        # Another release would replace what vLLM has cached about a model, and a real `vllm serve` then
        # spends an import on finding it out again.
        own_cache = {"VLLM_CACHE_ROOT": directory} if import_env else {}
        env = environment(own_cache | (import_env or {}) | (env or {}))
        thread = f"/proc/{os.getpid()}/task/{threading.get_native_id()}"
        netns = f"/run/netns/{netns}" if netns else f"{thread}/ns/net"
        self._connection.send({"env": env, "cwd": os.getcwd(), "log": self._log, "netns": netns})

    @staticmethod
    def python():
        """The command of the interpreter that runs the fork server."""
        return (sys.executable,)

    @property
    def log(self):
        """All that the process and its children have printed."""
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def submit(self, function):
        """Starts `function(child)` in the process; `result` waits for it."""
        module = sys.modules.get(function.__module__)
        if module and "test_" in module.__name__:  # The child need not be able to import a test file.
            cloudpickle.register_pickle_by_value(module)
        self._connection.send_bytes(cloudpickle.dumps(function))

    def result(self):
        succeeded, value = self._receive()
        if not succeeded:
            raise EngineError(value, self.log)
        return value

    def execute(self, function):
        self.submit(function)
        return self.result()

    def _receive(self):
        deadline = time.monotonic() + PATIENCE
        # Its own children inherit the connection, so the end of a process is not always an end of file.
        while not self._connection.poll(1):
            if time.monotonic() > deadline or (hasattr(self, "_process") and not self.alive):
                raise EngineError("The engine's process hangs or has died", self.log)
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise EngineError("The engine's process has died", self.log) from None

    def freeze(self):
        """Stops the process until `resume`. An idle engine's threads poll, and take 2% of a core."""
        # A stopped process would not notice the end of the tests.
        self.execute(lambda _: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL))
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        """SIGKILL for the process, its group and all its descendants, as in vLLM's forced shutdown."""
        if self._connection.closed:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._process.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._connection.close()
        wait_until(lambda: not self.alive, "the engine to end")

    def close(self):
        self.kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error is None:
            self.close()
            return
        self.kill()
        if not isinstance(error, EngineError):
            print(f"--- the log of engine {self.pid} ---\n{self.log}")
