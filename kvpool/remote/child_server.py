"""The main program of a `ChildProcess`: it answers the parent's calls, with a thread for each socket.

The calls go to an instance of the class that a backend's script names `SERVER`. Both files are run by
their paths and import next to nothing of kvpool, so that the process starts fast and stays small.
"""

import os
import runpy
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol


class ChildHooks(Protocol):
    """What a script's `SERVER` has besides the methods that the parent calls."""

    @property
    def tainted(self) -> bool:
        """Whether a failed call may still write. The parent then kills the process."""

    def is_worn_out(self) -> bool:
        """Asked every second. True ends the process, and the parent starts another."""

    def sign_off(self) -> None:
        """Called last, unless the process is killed."""


def _answer(server: ChildHooks, channel: Connection, ended: threading.Event) -> None:
    reply: tuple[Any, str | None]
    with suppress(EOFError, OSError):
        while True:
            method, arguments = channel.recv()
            try:
                reply = getattr(server, method)(*arguments), None
            except Exception as error:
                reply = None, str(error) or repr(error)
            channel.send((*reply, server.tainted))
    ended.set()


def main() -> None:
    server: ChildHooks = runpy.run_path(sys.argv[1])["SERVER"]()
    (parent, *descriptors), ended = map(int, sys.argv[2:]), threading.Event()
    for descriptor in descriptors:
        threading.Thread(target=_answer, args=(server, Connection(descriptor), ended), daemon=True).start()
    # A fork of the parent can keep the sockets open after the parent has died.
    while not ended.wait(1) and os.getppid() == parent and not server.is_worn_out():
        pass
    try:
        server.sign_off()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
