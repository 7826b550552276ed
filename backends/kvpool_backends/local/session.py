"""A client's hold on one run of the server: its arena, its connections, and the leases that are out.

The client's watcher thread owns the control channel. Any thread may call the rest; the lock guards the
bookkeeping only, so calls run side by side, each on a channel of its own.

After a call times out, the server is asked for a sign of life on the control channel. Until that comes, calls
fail almost at once, so a frozen server does not cost every request a whole timeout.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np

from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.server.client_socket import ClientSocket, ServerTimeoutError
from kvpool.server.protocol import HelloMessage, Opcode
from kvpool.store import Arena, Lease
from kvpool.utils import memory as pages
from kvpool.utils.stats import StatsRecorder

_MAX_IDLE_CHANNELS = 16
_STALLED_WAIT_SECONDS = 0.1


class ServerSession:
    def __init__(self, path: Path, hello: HelloMessage, timeout: float, stats: StatsRecorder) -> None:
        self._path, self._hello, self._stats = path, hello, stats
        self._control = ClientSocket(
            path, msgspec.structs.replace(hello, attach=True), time.monotonic() + timeout
        )
        self.welcome = self._control.welcome
        self.cursor = self.welcome.cursor
        try:
            if self._control.arena_fd is None:
                raise OSError("no descriptor came with its answer")
            huge = self.welcome.settings.get("local", {}).get("huge_pages") == "auto"
            self.arena = Arena(pages.map_file(self._control.arena_fd, huge)[: self.welcome.capacity])
        except (OSError, ValueError) as error:
            self._control.close()
            raise StoreError(f"Cannot map the memory of the node server at {path}: {error}.") from None
        self._control.drop_arena_fd()
        self.warm = threading.Event()
        self._answering = threading.Event()
        self._answering.set()
        self._lock = threading.Lock()
        self._idle: list[ClientSocket] = []
        self._users = 1  # the watcher, and each channel in use
        self._ended = False

    def watch(self, prefault: bool) -> bool:
        """Returns once the server has gone or `interrupt` was called: True if it was stopped on purpose."""
        try:
            with suppress(StoreError, OSError):
                while True:
                    self._control.has_news(None)
                    news = self._take_news()
                    if news == Opcode.WARM:
                        news = self._warm_up(prefault)
                    if news == Opcode.STOPPING:
                        return True
            return False
        finally:
            with self._lock:
                self._ended = True
                idle, self._idle = self._idle, []
            for channel in (*idle, self._control):
                channel.close()
            self._leave()

    def _take_news(self) -> int:
        news, _ = self._control.receive(time.monotonic() + 1)
        if news == Opcode.OK:
            with self._lock:
                self._stats.set("breaker_open", 0)
                self._answering.set()
        return news

    def _warm_up(self, prefault: bool) -> Opcode:
        for _ in pages.populate(self.arena.memory, allocate=False) if prefault else ():
            if self._control.has_news() and self._take_news() == Opcode.STOPPING:
                return Opcode.STOPPING
        self.warm.set()
        return Opcode.WARM

    def _fail(self, late: bool) -> None:
        with self._lock:
            if late and self._answering.is_set() and not self._ended:
                self._stats.set("breaker_open", 1)
                self._answering.clear()
                with suppress(OSError, StoreError):  # The watcher sees the server's end too.
                    self._control.send(Opcode.EXISTS, b"", 0)
        self._leave()

    def interrupt(self) -> None:
        self._control.interrupt()

    def call(self, op: Opcode, body: bytes, deadline: float) -> bytearray:
        with self._channel(deadline) as channel:
            answer = channel.call(op, body, deadline)
        self._put_back(channel)
        return answer

    def borrow(
        self, op: Opcode, keys: Sequence[Key], joined: bytes, deadline: float
    ) -> tuple[Lease, ClientSocket]:
        """The lease lasts while its channel is open. End it with `give_back`."""
        with self._channel(deadline) as channel:
            offsets = np.frombuffer(channel.call(op, joined, deadline), np.int64)
        return Lease(keys, self.arena, offsets), channel

    def give_back(self, op: Opcode, channel: ClientSocket, deadline: float) -> None:
        try:
            channel.call(op, b"", deadline)
        except BaseException as error:
            # A release has a short deadline, which a busy server may miss.
            self._fail(late=isinstance(error, ServerTimeoutError) and op != Opcode.RELEASE)
            raise
        self._put_back(channel)

    @contextmanager
    def _channel(self, deadline: float) -> Iterator[ClientSocket]:
        """A channel that stays in use afterwards, unless the block raises."""
        if not self._answering.wait(_STALLED_WAIT_SECONDS):
            raise StoreError(f"The node server at {self._path} did not answer in time, and is still silent.")
        with self._lock:
            if self._ended:
                raise StoreError(f"The node server at {self._path} has gone.")
            self._users += 1
            channel = self._idle.pop() if self._idle else None
        try:
            channel = channel or ClientSocket(self._path, self._hello, deadline)
            if channel.welcome.server != self.welcome.server:
                # The old server may live on without its socket, so the watcher has to be told.
                self.interrupt()
                raise StoreError(f"The node server at {self._path} was replaced.")
            yield channel
        except BaseException as error:
            if channel:
                channel.close()
            self._fail(late=isinstance(error, ServerTimeoutError))
            raise

    def _put_back(self, channel: ClientSocket) -> None:
        with self._lock:
            if self._ended or len(self._idle) >= _MAX_IDLE_CHANNELS:
                channel.close()
            else:
                self._idle.append(channel)
        self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            last = not self._users
        if last:
            self.arena.close()
