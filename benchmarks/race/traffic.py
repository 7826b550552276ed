"""The requests of the race, and the replica that each goes to. Every contender gets the same."""

import functools
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from benchmarks.race.agent_traces import Blocks, conversations_of
from benchmarks.serving import TOKEN_IDS

REPLICAS = 2
COLD, DOCUMENTS = "cold traffic", "document questions"
AGENTS, FEW_AGENTS = "agent conversations", "half as many agents"


@dataclass(frozen=True)
class Scale:
    """How much traffic there is. Lengths are counted in a trace's blocks, which have 512 tokens there."""

    block_tokens: int
    """The tokens that stand for one such block."""
    answer_tokens: int
    agent_requests: int = 300
    few_agent_requests: int = 200
    """Of every other conversation, which halves the pressure on memory."""
    documents: int = 6
    questions: int = 8
    """About each document."""
    cold_requests: int = 100
    pool_blocks: int = 2048
    """What a contender's memory holds. At the trace's own lengths, that is a million tokens."""
    cache_blocks: int = 416
    """What each replica's own cache holds."""
    document_blocks: int = 128
    """Of a document, and of a cold prompt."""
    most_blocks: int = 250
    """A longer prompt is cut off."""
    in_flight: int = 4
    """Requests under way at once, on both replicas together."""
    restarts: bool = True
    """Whether the replicas restart halfway through each workload in which prompts repeat."""

    @property
    def pool_tokens(self) -> int:
        return self.pool_blocks * self.block_tokens

    @property
    def cache_tokens(self) -> int:
        return self.cache_blocks * self.block_tokens

    @property
    def longest_request(self) -> int:
        return (self.most_blocks + 1) * self.block_tokens + self.answer_tokens


@dataclass(frozen=True)
class Request:
    prompt: bytes
    """A byte is a token."""
    replica: int
    topic: int
    """It is sent only once the request before it on this conversation or document has ended."""


@dataclass(frozen=True)
class Workload:
    name: str
    parts: Sequence[Sequence[Request]]
    """Both replicas restart between two parts."""
    reusable_tokens: int
    """The prompt tokens that an earlier prompt began with too."""

    @property
    def requests(self) -> list[Request]:
        return [request for part in self.parts for request in part]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    def __str__(self) -> str:
        count, tokens = len(self.requests), self.prompt_tokens
        repeated = f"{self.reusable_tokens / tokens:.0%} are repeats"
        prompts = f"{count} prompts of {tokens // count:,} tokens on average"
        return f"{self.name.capitalize()}: {prompts}, of which {repeated}."


def workloads(scale: Scale, trace: Sequence[Blocks]) -> list[Workload]:
    """Returns the workloads in the order in which they run. Those without requests are left out."""
    drafts = {
        COLD: _cold(scale),
        AGENTS: _agents(scale, trace, scale.agent_requests, sampling=1),
        FEW_AGENTS: _agents(scale, trace, scale.few_agent_requests, sampling=2),
        DOCUMENTS: _documents(scale),
    }
    return [_spelled(name, draft, scale) for name, draft in drafts.items() if draft]


_Draft = list[tuple[Blocks, int, int]]
"""Each request's blocks, replica and topic."""


def _cold(scale: Scale) -> _Draft:
    return [(_text(number, scale), number % REPLICAS, number) for number in range(scale.cold_requests)]


def _agents(scale: Scale, trace: Sequence[Blocks], requests: int, sampling: int) -> _Draft:
    """A stretch from the middle of the trace, of one conversation in `sampling`.

    A conversation stays on one replica, as behind a router.
    """
    numbered = zip(trace, conversations_of(trace), strict=True)
    kept = [(blocks, number) for blocks, number in numbered if number % sampling == 0]
    stretch = kept[max(0, len(kept) - requests) // 2 :][:requests]
    arrivals = dict.fromkeys(number for _, number in stretch)
    replicas = {number: place % REPLICAS for place, number in enumerate(arrivals)}
    return [(blocks[: scale.most_blocks], replicas[number], number) for blocks, number in stretch]


def _documents(scale: Scale) -> _Draft:
    """Different people ask, so the questions come in any order and go to the replicas in turn."""
    documents = list(range(scale.documents)) * scale.questions
    random.Random(0).shuffle(documents)
    return [
        ([*_text(document, scale), number], number % REPLICAS, document)
        for number, document in enumerate(documents)
    ]


def _text(number: int, scale: Scale) -> Blocks:
    return [(number, block) for block in range(scale.document_blocks)]


def _spelled(name: str, draft: _Draft, scale: Scale) -> Workload:
    """Gives each block random tokens. One more token ends a prompt, since an engine must compute one."""
    words = random.Random(name)

    @functools.cache
    def tokens_of(_: Hashable) -> bytes:
        return bytes(words.choices(TOKEN_IDS, k=scale.block_tokens))

    requests = [
        Request(b"".join(map(tokens_of, blocks)) + bytes([words.choice(TOKEN_IDS)]), replica, topic)
        for blocks, replica, topic in draft
    ]
    repeats = sum(len(blocks) for blocks, _, _ in draft) - tokens_of.cache_info().currsize
    half = len(requests) // 2
    parts = [requests[:half], requests[half:]] if scale.restarts and repeats else [requests]
    return Workload(name, parts, repeats * scale.block_tokens)
