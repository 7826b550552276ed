"""Runs a workload on a new hollow engine: without a connector, on a local pool, or on Valkey over a link."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from benchmarks.contenders import Stage
from benchmarks.figures import require
from benchmarks.hollow.served import Played
from benchmarks.models import DEFAULT_BLOCK_TOKENS, LLAMA_TP8
from benchmarks.workloads import Question, Workload
from tests.support import links
from tests.support.harness import Engine, connector
from tests.support.node_server import node_server
from tests.support.servers import Network, Valkey

NO_POOL, LOCAL = "no pool", "local"
BITS_PER_SECOND = {"100M": 1e8, "1G": 1e9, "10G": 1e10}
"""The other contenders, which are named for their link to Valkey."""
RANKS = 8
"""The engine is one rank of so many. It has that share of the bytes and of the keys, and so of the link."""
SECONDS_PER_STEP, SECONDS_PER_TOKEN = 0.01, 1e-4


class _TrafficEngine:
    """A hollow engine, whose methods are those of the `Traffic` in its process."""

    def __init__(self, engine: Engine, seconds_per_step: float, seconds_per_token: float) -> None:
        self._engine = engine

        def attach(child: Any) -> None:
            from benchmarks.hollow.traffic import Traffic

            child.traffic = Traffic(child.engine.llm, seconds_per_step, seconds_per_token)
            child.idle = lambda: False

        engine.execute(attach)

    def play(self, questions: list[Question], at_once: bool = False, **transfer_params: Any) -> Played:
        return self._engine.execute(lambda child: child.traffic.play(questions, at_once, **transfer_params))

    def forget(self) -> None:
        self._engine.execute(lambda child: child.traffic.forget())

    def close(self) -> None:
        """Ends it with whatever it has yet to save."""
        self._engine.kill()


class Testbed(ExitStack):
    """Its engines have room for `cache_tokens`. They and the stores run in a private network."""

    def __init__(self, cache_tokens: int) -> None:
        super().__init__()
        self._cache_tokens = cache_tokens
        self._settings: dict[str, dict[str, Any]] = {}
        """kvpool's settings for each contender. They name the store, and leave the rest at its default."""

    def __enter__(self) -> "Testbed":
        with ExitStack() as stack:
            network = stack.enter_context(Network())
            self.can_limit, self._host = links.can_limit(network), network.add_host()
            self._stage = stack.enter_context(Stage(LLAMA_TP8, DEFAULT_BLOCK_TOKENS, self._cache_tokens))
            self._stage.write_weights()
            self.push(stack.pop_all())
        return self

    @contextmanager
    def stores(self, contenders: list[str], documents: list[bytes]) -> Iterator[None]:
        """Starts the stores that these contenders use, with nothing in them but the documents."""
        with ExitStack() as stack:
            if LOCAL in contenders:
                cache_bytes = self._cache_tokens * LLAMA_TP8.token_bytes
                self._settings[LOCAL] = stack.enter_context(node_server(4 * cache_bytes)).settings
                self._put(self._settings[LOCAL], documents)
            if remote := BITS_PER_SECOND.keys() & contenders:
                valkey = stack.enter_context(Valkey("--unixsocket", "socket", host=self._host))
                self._settings |= dict.fromkeys(remote, _valkey_at(valkey.url))
                self._put(_valkey_at(f"unix://{valkey.directory}/socket"), documents)  # Not over the link.
            yield

    def run(
        self, contenders: list[str], workload: Workload, passes: list[list[bytes]]
    ) -> dict[str, list[Played]]:
        """Gives each contender a new engine, and lets them serve the workload one after the other."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as starters:
            engines = dict(zip(contenders, starters.map(self._start, contenders), strict=True))
        results = {}
        for contender, engine in engines.items():
            if contender in BITS_PER_SECOND:
                links.limit(self._host, BITS_PER_SECOND[contender] / 8 / RANKS)
            with closing(engine):
                results[contender] = _serve(engine, workload, passes)
        return results

    def _start(self, contender: str) -> _TrafficEngine:
        config = None
        if contender != NO_POOL:
            config = connector() | {"kv_connector_extra_config": self._settings[contender]}
        return _TrafficEngine(self._stage.engine(config), SECONDS_PER_STEP, SECONDS_PER_TOKEN)

    def _put(self, store: dict[str, Any], documents: list[bytes]) -> None:
        """Has an engine of its own save the documents, and then hit them to prove that they are there."""
        if not documents:
            return
        questions = [Question(document + b"?", 1) for document in documents]
        patient = connector(**store, max_held_fraction=1, job_timeout=300)
        with closing(_TrafficEngine(self._stage.engine(patient), 0, 0)) as engine:
            for question in questions:
                engine.play([question])
                engine.forget()
            hit_tokens = engine.play(questions).hit_tokens
        require(hit_tokens == sum(map(len, documents)), "the pool lacks a part of the documents")


def _serve(engine: _TrafficEngine, workload: Workload, passes: list[list[bytes]]) -> list[Played]:
    """Serves the workload once for each list of pooled documents, and returns how each pass went.

    One cold prompt goes first. It takes the engine's first step, and tells kvpool how long a prefill takes.
    """
    engine.play([Question(workload.documents()[0], 1)], skip_save=True)
    played = [
        engine.play(
            workload.questions(documents if workload.is_pooled else workload.documents()), workload.at_once
        )
        for documents in passes
    ]
    require(workload.is_pooled or not any(each.hit_tokens for each in played), "a cold prompt was hit")
    return played


def _valkey_at(url: str) -> dict[str, Any]:
    return {"backend": "valkey", "valkey": {"url": url}}
