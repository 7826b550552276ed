"""The bytes that a Valkey server sends for one hit of 8 ranks with the same KV, against those it stores.

Each rank is a process with a connector's transfer threads and default settings. The baseline is the same
ranks, each fetching alone.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import valkey

from benchmarks.figures import Figure, in_turns, report, require
from kvpool.config import Settings, format_size
from kvpool.keys import ChunkKey, make_chunk_keys, make_shard_suffix
from kvpool.layout import Section, canonical_layer
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, make_keys
from kvpool.transfer import ChunkBlocks, LoadJob, SaveJob, SectionShare, TransferWorker
from kvpool.transfer.shared_fetch import ReplicaGroups, ReplicaOffer
from tests.support.node_server import node_server
from tests.support.servers import Valkey

RANKS = 8
TOKENS, TOKEN_BYTES = 64, 576 * 2
"""A chunk, and a token of one layer, of DeepSeek-V3."""
GOAL = 1 / 1.1
LATE_SECONDS = 0.5


@dataclass(frozen=True)
class _Model:
    heads: int
    layers: int
    chunks: int

    @property
    def stored_bytes(self) -> int:
        return self.heads * self.layers * self.chunks * TOKENS * TOKEN_BYTES

    @property
    def chunk_keys(self) -> list[ChunkKey]:
        return make_chunk_keys(bytes([self.heads]) * 12, [n.to_bytes(8) for n in range(1, self.chunks + 1)])


class _Rank:
    """One rank, in its own process. Each word of its cache says to which head, layer and chunk it belongs."""

    def __init__(self, number: int, model: _Model, given: dict[str, Any]) -> None:
        self._model, self._number, replicas = model, number, RANKS // model.heads
        self._head, replica = divmod(number, replicas)
        self._cache = torch.zeros(model.layers, model.chunks, 1, TOKENS, TOKEN_BYTES, dtype=torch.uint8)
        self._words = self._cache.numpy().reshape(model.layers * model.chunks, -1).view(np.uint32)
        self._expected = np.arange(len(self._words), dtype=np.uint32) * RANKS + self._head + 1
        layers = (canonical_layer(str(n), [cache], model.chunks) for n, cache in enumerate(self._cache))
        section, settings = Section(tuple(layers), 1), Settings.of(given)
        suffixes = [make_shard_suffix(section.object_bytes, shard=self._head)]
        shares = [SectionShare(section, 0, suffixes, replica, replicas)]
        self._store = open_store(StoreContext(settings, Role.WORKER, ranks=RANKS, replicas=replicas))
        eventually(lambda: self._store.exists(make_keys(1)))
        self._transfers = TransferWorker.open(self._store, shares, settings)
        self._groups = ReplicaGroups(shares, self._store, settings, 0)
        self._job = 0

    def offers(self) -> list[ReplicaOffer]:
        return self._groups.offers

    def join(self, offers: Sequence[ReplicaOffer]) -> None:
        self._shared = self._groups.join(offers)

    def save(self) -> bool:
        self._words[:] = self._expected[:, None]
        self._transfers.save(SaveJob(0, self._chunks(slice(None)))).step_computed()
        return self._transfers.finish(0)

    def load(self, together: bool, requests: int, is_one_late: bool) -> float:
        """Loads the hit as that of so many requests at once, and returns the seconds that this took."""
        self._transfers.share_fetches(self._shared if together else {})
        time.sleep(LATE_SECONDS * (is_one_late and self._number == RANKS - 1))
        started = time.perf_counter()
        for request in range(requests):
            self._job += 1
            self._transfers.load(LoadJob(self._job, self._chunks(slice(request, None, requests))))
        self._transfers.wait_idle(60)
        return time.perf_counter() - started

    def check_and_clear(self) -> bool:
        is_right = all((extreme(self._words, axis=1) == self._expected).all() for extreme in (np.min, np.max))
        self._words[:] = 0
        return all(result.ok for result in self._transfers.take_results()) and is_right

    def _chunks(self, rows: slice) -> dict[int, ChunkBlocks]:
        blocks = np.arange(self._model.chunks)[rows, None].copy()
        return {0: ChunkBlocks(self._model.chunk_keys[rows], blocks)}


def _serve(pipe: Connection, number: int, model: _Model, given: dict[str, Any]) -> None:
    rank = _Rank(number, model, given)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(rank, method)(*arguments))


@contextmanager
def _ranks(model: _Model, given: dict[str, Any]) -> Iterator[Callable[..., list[Any]]]:
    """Yields a function that calls a method of every rank at once."""
    context, pipes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__])

    def call(*message: object) -> list[Any]:
        for pipe in pipes:
            pipe.send(message)
        return [pipe.recv() for pipe in pipes]

    with ExitStack() as stack:
        for number in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, number, model, given), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        call("join", [offer for offers in call("offers") for offer in offers])
        yield call


class _Meter:
    """Counts what the server sends while the ranks load."""

    def __init__(self, admin: valkey.Valkey, model: _Model, call: Callable[..., list[Any]]) -> None:
        self._admin, self._model, self._call = admin, model, call

    def load(
        self, together: bool = True, requests: int = 1, is_one_late: bool = False
    ) -> tuple[float, float]:
        """Returns the bytes sent as a multiple of those stored, and the seconds of the slowest rank."""
        before = self._sent()
        seconds = max(self._call("load", together, requests, is_one_late))
        sent = self._sent() - before
        require(all(self._call("check_and_clear")), "a rank has missed, or loaded a wrong byte")
        return sent / self._model.stored_bytes, seconds

    def publish(self, case: str, multiples: Sequence[float], alone: float) -> None:
        low, middle, high = (1 / float(each) for each in np.percentile(multiples, [100, 50, 0]))
        size = format_size(self._model.stored_bytes)
        detail = f"{1 / middle:.2f} times its {size}, against {alone:.2f} for ranks that fetch alone"
        Figure("bytes stored, against bytes sent", case, middle, low, high, GOAL, detail).publish()

    def _sent(self) -> int:
        stats: Any = self._admin.info("stats")
        return int(stats["total_net_output_bytes"])


def _mla(admin: valkey.Valkey, section: dict[str, str], model: _Model, rounds: int, small: bool) -> None:
    with _ranks(model, {"backend": "valkey", "valkey": section}) as call:
        require(all(call("save")), "a save has failed")
        call("check_and_clear")
        meter, runs = _Meter(admin, model, call), {True: [], False: []}  # type: ignore[var-annotated]
        for counts, _, together in in_turns([True, False], rounds, warm_up=not small):
            runs[together] += [meter.load(together)] * counts
        (multiples, ours), ((alone, *_), theirs) = (zip(*runs[key], strict=True) for key in (True, False))
        meter.publish("MLA at TP 8", multiples, alone)
        report("shared fetch, against each alone", "MLA at TP 8", ours, theirs, 1)
        if not small:
            meter.publish(
                "MLA, 8 requests at once", [meter.load(requests=8)[0] for _ in range(rounds)], alone
            )
            meter.publish(
                "MLA, one rank late", [meter.load(is_one_late=True)[0] for _ in range(rounds)], alone
            )
    with (
        node_server(
            8 * model.stored_bytes // (1 if small else 4), local={"tiers": ["valkey"]}, valkey=section
        ) as server,
        _ranks(model, server.settings) as call,
    ):
        meter = _Meter(admin, model, call)
        meter.publish("MLA, through a node server", [meter.load()[0]], alone)


def _two_heads(admin: valkey.Valkey, section: dict[str, str], model: _Model, rounds: int) -> None:
    with _ranks(model, {"backend": "valkey", "valkey": section}) as call:
        require(all(call("save")), "a save has failed")
        call("check_and_clear")
        meter = _Meter(admin, model, call)
        meter.publish("2 KV heads at TP 8", [meter.load()[0] for _ in range(rounds)], meter.load(False)[0])


def main(small: bool = False) -> None:
    layers, chunks, rounds = (4, 8, 1) if small else (61, 48, 3)
    with Valkey() as server, valkey.Valkey(server.host.address, server.port) as admin:
        section = {"url": server.url}
        _mla(admin, section, _Model(1, layers, chunks), rounds, small)
        if not small:
            _two_heads(admin, section, _Model(2, layers // 2, chunks), rounds)
