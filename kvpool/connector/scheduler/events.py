"""KV events in vLLM's format, for routers that send a prompt to where its prefix is.

An engine announces what it saves and what its lookups find, and all of it again when routers have lost it.
The scheduler's thread makes those calls. The thread `kvpool-events` asks the store what has changed, and
publishes while the engine takes no steps. One lock guards the table of announced chunks.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress

import msgspec
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.chunk_layout import ChunkLayout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.hosts.engine_store import EngineStore
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.connector.scheduler.announced import AnnouncedChunks, BlockHash, ChunkDescription, ChunkRecord
from kvpool.connector.scheduler.chunk_keys import UNLIMITED
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.pool_watch import PoolWatch
from kvpool.connector.scheduler.state import AdmissionState, RequestState
from kvpool.keys import NAMESPACE, ChunkKey
from kvpool.sharing.translation import ChunkOrigin, stored_keys
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import run_in_thread

log = RateLimitedLogger(__name__)

IDLE_SECONDS = 0.05
"""So long after a step, its events are on their way, and ours cannot overtake them."""
STEP_TOKENS, IDLE_TOKENS = 2**12, 2**14
"""How much of a backlog one batch announces, in a step and between steps."""
BACKLOG_PAUSE_SECONDS = 0.002
CONNECT_SECONDS = 0.5
"""Routers need a moment to connect to a new engine, and hear nothing of what it publishes before that."""


class KVEventQueue:
    """Turns what requests save and find into events, and hands those to vLLM."""

    def __init__(
        self, pool_config: ConnectorConfig, store: EngineStore, model: LoadedModel, manager: KVCacheManager
    ) -> None:
        groups = self._cache_groups = pool_config.cache_groups
        self._store, self._model, self._manager = store, model, manager
        # Routers follow the full-attention group, where the model has one.
        self._group = min(groups.by_id, key=lambda number: groups.by_id[number].window_tokens is not None)
        self._block_tokens = groups.by_id[self._group].block_tokens
        self._chunks = AnnouncedChunks(
            self._group,
            groups.chunk_tokens,
            self._block_tokens,
            *manager.kv_cache_event_metadata[self._group],
        )
        self._lock = threading.Lock()
        self._watch = PoolWatch(pool_config.settings, store, self._chunks, self._lock, self._hash_style)
        self._suffix = b""
        """That of the object which stands for a chunk. It is empty until the workers' handshake."""
        self._publish = compat.event_publisher()
        self._quiet_until = 0.0
        self._has_served = False
        self._looking_up: list[tuple[RequestState, AdmissionState, RequestLookup]] = []
        """Requests that have started ahead of their lookups, as one does that vLLM's own cache serves."""
        self._closed = threading.Event()
        self._thread = run_in_thread(self._run, "events")

    def enter_namespace(self, layout: ChunkLayout) -> None:
        """Starts with the first weights, or withdraws all that belongs to the last ones."""
        suffixes = layout.requirements[self._group].suffixes
        with self._lock:
            self._quiet_until = time.monotonic() + (0 if self._suffix else CONNECT_SECONDS)
            self._suffix = next(filter(self._store.is_in_own_pool, suffixes), suffixes[0])
            for name in list(self._chunks.records):
                self._chunks.remove(name)
            self._watch.enter_namespace(self._model.namespace.id, self._store.is_in_own_pool(self._suffix))

    def on_stored(self, request: Request, chunks: Mapping[int, ChunkKey]) -> None:
        """Announces a request's chunks, by number, which every rank has committed."""
        with self._lock:
            self._announce(request, {n: (chunks[n], self._store.tiers[0]) for n in sorted(chunks)}, {})

    def on_first_step(self, state: RequestState) -> None:
        """Announces a request's chunks as soon as its lookup has ended."""
        if not self._has_served:  # A router may connect only once the engine is healthy.
            self._has_served = True
            with self._lock:
                self._chunks.announce_all_again()
        if lookup := state.admission.lookup:
            self._looking_up.append((state, state.admission, lookup))
            self._announce_answered()

    def _announce_answered(self) -> None:
        started, self._looking_up = self._looking_up, []
        for state, admission, lookup in started:
            if lookup.answer:
                self._announce_found(state, admission, lookup)
            else:
                self._looking_up.append((state, admission, lookup))

    def _announce_found(self, state: RequestState, admission: AdmissionState, lookup: RequestLookup) -> None:
        """Announces what a lookup has found, and withdraws what it has not."""
        request, size = state.request, self._cache_groups.chunk_tokens
        with self._lock:
            if not ((answer := lookup.answer) and (found := answer.found)):
                return
            limit, records = state.options.save_limit, self._chunks.records
            names, most = lookup.all_chunk_keys, UNLIMITED if limit is None else limit // size
            if not names or names[0][NAMESPACE] != self._model.namespace.id:
                return
            chunks: dict[int, tuple[ChunkKey, str | None]] = {}
            nearest = found.tier_names[0]
            if found.head_stored and found.requirements[self._group].window is None:
                # vLLM's own cache has these. As for its blocks, only a full report repeats them.
                is_full = getattr(request, "kv_cache_report_mode", None) == "full"
                head = enumerate(names[: found.first])
                chunks = {n: (name, None) for n, name in head if is_full or name not in records}
            loaded = range(admission.local_tokens // size, admission.expected_computed_tokens // size)
            tiers = found.tiers[self._group].tolist()
            for number, (name, tier) in enumerate(
                zip(names[found.first :], tiers, strict=False), found.first
            ):
                if tier:
                    chunks[number] = name, nearest if number in loaded else found.tier_names[tier - 1]
                elif name in records and records[name].since < state.arrived:
                    self._chunks.remove(name)
            chunks = {number: each for number, each in chunks.items() if number < most}
            origins = answer.prefix.origins(names, {self._group: list(chunks)}) if answer.prefix else {}
            self._announce(request, chunks, origins.get(self._group, {}))

    def on_cleared(self) -> None:
        """Follows a reset of vLLM's own cache, at which routers forget all that the engine has announced."""
        with self._lock:
            self._chunks.announce_all_again(after_reset=True)
            if self._publish:  # vLLM would publish the reset with its next step, and so wipe out ours.
                self._publish([*self._manager.take_events(), *self._chunks.take_events(IDLE_TOKENS)])

    def take(self) -> list[KVCacheEvent]:
        """Returns the events that leave with this step."""
        self._announce_answered()
        with self._lock:
            self._quiet_until = time.monotonic() + IDLE_SECONDS
            return self._chunks.take_events(STEP_TOKENS) if self._chunks.has_events else []

    def close(self) -> None:
        """Gives the last chunks a moment to reach the node server, where the next engine finds them."""
        with self._lock:
            self._publish = None
        self._closed.set()
        wait([self._thread], timeout=1)

    def _announce(
        self,
        request: Request,
        chunks: Mapping[int, tuple[ChunkKey, str | None]],
        origins: Mapping[ChunkKey, ChunkOrigin],
    ) -> None:
        """Announces chunks by number, each with its key and its tier, if that is known."""
        size, records, names = self._cache_groups.chunk_tokens, self._chunks.records, []
        hashed_tokens = len(request.block_hashes) * self._cache_groups.hash_tokens
        for number, (name, tier) in chunks.items():
            if (number + 1) * size > hashed_tokens:
                break
            key, record = stored_keys([name], [self._suffix], origins)[0], records.get(name)
            # vLLM has other hashes for the same KV under another name of an adapter or an image.
            if record is None or record.last_hash != self._hash_at(request, (number + 1) * size):
                if (record := self._describe(request, number, key)) is None:
                    break
                self._chunks.add(name, record)
            if tier:
                record.key, record.tier = key, self._watch.kind_of(tier)
            names.append(name)
        for name in filter(records.__contains__, reversed(names)):
            records.move_to_end(name)
        self._chunks.announce(names, request.session_id)
        self._watch.report(names)

    def _describe(self, request: Request, number: int, key: bytes) -> ChunkRecord | None:
        groups, block, lora = self._cache_groups, self._block_tokens, request.lora_request
        start, end = number * groups.chunk_tokens, (number + 1) * groups.chunk_tokens
        ends, extra_keys, media = range(start + block, end + 1, block), [], 0
        for at in ends:
            keys, media = kv_cache_utils.generate_block_hash_extra_keys(request, at - block, at, media)
            extra_keys.append(keys)
        ahead = 0 if groups.hashes_ahead else groups.lookahead_tokens  # What vLLM's hashes cover.
        description = ChunkDescription(
            self._hash_at(request, start) if start else None,
            [self._hash_at(request, at) for at in ends],
            compat.token_ids(request, start, end).tolist(),
            compat.event_extra_keys(extra_keys),
            [compat.token_ids(request, at, at + ahead).tolist() for at in ends if ahead],
            lora.adapter_id if lora else None,
            lora.name if lora else None,
        )
        with suppress(UnicodeError):  # No event can carry a salt or a name that is not Unicode.
            encoded, is_private = msgspec.msgpack.encode(description), bool(lora or request.cache_salt)
            nearest = self._watch.kind_of(self._store.tiers[0])
            return ChunkRecord(key, description.hashes[-1], encoded, is_private, nearest)
        return None

    def _hash_at(self, request: Request, tokens: int) -> BlockHash:
        own = request.block_hashes[tokens // self._cache_groups.hash_tokens - 1]
        return kv_cache_utils.maybe_convert_block_hash(own)  # type: ignore[no-any-return]

    def _hash_style(self) -> object:
        """Returns all that decides an event's hashes beside the prompt, or None until vLLM has its seed."""
        if (seed := getattr(kv_cache_utils, "NONE_HASH", None)) is None:
            return None
        first = kv_cache_utils.maybe_convert_block_hash(seed)
        return first, compat.engine_generation(), self._cache_groups.hash_tokens, self._block_tokens

    def _run(self) -> None:
        pause, is_closed = IDLE_SECONDS, False
        while not is_closed:
            is_closed = self._closed.wait(pause)
            try:
                self._watch.poll()
                pause = BACKLOG_PAUSE_SECONDS if self._publish_if_idle() else IDLE_SECONDS
            except Exception:
                log.fault("kvpool could not bring its KV events up to date.", exc_info=True)

    def _publish_if_idle(self) -> bool:
        with self._lock:
            if not (self._publish and self._chunks.has_events and time.monotonic() >= self._quiet_until):
                return False
            if events := self._chunks.take_events(IDLE_TOKENS):
                self._publish(events)
            return True
