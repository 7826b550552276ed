"""A slow link to a server on this host. It runs on threads of the caller's process."""

import socket
import threading
import time
from contextlib import ExitStack, suppress
from queue import SimpleQueue


class Relay(ExitStack):
    """Delays replies by `delay` seconds, and passes `rate` bytes of them a second, over all connections."""

    def __init__(self, port: int, delay: float = 0.0) -> None:
        super().__init__()
        self.rate = float("inf")
        self._target, self._delay = port, delay
        self._wire = threading.Lock()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(("127.0.0.1", self._target)))
                for source, target in ((client, server), (server, client)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                    threading.Thread(target=self._receive, args=(source, under_way), daemon=True).start()
                    arguments = target, under_way, source is server
                    threading.Thread(target=self._send, args=arguments, daemon=True).start()

    def _receive(self, source: socket.socket, under_way: SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(2**20):
                under_way.put((time.monotonic(), data))
        under_way.put((0.0, b""))

    def _send(self, target: socket.socket, under_way: SimpleQueue[tuple[float, bytes]], slow: bool) -> None:
        with suppress(OSError):
            while (piece := under_way.get())[1]:
                received, data = piece
                if slow:
                    time.sleep(max(received + self._delay - time.monotonic(), 0))
                    with self._wire:
                        time.sleep(len(data) / self.rate)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
