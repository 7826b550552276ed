"""The interface of a Mooncake client, whether it runs in a child process or in this one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.mooncake.session import BAD_ARGUMENT, NO_SPACE, TRANSFER_FAILED

REFUSALS = {
    BAD_ARGUMENT: "Mooncake rejects the arguments; check replica_num and the other placement settings",
    TRANSFER_FAILED: "a storage node cannot be reached",
}

log = RateLimitedLogger(__name__)


class MooncakeClient(ABC):
    """Runs one `MooncakeSession`. Any thread may use `call`; the reconnect thread ends the client."""

    address_shift = 0
    """Added to an address in the staging memory, this gives the address at which the session sees it."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the session, and returns its result."""

    @abstractmethod
    def disconnect(self) -> None:
        """Returns once no earlier transfer can touch memory, or raises `BuffersInUseError`."""

    @abstractmethod
    def close(self) -> None:
        """Ends the session, and with it any segment that it lends to the cluster."""


def log_refusals(codes: Sequence[int]) -> None:
    """Logs why a put was refused, unless the cause is the usual one, a full cluster."""
    if code := next((code for code in codes if code not in (0, NO_SPACE)), 0):
        cause = REFUSALS.get(code, "set MC_LOG_LEVEL=INFO to see Mooncake's own log")
        log.fault("A put to Mooncake failed with code %d, and not for lack of room: %s.", code, cause)
