"""A Mooncake client in a child process.

Mooncake holds the GIL while it connects and closes, spins for a minute on a node that does not answer, and
lets a failed transfer go on writing.
"""

import os
from collections.abc import Mapping, Sequence

from kvpool.remote.child_process import ChildProcess
from kvpool_backends.mooncake import session
from kvpool_backends.mooncake.clients import MooncakeClient


class ChildProcessClient(ChildProcess, MooncakeClient):
    """Forwards calls to a `MooncakeSession` in a child process. A call to its `start` sets the session up."""

    def __init__(
        self, environment: Mapping[str, str], descriptors: Sequence[int], transfers: int = 4
    ) -> None:
        shows_log = "MC_LOG_LEVEL" in os.environ
        super().__init__("Mooncake", session.__file__, environment, descriptors, transfers, shows_log)
        self.name = ""

    def disconnect(self) -> None:
        self.close()
