"""The scheduler's calls to other hosts' pools. The lookup threads ask, and the channel's thread hears."""

import itertools
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec

from kvpool.connector.hosts.channel import (
    GREETING_SECONDS,
    HostAnswer,
    HostCall,
    HostQuestion,
    listen,
)
from kvpool.connector.metadata import HostInvitation
from kvpool.errors import StoreError
from kvpool.keys import Key


@dataclass(eq=False)
class OtherHost:
    """A pool that the scheduler's own client does not reach."""

    rank: int
    """The rank that answers for it."""
    name: bytes = field(default_factory=lambda: secrets.token_hex(16).encode(), repr=False)
    is_heard: threading.Event = field(default_factory=threading.Event)
    """It has sent something since it last missed a deadline."""
    has_been_silent: bool = False
    """A call then fails at once until it is heard, so that not every request waits for it."""
    awaited: WeakValueDictionary[int, Future[HostAnswer]] = field(default_factory=WeakValueDictionary)
    """By question, the answers that a caller still waits for."""


class OtherHosts:
    """Listens for the ranks that answer for other hosts, and asks them."""

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        """`timeout` is the store's. A rank gets a little longer, so that it can report its own."""
        self.hosts = [OtherHost(rank) for rank in ranks]
        self._by_name = {host.name: host for host in self.hosts}
        self._timeout, self._ids = timeout + GREETING_SECONDS, itertools.count()
        self._channel, self._address, self._key = listen(self._on_message)

    @property
    def invitations(self) -> dict[int, HostInvitation]:
        """By rank."""
        return {host.rank: HostInvitation(self._address, self._key, host.name) for host in self.hosts}

    def ask(
        self, host: OtherHost, call: HostCall, keys: Sequence[Key] = (), hit: str = ""
    ) -> Future[HostAnswer]:
        """Starts a call, whose answer `result` waits for. Raises `StoreError` if the host is silent."""
        if not host.is_heard.wait(0 if host.has_been_silent else self._timeout):
            raise self._silence(host)
        question = HostQuestion(next(self._ids), call, keys, hit.encode(errors="surrogatepass"))
        answer = host.awaited[question.id] = Future()
        self._channel.send(host.name, msgspec.msgpack.encode(question))
        return answer

    def result(self, host: OtherHost, asked: Future[HostAnswer]) -> HostAnswer:
        try:
            answer = asked.result(self._timeout)
        except TimeoutError:
            host.is_heard.clear()
            raise self._silence(host) from None
        if answer.problem is not None:
            raise StoreError(f"On the host of rank {host.rank}: {answer.problem}")
        return answer

    def close(self) -> None:
        self._channel.close()

    def _silence(self, host: OtherHost) -> StoreError:
        host.has_been_silent = True
        return StoreError(
            f"Rank {host.rank} does not answer for its host's pool. It must be able to connect to "
            f"{self._address}, whose address VLLM_HOST_IP sets."
        )

    def _on_message(self, frames: list[bytes]) -> None:
        if host := self._by_name.get(frames[0]):
            host.is_heard.set()
            answer = msgspec.msgpack.decode(frames[1], type=HostAnswer) if frames[1] else None
            if answer and (asked := host.awaited.pop(answer.id, None)):
                asked.set_result(answer)
