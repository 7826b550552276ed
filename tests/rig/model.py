"""A stand-in for the model: every 32-bit word of its cache says what it should be.

A word is the sum of two numbers. One stands for the token prefix up to its position, and the other for the
weights, the layer, the head and the word's place in the head. None of this uses kvpool's idea of a layout.
"""

import functools
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.rig.setups import VOCABULARY

REJECTED = 0x5EED
"""Added to a prefix's number where the KV comes from a draft token that will not be accepted."""
FINITE = np.uint32(0xBFBFBFBF)
"""Clears an exponent bit in each byte of a word, so that it holds no NaN in any floating-point type."""


class WrongBytes(AssertionError):
    pass


class Text:
    """One request's tokens, as far as any step has needed them, and a number for each prefix."""

    def __init__(self, tokens, flavour=""):
        """`flavour` is whatever else changes the KV, such as an adapter."""
        self.tokens, self._marks = [], [zlib.crc32(flavour.encode())]
        self._array = np.empty(0, np.uint32)
        for token in tokens:
            self._append(token)

    def marks(self, length):
        """The numbers of at least this many prefixes. Past the prompt the text goes on as the model would."""
        if len(self._array) < length:
            while len(self.tokens) < length + 16:
                self._append(self._marks[-1] % VOCABULARY)
            self._array = np.array(self._marks[1:], np.uint32)
        return self._array

    def _append(self, token):
        self.tokens.append(token)
        self._marks.append(hash((self._marks[-1], token)) >> 8 & 0xFFFFFFFF)


@functools.cache
def signature(weights, layer, head, words):
    return np.random.default_rng([weights, zlib.crc32(layer.encode()), head]).integers(
        2**32, size=words, dtype=np.uint32
    )


@dataclass
class Row:
    """One request in one step. It computes from `start` to `end`, and what is past `kept` is rejected."""

    request: str
    text: Text
    tables: list
    start: int
    end: int
    kept: int
    known: int
    """How many tokens are known once this step has sampled."""
    first: bool
    """It is the request's first step since its admission."""
    state_token: int
    """A token of the block that holds its recurrent state."""
    drafts: int
    checkpoint: tuple[int, int] | None = None
    """The tokens after which the step takes a further recurrent state, and the column of its block."""


@dataclass
class _Running:
    tables: list
    computed: int
    known: int
    first: bool = True
    state_token: int = field(init=False)

    def __post_init__(self):
        self.state_token = self.computed - 1


class Sampler:
    """Follows requests as a model runner does, and decides their tokens."""

    def __init__(self, checkpoints=None):
        """`checkpoints` is vLLM's rule for them, given the lengths of sequences and of their queries."""
        self.texts, self._checkpoints = {}, checkpoints
        self._running = {}

    def step(self, output):
        """The step's rows, and the tokens that each of them samples."""
        for request in (*output.finished_req_ids, *output.preempted_req_ids):
            self._running.pop(request, None)
        for new in output.scheduled_new_reqs:
            tables = [list(ids) for ids in new.block_ids]
            self._running[new.req_id] = _Running(tables, new.num_computed_tokens, len(new.prefill_token_ids))
        cached = output.scheduled_cached_reqs
        for request, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            running = self._running[request]
            # An asynchronous scheduler counts the drafts in flight as accepted.
            running.computed = min(running.computed, computed)
            for table, ids in zip(running.tables, blocks or (), strict=False):
                table += ids
        rows, sampled = [], []
        for request, count in output.num_scheduled_tokens.items():
            running, text = self._running[request], self.texts[request]
            drafts = len(output.scheduled_spec_decode_tokens.get(request, ()))
            start, known = running.computed, running.known
            end = kept = start + count
            marks = text.marks(end + 1)
            if end - drafts >= known:
                kept -= int(marks[start]) % (drafts + 1)
                running.known = kept + 1
            sampled.append(text.tokens[known : running.known])
            row = Row(
                request, text, running.tables, start, end, kept, running.known, running.first,
                running.state_token, drafts,
            )  # fmt: skip
            if self._checkpoints and not drafts:
                [offset], [column] = self._checkpoints([end], [count])
                row.checkpoint = (start + offset, column) if offset else None
            rows.append(row)
            running.computed, running.first, running.state_token = kept, False, end - 1
        return rows, sampled


