"""The chunks that an engine has announced to routers, and the events that keep routers up to date.

llm-d and Dynamo count a block's announcements, and forget it only after as many removals. So a chunk that is
announced again is first withdrawn, in the same batch.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent

from kvpool.connector import compat
from kvpool.connector.request_options import TierKind
from kvpool.keys import CHUNK, NO_TENANT, PARENT, PARENT_BYTES, TENANT, ChunkKey, Key
from kvpool.utils.rounding import cdiv

MAX_ANNOUNCED = 2**18
MAX_BYTES = 2**27
"""Past either, the chunk that was used longest ago is withdrawn ahead of time."""
OWNER = "kvpool"

BlockHash = int | bytes


class ChunkDescription(msgspec.Struct, array_like=True, gc=False):
    """All that an event says of one chunk's blocks, as vLLM's own events say it."""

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
    last_hash: BlockHash
    description: bytes
    is_private: bool
    """It has a salt or an adapter, so its description stays in this engine."""
    tier: TierKind
    told: TierKind | None = None
    """Where routers were last told that it is."""
    told_at_reset: int = 0
    since: float = msgspec.field(default_factory=time.monotonic)


class _ChunkTree:
    """A set of chunks that gives out each parent before its children, and later prompts first."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, ChunkKey] = {}
        """By what a child's key says of its parent."""
        self._branch: list[ChunkKey] = []

    def __bool__(self) -> bool:
        return bool(self._by_id or self._branch)

    def add(self, name: ChunkKey) -> None:
        self._by_id[name[CHUNK][:PARENT_BYTES]] = name

    def discard(self, name: ChunkKey) -> None:
        self._by_id.pop(name[CHUNK][:PARENT_BYTES], None)

    def copy(self) -> "_ChunkTree":
        copied = _ChunkTree()
        copied._by_id = self._by_id.copy()
        return copied

    def take(self, most: int) -> list[ChunkKey]:
        names: list[ChunkKey] = []
        while self and len(names) < most:
            if not self._branch:
                self._branch.append(self._by_id.popitem()[1])
            while parent := self._by_id.pop(self._branch[-1][PARENT], None):
                self._branch.append(parent)
            names.append(self._branch.pop())
        return names


class AnnouncedChunks:
    """A bounded table of chunks by their keys, and the events that are due. Its callers share a lock."""

    def __init__(
        self, group: int, chunk_tokens: int, block_tokens: int, spec_kind: str | None, window: int | None
    ) -> None:
        self._group, self._chunk_tokens = group, chunk_tokens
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
        self._all = {True: _ChunkTree(), False: _ChunkTree()}
        """The salted chunks, and the others."""
        self._backlog = {True: _ChunkTree(), False: _ChunkTree()}
        """Those to announce a few at a time, since all at once would stall the engine."""
        self._resets = 0

    @property
    def has_events(self) -> bool:
        return bool(self._events or self._withdrawn or any(self._backlog.values()))

    def add(self, name: ChunkKey, record: ChunkRecord) -> None:
        self.remove(name)
        self.records[name] = record
        self._all[_is_salted(name)].add(name)
        self._bytes += len(record.description)
        while len(self.records) > MAX_ANNOUNCED or self._bytes > MAX_BYTES:
            self.remove(next(iter(self.records)))

    def remove(self, name: ChunkKey) -> None:
        if record := self.records.pop(name, None):
            self._bytes -= len(record.description)
            self._all[_is_salted(name)].discard(name)
            self._withdraw(record, decode_description(record.description))

    def announce(self, names: Iterable[ChunkKey], session: str | None = None) -> None:
        """Announces chunks now. Each must come after its parent."""
        runs: list[tuple[TierKind, list[ChunkDescription]]] = []
        by_end: dict[tuple[TierKind, BlockHash | None], list[ChunkDescription]] = {}
        for record in filter(None, map(self.records.get, dict.fromkeys(names))):
            chunk, tier = decode_description(record.description), record.tier
            self._withdraw(record, chunk)
            record.told, record.told_at_reset = tier, self._resets
            if (run := by_end.pop((tier, chunk.parent), None)) is None:
                runs.append((tier, run := []))
            run.append(chunk)
            by_end[tier, chunk.hashes[-1]] = run
        if runs:
            self._end_removals()
            self._events += (self._stored(tier, run, session) for tier, run in runs)

    def announce_soon(self, names: Iterable[ChunkKey]) -> None:
        for name in names:
            self._backlog[_is_salted(name)].add(name)

    def announce_all_again(self, after_reset: bool = False) -> None:
        self._resets += after_reset
        self._backlog = {is_salted: tree.copy() for is_salted, tree in self._all.items()}

    def take_events(self, backlog_tokens: int) -> list[KVCacheEvent]:
        """Returns the next batch, with about so much of the backlog.

        Salted chunks go first, in batches of their own: at a salt, `vllm-router` forgets all of an engine.
        """
        backlog = self._backlog[True] or self._backlog[False]
        self.announce(backlog.take(cdiv(backlog_tokens, self._chunk_tokens)))
        self._end_removals()
        events, self._events = self._events, []
        return events

    def _withdraw(self, record: ChunkRecord, chunk: ChunkDescription) -> None:
        """At a reset routers forget all by themselves, except that `vllm-router` keeps a shared pool."""
        if record.told and (record.told_at_reset == self._resets or record.told is TierKind.NETWORK):
            self._withdrawn[record.told] += chunk.hashes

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


def _is_salted(name: ChunkKey) -> bool:
    return name[TENANT] != NO_TENANT
