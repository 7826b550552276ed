"""What a sliding-window hybrid stores and hits with the default rule, against keeping every window.

`python -m benchmarks.windows TRACE` replays a trace in Mooncake's format, in place of a generated one.
"""

import argparse
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, note
from kvpool.connector.scheduler.window_rule import WindowRule
from kvpool.keys import Key
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.tools.simulate.trace import RequestTrace, read_trace
from kvpool.transfer.prefix import GroupRequirement, LookupResult
from kvpool.utils.rounding import cdiv
from tests.support.traces import generate

CHUNK = 512
"""That of the traces."""
FULL, WINDOW = 0, 1
POOL_SHARE = 0.1
"""The small pool has room for this share of the trace's distinct tokens, with every window."""


@dataclass(frozen=True)
class Pattern:
    """A model with so many window layers for each of full attention. Its sizes are in tokens of one layer."""

    name: str
    layers: int
    window: int

    @property
    def window_chunks(self) -> int:
        return cdiv(self.window, CHUNK)

    @property
    def window_size(self) -> int:
        """What a chunk's window layers take."""
        return self.layers * min(self.window, CHUNK)

    def rule(self, interval: int | None = None) -> WindowRule:
        tokens, layers = min(self.window, CHUNK), tuple(range(1, 1 + self.layers))
        sections = (
            StoredSection(0, FULL, (0,), 1, CHUNK, CHUNK, None),
            StoredSection(0, WINDOW, layers, 1, tokens, tokens, self.window - 1),
        )
        return WindowRule.of(StoredLayout(2, CHUNK, sections), interval)


PATTERNS = Pattern("1 to 1, window 128", 1, 128), Pattern("5 to 1, window 1024", 5, 1024)
"""Those of gpt-oss and of Gemma 3."""


class ReplayedPool:
    """A pool under LRU, which evicts whole chunks and tails first. It counts its hits and what it is sent."""

    def __init__(self, pattern: Pattern, rule: WindowRule, capacity: float = math.inf) -> None:
        self._pattern, self._rule, self._room = pattern, rule, capacity
        self._has_window: OrderedDict[Key, bool] = OrderedDict()
        self.hit_tokens = self.saved = self.loaded = 0

    def serve(self, keys: Sequence[Key], tokens: int) -> None:
        pattern, chunks = self._pattern, self._has_window
        rows = {
            FULL: np.array([key in chunks for key in keys], np.uint8),
            WINDOW: np.array([chunks.get(key, False) for key in keys], np.uint8),
        }
        required = {FULL: GroupRequirement(()), WINDOW: GroupRequirement((), pattern.window_chunks)}
        found = LookupResult(required, 0, rows, True, ())
        hit, fork = found.longest(0, (tokens - 1) // CHUNK), found.fork(0, len(keys))
        self.hit_tokens += hit * CHUNK
        self.loaded += hit * CHUNK + len(required[WINDOW].chunks(0, hit)) * pattern.window_size

        computed = [chunk for chunk in range(hit, len(keys)) if not rows[WINDOW][chunk]]
        windows = self._rule.kept(computed, pattern.window_chunks, tokens, {fork})
        size = int((rows[FULL] == 0).sum()) * CHUNK + len(windows) * pattern.window_size
        self.saved, self._room = self.saved + size, self._room - size
        for key in reversed(keys):
            chunks.setdefault(key, False)
            chunks.move_to_end(key)
        chunks.update((keys[chunk], True) for chunk in windows)
        while self._room < 0:
            self._room += CHUNK + chunks.popitem(last=False)[1] * pattern.window_size


def one_prompt(pattern: Pattern) -> None:
    keys, ratios = [chunk.to_bytes(2) for chunk in range(32 * 1024 // CHUNK)], []
    for rule in pattern.rule(), pattern.rule(interval=1):
        pool = ReplayedPool(pattern, rule)
        for _ in range(2):
            pool.serve(keys, len(keys) * CHUNK + 1)
        ratios.append(pool.saved / pool.loaded)
    note("stored over loaded, 32 K", pattern.name, "{:.2f}, against {:.2f} with every window".format(*ratios))


def replay(trace: RequestTrace, name: str, pattern: Pattern, share: float) -> None:
    capacity = share * trace.distinct_tokens * (1 + pattern.window_size / CHUNK)
    ours, every = pools = [ReplayedPool(pattern, pattern.rule(each), capacity) for each in (None, 1)]
    for pool in pools:
        for keys in filter(None, trace.requests):
            pool.serve(keys, len(keys) * CHUNK + 1)
    ratio, size = ours.hit_tokens / every.hit_tokens, "no limit" if share == math.inf else "small pool"
    rates = (pool.hit_tokens / trace.input_tokens for pool in pools)
    detail = (
        "hit rate {:.3f} against {:.3f}, ".format(*rates)
        + f"{ours.saved / every.saved:.0%} of the bytes saved"
    )
    Figure(f"hit tokens, {name}, {size}", pattern.name, ratio, ratio, ratio, 0.95, detail).publish()


def main(small: bool = False, path: Path | None = None) -> None:
    trace = read_trace(path, CHUNK) if path else generate("system_prompts", 5000 if small else 100_000)
    for pattern in PATTERNS:
        one_prompt(pattern)
        for share in math.inf, POOL_SHARE:
            replay(trace, path.name.split(".")[0] if path else "generated", pattern, share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.windows", description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="as for kvpool simulate, in blocks of 512 tokens")
    main(path=parser.parse_args().trace)
