"""Hears an engine's KV events, and keeps an index as strictly as the stock routers do between them."""

from collections import Counter
from contextlib import ExitStack, contextmanager

import msgspec
import zmq

from tests.support.harness import Engine, connector, wait_until

MEMORY, DISK, NETWORK = ("CPU", "LOCAL", None), ("STORAGE", "LOCAL", None), ("STORAGE", "REMOTE", "kvpool")
BLOCK = 16


class Subscriber:
    """Like llm-d, it counts a block's announcements. Like vllm-router, it needs a block's parent first."""

    def __init__(self, socket, endpoint):
        self._socket, self.endpoint = socket, endpoint
        self.events = []
        self._prefixes = {None: ()}
        self._counts = Counter()
        self._ever_counted = set()

    def receive(self):
        while self._socket.poll(0):
            for event in msgspec.msgpack.decode(self._socket.recv_multipart()[-1])[1]:
                self.events.append(event)
                self._apply(event)

    def forget(self):
        self.receive()
        self.events, self._prefixes, self._counts = [], {None: ()}, Counter()
        self._ever_counted.clear()

    def held(self, tokens):
        """By the pool's tier, how many of these tokens it is said to hold."""
        self.receive()
        return self._tokens_in(+self._counts, tokens)

    def ever_held(self, tokens):
        """Like `held`, with what has been withdrawn since."""
        self.receive()
        return self._tokens_in(self._ever_counted, tokens)

    def _tokens_in(self, blocks, tokens):
        found = Counter()
        for tier, block in blocks:
            prefix = self._prefixes[block]
            if tier[0] != "GPU" and prefix == tuple(tokens[: len(prefix)]):
                found[tier] += BLOCK
        return dict(found)

    def wait_for(self, tokens, held):
        try:
            wait_until(lambda: self.held(tokens) == held, timeout=30)
        finally:
            assert self.held(tokens) == held

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            return self._counts.clear()
        tier = event["medium"], event.get("locality"), event.get("ownership")
        if event["type"] == "BlockRemoved":
            self._counts -= Counter((tier, block) for block in event["block_hashes"])
        elif (prefix := self._prefixes.get(event["parent_block_hash"])) is not None:
            for number, block in enumerate(event["block_hashes"], 1):
                self._prefixes[block] = (*prefix, *event["token_ids"][: number * BLOCK])
                self._counts[tier, block] += 1
                self._ever_counted.add((tier, block))


@contextmanager
def subscriber(path):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe("")
        socket.connect(endpoint := f"ipc://{path}")
        yield Subscriber(socket, endpoint)


@contextmanager
def heard_engine(path, settings, **arguments):
    """Yields an engine that has served nothing, and a subscriber that was there before it."""
    with ExitStack() as stack:
        router = stack.enter_context(subscriber(path))
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": router.endpoint}
        engine = Engine(kv_transfer_config=connector(**settings), kv_events_config=events, **arguments)
        yield stack.enter_context(engine), router
