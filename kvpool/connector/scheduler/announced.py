"""The chunks that an engine has announced to routers, and the events that keep routers up to date.

llm-d and Dynamo count a block's announcements, and forget it only after as many removals. So a chunk that is
announced again is first withdrawn, in the same batch.
"""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent

from kvpool.connector import compat
from kvpool.connector.request_options import TierKind
from kvpool.keys import NO_TENANT, TENANT, ChunkKey, Key

MAX_ANNOUNCED = 2**18
MAX_BYTES = 2**27
"""Past either, the chunk that was used longest ago is withdrawn ahead of time."""
BACKLOG_CHUNKS_PER_BATCH = 256
OWNER = "kvpool"

BlockHash = int | bytes


class ChunkDescription(msgspec.Struct, array_like=True, gc=False):
    """All that an event says of one chunk's blocks, as vLLM's own events say it."""

    number: int
    parent: BlockHash | None
    hashes: list[BlockHash]
    tokens: list[int]
    extra_keys: list[tuple[Any, ...] | None]
    lookahead_tokens: list[list[int]]
    adapter_id: int | None
    adapter_name: str | None


decode_description = msgspec.msgpack.Decoder(ChunkDescription).decode


class ChunkRecord(msgspec.Struct, gc=False):
    """What an engine remembers of an announced chunk."""

    key: Key
    """One of its objects, which may lie in a peer's namespace."""
    number: int
    last_hash: BlockHash
    description: bytes
    is_private: bool
    """It has a salt or an adapter, so its description stays in this engine."""
    tier: TierKind
    told: TierKind | None = None
    """Where routers believe it to be."""
    since: float = msgspec.field(default_factory=time.monotonic)


class AnnouncedChunks:
    """A bounded table of chunks by their keys, and the events that are due. Its callers share a lock."""

    def __init__(self, group: int, block_tokens: int, spec_kind: str | None, window: int | None) -> None:
        self._group = group
        self._group_fields = {
            "block_size": block_tokens,
            "kv_cache_spec_kind": spec_kind,
            "kv_cache_spec_sliding_window": window,
        }
        self.records: OrderedDict[ChunkKey, ChunkRecord] = OrderedDict()
        self._bytes = 0
        self._events: list[KVCacheEvent] = []
        self._withdrawn: dict[TierKind, list[BlockHash]] = defaultdict(list)
        """Removals that follow `_events`."""
        self._backlog: deque[ChunkKey] = deque()
        """Chunks to announce a few at a time, since all at once would stall the engine."""

    @property
    def has_events(self) -> bool:
        return bool(self._events or self._withdrawn or self._backlog)

    def add(self, name: ChunkKey, record: ChunkRecord) -> None:
        self.remove(name)
        self.records[name] = record
        self._bytes += len(record.description)
        while len(self.records) > MAX_ANNOUNCED or self._bytes > MAX_BYTES:
            self.remove(next(iter(self.records)))

    def remove(self, name: ChunkKey) -> None:
        if record := self.records.pop(name, None):
            self._bytes -= len(record.description)
            if record.told:
                self._withdrawn[record.told] += decode_description(record.description).hashes

    def announce(self, names: Iterable[ChunkKey], session: str | None = None) -> None:
        """Announces chunks now. Each must come after its parent."""
        runs: list[tuple[TierKind, list[ChunkDescription]]] = []
        by_end: dict[tuple[TierKind, BlockHash | None], list[ChunkDescription]] = {}
        for record in filter(None, map(self.records.get, dict.fromkeys(names))):
            chunk, tier = decode_description(record.description), record.tier
            if record.told:
                self._withdrawn[record.told] += chunk.hashes
            record.told = tier
            if (run := by_end.pop((tier, chunk.parent), None)) is None:
                runs.append((tier, run := []))
            run.append(chunk)
            by_end[tier, chunk.hashes[-1]] = run
        if runs:
            self._end_removals()
            self._events += (self._stored(tier, run, session) for tier, run in runs)

    def announce_soon(self, names: Iterable[ChunkKey]) -> None:
        """Parents go before their children. Salted chunks go before all others, in batches of their own.

        That is for `vllm-router`, which forgets all that an engine has told it at a batch with a salt.
        """
        numbers = {name: self.records[name].number for name in names if name in self.records}
        self._backlog += sorted(sorted(numbers, key=numbers.__getitem__), key=_is_unsalted)

    def announce_all_again(self, are_forgotten: bool = False) -> None:
        """`are_forgotten` follows `AllBlocksCleared`, which `vllm-router` applies to local tiers only."""
        for record in self.records.values() if are_forgotten else ():
            if record.told is not TierKind.NETWORK:
                record.told = None
        self._backlog.clear()
        self.announce_soon(self.records)

    def take_events(self) -> list[KVCacheEvent]:
        """Returns the next batch."""
        names: list[ChunkKey] = []
        while self._backlog and len(names) < BACKLOG_CHUNKS_PER_BATCH:
            if names and _is_unsalted(self._backlog[0]) != _is_unsalted(names[0]):
                break
            names.append(self._backlog.popleft())
        self.announce(names)
        self._end_removals()
        events, self._events = self._events, []
        return events

    def _end_removals(self) -> None:
        while self._withdrawn:
            tier, hashes = self._withdrawn.popitem()
            self._events.append(BlockRemoved(block_hashes=hashes, **self._place(tier)))

    def _stored(self, tier: TierKind, run: list[ChunkDescription], session: str | None) -> KVCacheEvent:
        return compat.stored_event(
            block_hashes=[each for chunk in run for each in chunk.hashes],
            parent_block_hash=run[0].parent,
            token_ids=[each for chunk in run for each in chunk.tokens],
            extra_keys=[each for chunk in run for each in chunk.extra_keys],
            lookahead_token_ids=[each for chunk in run for each in chunk.lookahead_tokens],
            lora_id=run[0].adapter_id,
            lora_name=run[0].adapter_name,
            session_id=session,
            **self._group_fields,
            **self._place(tier),
        )

    def _place(self, tier: TierKind) -> Mapping[str, Any]:
        """An owner marks a pool that engines share. Routers refuse one on a local tier, and need one else."""
        medium, locality = tier.value
        owner = OWNER if tier is TierKind.NETWORK else None
        return {"medium": medium, "locality": locality, "ownership": owner, "group_idx": self._group}


def _is_unsalted(name: ChunkKey) -> bool:
    return name[TENANT] == NO_TENANT
