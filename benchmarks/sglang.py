"""Saves and loads of SGLang's host pool: kvpool against SGLang's own Mooncake backend, on one cluster."""

import secrets
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.contenders import PEER_TUNING, cluster
from benchmarks.figures import in_turns, report, require
from tests.support.sglang_engine import BACKEND, SGLangProcess

PAGE = 64
PEER, MOONCAKE = "peer", "Mooncake"


class Shape(NamedTuple):
    name: str
    layers: int
    heads: int
    """0 for MLA."""
    widths: tuple[int, int]

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE * self.layers * (self.heads or 1) * sum(self.widths)


SHAPES = (
    Shape("Llama TP 1", 32, 8, (128, 128)),
    Shape("Llama TP 8", 32, 1, (128, 128)),
    Shape("DeepSeek", 61, 0, (512, 64)),
)


class _Rank:
    """A host pool in SGLang's default layout, with a backend. It lives in a process with SGLang."""

    def __init__(self, shape: Shape, pages: int, backend_name: str, extra_config: dict[str, Any]) -> None:
        import torch

        from tests.support.sglang_host_pools import backend, host_pool, token_slots

        self._pool = host_pool(
            "page_first", layers=shape.layers, heads=shape.heads, widths=shape.widths, pages=2 * pages
        )
        self._source, self._target = (token_slots(range(at, at + pages), PAGE) for at in (0, pages))
        self._halves = self._pool.kv_buffer.view(torch.int16).chunk(2, dim=int(bool(shape.heads)))
        self._halves[0].random_(0, 2**14)
        self._halves[1].zero_()
        self._storage = backend(self._pool, backend_name, extra_config)

    def save(self) -> float:
        self._keys = [secrets.token_hex(32) for _ in range(len(self._source) // PAGE)]
        started = time.perf_counter()
        self._in_batches(self._storage.batch_set_v1, self._source)
        return time.perf_counter() - started

    def load(self) -> float:
        started = time.perf_counter()
        require(self._storage.batch_exists(self._keys) == len(self._keys), "a lookup missed")
        self._in_batches(self._storage.batch_get_v1, self._target)
        return time.perf_counter() - started

    def check(self) -> None:
        require(self._halves[0].equal(self._halves[1]), "a load brought wrong bytes")
        self._halves[1].zero_()

    def empty_cluster(self) -> None:
        """So that each turn writes to memory that has been touched. Only SGLang's own backend can."""
        self._storage.store.remove_all(True)

    def _in_batches(self, move: Any, slots: Any) -> None:
        """Calls the backend as SGLang's cache controller does."""
        from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE as SIZE

        for at in range(0, len(self._keys), SIZE):
            moved = move(self._keys[at : at + SIZE], slots[at * PAGE : (at + SIZE) * PAGE])
            require(all(moved), "a transfer failed")


def compare(shape: Shape, size: int, rounds: int) -> None:
    pages = max(size // shape.page_bytes, 1)
    seconds = defaultdict(list)
    with ExitStack() as stack:
        master = stack.enter_context(cluster(2 * size + 2**26))
        own = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}
        backends = {
            PEER: ("mooncake", master.section | own | {"global_segment_size": 0}),
            MOONCAKE: ("dynamic", BACKEND | {"backend": "mooncake", "mooncake": master.section}),
        }
        ranks = {
            name: stack.enter_context(SGLangProcess(PEER_TUNING if name == PEER else {})) for name in backends
        }
        for name, rank in ranks.items():
            rank.execute(lambda child, b=backends[name]: setattr(child, "rank", _Rank(shape, pages, *b)))
        for counts, _, name in in_turns(list(ranks), rounds):
            for way in "save", "load":
                took = ranks[name].execute(lambda child, way=way: getattr(child.rank, way)())
                if counts:
                    seconds[name, way].append(took)
            ranks[name].execute(lambda child: child.rank.check())
            ranks[PEER].execute(lambda child: child.rank.empty_cluster())
    for way in "save", "load":
        report(f"SGLang {way}", shape.name, seconds[MOONCAKE, way], seconds[PEER, way], 1)


def main(small: bool = False) -> None:
    for shape in SHAPES[1:2] if small else SHAPES:
        compare(shape, *((2**23, 1) if small else (2**28, 5)))
