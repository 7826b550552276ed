"""Which chunks of a sliding-window layer are worth storing.

A hit loads such a layer's window before its end, and nothing else of it. So a window is kept only before the
boundaries at which a hit can be expected to end: near a prompt's end, in its answer, at forks, and at
intervals.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from kvpool.sharing.stored_layout import LONGEST_CHUNK, StoredLayout
from kvpool.utils.rounding import cdiv

QUESTION_TOKENS = 256
"""The next prompt often differs in so many last tokens: a question, or a chat template's end."""
LEAST_INTERVAL = 2048
ATTENTION_PER_WINDOW = 8
"""The full attention of an interval is at least so many times as large as the window at its end."""


@dataclass(frozen=True)
class WindowRule:
    """Chooses the chunks whose window layers are stored."""

    chunk_tokens: int
    interval: int
    """In tokens. One of a chunk or less keeps every chunk."""

    @classmethod
    def of(cls, layout: StoredLayout, interval: int | None = None) -> Self:
        """Returns the rule for a layout, by default with an interval that suits the size of its windows."""
        return cls(layout.chunk_tokens, _default_interval(layout) if interval is None else interval)

    def kept(
        self, chunks: Iterable[int], window_chunks: int, prompt_tokens: int, forks: Collection[int] = ()
    ) -> list[int]:
        """Returns those of these chunks that lie in the window before a kept boundary.

        `forks` are the boundaries at which the prompt is known to part from others.
        """
        near_end = self._first_near_end(prompt_tokens)
        return [
            chunk for chunk in chunks if self._next_boundary(chunk, near_end, forks) <= chunk + window_chunks
        ]

    def _first_near_end(self, prompt_tokens: int) -> int:
        """Returns the boundary from which all are kept.

        That takes in where an engine with longer chunks ends its hit. It takes in the answer too: its end is
        not known before the window has slid on, and a preempted request resumes anywhere in it.
        """
        in_longest_chunks = (prompt_tokens - 1) // LONGEST_CHUNK * LONGEST_CHUNK
        return min(prompt_tokens - QUESTION_TOKENS, in_longest_chunks) // self.chunk_tokens

    def _next_boundary(self, chunk: int, near_end: int, forks: Collection[int]) -> int:
        size, interval = self.chunk_tokens, max(self.interval, 1)
        periodic = cdiv((chunk + 1) * size, interval) * interval // size
        return min(periodic, max(near_end, chunk + 1), *(fork for fork in forks if fork > chunk))


def _default_interval(layout: StoredLayout) -> int:
    """Returns a power of two, so that engines with other chunk sizes choose the same places.

    Without full attention no lookup can see a fork, and every chunk is kept.
    """
    token_bytes = window_bytes = 0.0
    for section in layout.sections:
        size = section.shards * len(section.layers) * section.layer_bytes
        if section.window is None:
            token_bytes += size / layout.chunk_tokens
        elif section.window > 1:  # Recurrent state has a window of 1, and vLLM chooses where to keep it.
            window_bytes += size * cdiv(section.window, layout.chunk_tokens)
    if not token_bytes:
        return 1
    interval = LEAST_INTERVAL
    while interval * token_bytes < ATTENTION_PER_WINDOW * window_bytes:
        interval *= 2
    return interval