class Pages:
    """One rank's cache of one layer."""

    def __init__(self, layer, spec, group, views, heads, token_share):
        """`views` are indexed by block, head and token. This rank has one token in `token_share[1]`."""
        self.layer, self._spec, self._group, self._heads = layer, spec, group, heads
        self._views = [view.view(torch.int32).numpy().view(np.uint32) for view in views if view.numel()]
        self._index, self._ranks = token_share if spec.dcp_sharded else (0, 1)
        self.words = sum(view.shape[3] for view in self._views)
        self._kind = group, type(spec), spec.tokens_per_state, layer.config.is_draft
        self._signatures = {}

    def work(self, rows, weights, lookahead, shared):
        """What the device does for this layer. `shared` keeps what other layers and ranks can use again."""
        key = (*self._kind, self._index)
        if key not in shared:
            plan = self._states if self.layer.is_state else self._tokens
            shared[key] = plan(rows, lookahead if self.layer.config.is_draft else 0)
        return functools.partial(self._run, *shared[key], self._signature(weights))

    def expected(self, text, start, end, weights, lookahead):
        """This rank's words, by token and head, for these tokens; or those of the state after them."""
        per, ranks = self._spec.tokens_per_state, self._ranks
        tokens = (np.arange(start // per + self._index, end // per, ranks) + 1) * per - 1
        tokens = [end - 1] if self.layer.is_state else tokens + lookahead * self.layer.config.is_draft
        return text.marks(end + lookahead)[tokens][:, None, None] + self._signature(weights) & FINITE

    def zero(self, blocks, count):
        for view in () if self.layer.is_state else self._views:
            view.reshape(count, -1, *view.shape[1:])[blocks] = 0

    def copy(self, pairs, count):
        """In order: vLLM's scheduler can chain two copies in one step, though its own runner cannot."""
        for view in self._views:
            pages = view.reshape(count, -1, *view.shape[1:])
            for source, target in pairs:
                pages[target] = pages[source]

    def _signature(self, weights):
        if weights not in self._signatures:
            name = self.layer.shares or self.layer.name
            self._signatures[weights] = np.stack(
                [signature(weights, name, h, self.words) for h in self._heads]
            )
        return self._signatures[weights]

    def _run(self, reads, writes, signatures):
        # Attention reads the tokens of its own step too, which another request of the step may have written.
        if self.layer.is_state:
            self._check(*reads, signatures)
        if not self.layer.shares:
            slots, marks = writes
            for view, page, row, words in self._cells(slots, marks, signatures):
                view[page, :, row] = words
        if not self.layer.is_state:
            self._check(*reads, signatures)

    def _check(self, slots, marks, signatures):
        for view, page, row, words in self._cells(slots, marks, signatures):
            found = view[page, :, row]
            if found.tobytes() != words.tobytes():
                blocks = slots[(found != words).any(axis=(1, 2))] // self._spec.num_states
                raise WrongBytes(
                    f"{self.layer.name} read wrong bytes in blocks {sorted(set(blocks.tolist()))}"
                )

    def _cells(self, slots, marks, signatures):
        first = 0
        for view in self._views:
            last = first + view.shape[3]
            words = marks[:, None, None] + signatures[:, first:last] & FINITE
            yield view, *np.divmod(slots, view.shape[2]), words
            first = last

    def _tokens(self, rows, lookahead):
        reads, writes = [], []
        for row in rows:
            table, marks = np.array(row.tables[self._group]), row.text.marks(row.end + 4 * lookahead + 1)
            start, end, right = row.start, row.end, row.kept
            if lookahead:
                # A drafter's KV depends on the tokens that follow, so it rewrites what it had to guess.
                start = start if row.first else max(0, start - lookahead + 1)
                end = min(end + lookahead, len(table) * self._spec.block_size * self._ranks)
                right = min(right, row.known - lookahead)
            slots, tokens = self._place(table, min(start, self.layer.first_attended(row.start)), end)
            words = marks[tokens + lookahead]
            new, wrong = tokens.searchsorted((start, right))
            words[wrong:] += REJECTED
            reads.append((slots[: min(new, wrong)], words[: min(new, wrong)]))
            writes.append((slots[new:], words[new:]))
        return _joined(reads), _joined(writes)

    def _place(self, table, start, end):
        """The slots that this rank has for these tokens, and the token that completes each."""
        per, ranks = self._spec.tokens_per_state, self._ranks
        states = np.arange(start // per + (self._index - start // per) % ranks, end // per, ranks)
        block, slot = np.divmod(states // ranks, self._spec.num_states)
        return table[block] * self._spec.num_states + slot, (states + 1) * per - 1

    def _states(self, rows, lookahead):
        reads, writes, size = [], [], self._spec.block_size
        for row in rows:
            table, marks = row.tables[self._group], row.text.marks(row.end)
            if row.start:
                reads.append((table[row.state_token // size], marks[row.start - 1]))
            if row.checkpoint and (block := table[row.checkpoint[1]]):
                writes.append((block, marks[row.checkpoint[0] - 1]))
            boundary = row.kept // size * size
            if row.drafts and boundary > row.start:
                writes.append((table[boundary // size - 1], marks[boundary - 1]))
            writes.append((table[(row.end - 1) // size], marks[row.kept - 1]))
        return [
            (np.array([s for s, _ in side], np.int64), np.array([m for _, m in side], np.uint32))
            for side in (reads, writes)
        ]


def _joined(pairs):
    return pairs[0] if len(pairs) == 1 else [np.concatenate(side) for side in zip(*pairs, strict=True)]
