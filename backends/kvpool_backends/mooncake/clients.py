"""The interface of a Mooncake client, whether it runs in a child process or in this one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any


class MooncakeClient(ABC):
    """Runs one `MooncakeSession`. Any thread may use `call`; the reconnect thread ends the client."""

    address_shift = 0
    """Added to an address in the staging memory, this gives the address at which the session sees it."""

    @abstractmethod
    def call(self, method: str, *arguments: Any, watch: Callable[[], None] | None = None) -> Any:
        """Calls a method of the session. A client that can be killed has `watch` called while it waits."""

    @abstractmethod
    def disconnect(self) -> None:
        """Returns once no earlier transfer can touch memory, or raises `BuffersInUseError`."""

    @abstractmethod
    def close(self) -> None:
        """Ends the session, and with it any segment that it lends to the cluster."""
