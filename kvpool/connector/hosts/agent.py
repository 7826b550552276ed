"""The rank that answers the scheduler for its host, on threads of its own and without waiting for a step."""

from functools import partial

import msgspec

from kvpool.connector.base import LOOKUP_THREADS
from kvpool.connector.hosts.channel import HostAnswer, HostCall, HostQuestion, connect
from kvpool.connector.metadata import HostInvitation
from kvpool.errors import StoreError
from kvpool.store import Store
from kvpool.utils.threads import PriorityThreadPool


class HostAgent:
    """Passes the scheduler's questions to this rank's store client."""

    def __init__(self, store: Store, invitation: HostInvitation) -> None:
        self._store = store
        self._threads = PriorityThreadPool("lookup", LOOKUP_THREADS)
        self._channel = connect(invitation, self._on_message)

    def close(self) -> None:
        self._channel.close()
        self._threads.close()

    def _on_message(self, frames: list[bytes]) -> None:
        self._threads.submit(partial(self._answer, frames[0]))

    def _answer(self, message: bytes) -> None:
        question = msgspec.msgpack.decode(message, type=HostQuestion)
        try:
            answer = HostAnswer(question.id, self._call(question), self._store.tiers)
        except StoreError as error:
            answer = HostAnswer(question.id, b"", (), ascii(str(error))[1:-1])
        self._channel.send(msgspec.msgpack.encode(answer))

    def _call(self, question: HostQuestion) -> bytes:
        match question.call:
            case HostCall.EXISTS:
                return self._store.exists(question.keys)
            case HostCall.EXPECT_HANDOVER:
                self._store.expect_handover()
                return b""
            case HostCall.TAKE_REMOVED:
                return b"".join(self._store.take_removed())
            case HostCall.PROMOTE_AHEAD:
                self._store.promote_ahead(question.hit.decode(errors="surrogatepass"), question.keys)
                return b""
