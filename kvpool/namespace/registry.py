"""Records each engine's namespace in the pool, for its peers to find and for `kvpool explain` to compare.

No store lists its keys, so the records lie in a table of well-known keys, all of one size. A namespace takes
the first free one of a few slots that its facts choose, or else the one written longest ago. Nothing
is locked: an engine that loses a race for a slot finds that out when it reads back, and takes another.

A new record of format 2 also leaves a mark under the first free one of its family's arrival keys. So an
engine learns of a new peer by asking for one key, and need not read the table with each request.

One thread calls `NamespacePublisher.refresh`, and one task at a time does the rest on another. Where the
scheduler's client cannot move objects, the namespace goes with a step to a rank, which publishes it.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Annotated

import msgspec

from kvpool.backend import hide_secrets
from kvpool.errors import StoreError
from kvpool.keys import KEY_FORMAT, Key, make_chunk_key, make_shard_suffix
from kvpool.keys import TABLE as TABLE
from kvpool.namespace.diff import differences
from kvpool.namespace.namespace import Digest, Namespace, SharingTerms, digest, family_facts
from kvpool.store import Store, get_bytes, put_bytes, writing
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import Task, completed, run_in_thread

log = RateLimitedLogger(__name__)

SLOTS = 128
CHOICES = 8
RECORD_BYTES = 4096
KEYS = [make_chunk_key(TABLE, bytes([1, slot])) + make_shard_suffix(RECORD_BYTES) for slot in range(SLOTS)]

ARRIVALS = 32
"""Once a family has had so many, a new peer is found only by the next `CHECK_SECONDS`."""

CHECK_SECONDS = 10.0
"""How often a busy engine reads its record, which also keeps it from eviction."""
REWRITE_SECONDS = 600.0

_Text = Annotated[str, msgspec.Meta(max_length=200)]
_Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{24}\Z")]


class NamespaceRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A namespace as the table stores it, with its texts shortened to fit one slot."""

    id: _Id
    """The namespace's id. Private namespaces can share a record, which then has its last writer's id."""
    model: _Text
    facts: dict[_Text, _Text]
    written: Annotated[int, msgspec.Meta(ge=0, lt=2**34)]
    """Seconds since the epoch."""
    sharing: SharingTerms | None = None
    """None in format 1, for a private namespace, and where the layout is too long for a slot."""
    previous: _Id | None = None
    """The id of its last writer's namespace in format 1."""
    plain_model: Digest | None = None

    @classmethod
    def of(cls, namespace: Namespace) -> "NamespaceRecord":
        """Returns a namespace's record.

        Private namespaces that differ only in their nonce get equal facts, and so share one slot.
        """
        facts = namespace.facts_without_nonce
        model = namespace.model
        if "://" in model:
            model = hide_secrets(model.partition("?")[0])
        terms = None if "private" in facts else namespace.sharing
        previous = namespace.previous.namespace.id.hex() if namespace.previous else None
        for sharing, limit in product((terms, None), (200, 64, 16)):
            shown = {name: _shorten(value, limit) for name, value in facts.items()}
            name, plain = _shorten(model, limit), namespace.plain_model if sharing else None
            record = cls(namespace.id.hex(), name, shown, int(time.time()), sharing, previous, plain)
            if len(msgspec.json.encode(record)) <= RECORD_BYTES:
                break
        return record

    @classmethod
    def parse(cls, data: bytes) -> "NamespaceRecord | None":
        """Returns the record in `data`, or None if it is malformed or has texts that are unsafe to print.

        Any client can write the table, so its content is not trusted.
        """
        try:
            record = msgspec.json.decode(data, type=cls)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        texts = [record.model, *record.facts, *record.facts.values()]
        return record if all(map(str.isprintable, texts)) else None

    @property
    def keys(self) -> list[Key]:
        """The keys of the slots that this record may take."""
        first = int(digest(self.facts), 16)
        return [KEYS[(first + step) % SLOTS] for step in range(CHOICES)]

    @property
    def key_format(self) -> int:
        return KEY_FORMAT if "layers" in self.facts else 1

    @property
    def kind(self) -> str:
        """What the namespace stores. Namespaces of two kinds never share, whatever their settings."""
        is_kv = self.key_format == KEY_FORMAT or "hash_algorithm" in self.facts
        return "KV" if is_kv else self.facts.get("content", "Python API")

    def is_same_plain_model(self, other: "NamespaceRecord") -> bool:
        """Returns whether one is vLLM's and the other SGLang's, for one checkpoint just as its files say."""
        is_other_engine = self.facts.get("engine") != other.facts.get("engine")
        return is_other_engine and self.plain_model is not None and self.plain_model == other.plain_model

    def is_near_match(self, other: "NamespaceRecord") -> bool:
        """Returns whether the two have the same model and tag, yet are of different families."""
        ours, theirs = family_facts(self.facts), family_facts(other.facts)
        if ours == theirs or self.key_format != other.key_format or self.is_same_plain_model(other):
            return False
        if any("private" in each.facts or each.kind != "KV" for each in (self, other)):
            return False
        same_model = self.model == other.model or ours.get("weights") == theirs.get("weights")
        return same_model and ours.get("tag") == theirs.get("tag")


def _shorten(text: str, limit: int) -> str:
    """Returns `text` as at most `limit` printable characters. Texts that differ still do."""
    plain = text if text.isprintable() else ascii(text)
    return plain if len(plain) <= limit else f"{plain[: limit - 11]}...{digest(text)[:8]}"


def read_slots(store: Store, keys: Sequence[Key] = KEYS) -> dict[Key, NamespaceRecord | None]:
    """Returns the slots in use among `keys`. A slot that holds no valid record maps to None."""
    slots, step = {}, max(store.batch_bytes // (2 * RECORD_BYTES), 1)
    for start in range(0, len(keys), step):
        for key, data in get_bytes(store, keys[start : start + step]).items():
            slots[key] = NamespaceRecord.parse(data)
    return slots


def read_records(store: Store) -> list[NamespaceRecord]:
    """Returns the record of every namespace in the table, the latest first."""
    found = sorted(filter(None, read_slots(store).values()), key=lambda record: record.written)
    return list({record.id: record for record in found}.values())[::-1]


def arrival_keys(family: str) -> list[Key]:
    name = bytes.fromhex(family)
    return [
        make_chunk_key(TABLE, bytes([2, number]) + name) + make_shard_suffix(1) for number in range(ARRIVALS)
    ]


def next_arrival(store: Store, family: str) -> Key | None:
    """Returns the key under which the family's next new namespace will leave its mark."""
    keys = arrival_keys(family)
    return keys[free] if (free := store.exists(keys).find(0)) >= 0 else None


def write_record(store: Store, record: NamespaceRecord) -> bool:
    """Makes sure that the table has a recent record of these facts. Returns False if it took none."""
    keys, is_new = record.keys, False
    for _ in keys:
        slots = read_slots(store, keys)
        own = {key: found for key, found in slots.items() if found and found.facts == record.facts}
        written = {key: found.written if found else 0 for key, found in slots.items()}
        # Not every writer of a namespace knows its plain model, so a record keeps the one that it has.
        known = next((found.plain_model for found in own.values() if found.plain_model), None)
        record = msgspec.structs.replace(record, plain_model=record.plain_model or known)
        is_known = bool(own) and record.plain_model == known
        if is_known and any(written[key] > record.written - REWRITE_SECONDS for key in own):
            if is_new and record.sharing:
                _mark_arrival(store, record)
            return True
        is_new = not is_known
        key = next(iter(own)) if own else min(keys, key=lambda key: written.get(key, -1))
        if key in slots:
            store.remove([key])
        with writing(store, [key]) as lease:
            if not lease.complete:
                return False
            if lease.offsets[0] >= 0:
                lease.view(0).data[:] = msgspec.json.encode(record).ljust(RECORD_BYTES)
            else:
                time.sleep(0.01)  # Another engine is writing this slot.
    return False


def _mark_arrival(store: Store, record: NamespaceRecord) -> None:
    """Leaves a mark for the record's own family, and then for each other one that has peers of it."""

    def mark(records: Iterable[NamespaceRecord]) -> None:
        for family in {each.sharing.family for each in records if each.sharing}:
            if arrival := next_arrival(store, family):
                put_bytes(store, arrival, b"!")

    mark([record])
    if record.plain_model:
        mark(filter(record.is_same_plain_model, read_records(store)))


def remove_record(store: Store, namespace: str) -> None:
    if keys := [key for key, found in read_slots(store).items() if found and found.id == namespace]:
        store.remove(keys)


class NamespacePublisher:
    """Keeps one engine's record in the table, through evictions and restarts of the store."""

    def __init__(
        self,
        store: Store,
        submit: Callable[[Task], Future[object]] | None = None,
        on_renewed: Callable[[Namespace], None] | None = None,
    ) -> None:
        """`submit` runs the calls to the store, by default each on a thread of its own.

        `on_renewed` runs there too, after each renewal.
        """
        self._on_renewed = on_renewed
        self._store, self._submit = store, submit or partial(run_in_thread, name="record")
        self._namespace: Namespace | None = None
        self._for_a_rank: Namespace | None = None
        self._due = 0.0
        self._renewal: Future[object] = completed(None)
        self._compared = False

    def refresh(self, namespace: Namespace | None, now: float) -> None:
        """Renews the record in the background if that is due.

        The engine calls this for each request, so an idle one leaves the store alone and starts no node
        server.
        """
        if namespace and self._renewal.done() and (namespace is not self._namespace or now >= self._due):
            self._namespace, self._due = namespace, now + CHECK_SECONDS
            if self._store.moves_objects:
                self._renewal = self._submit(partial(self._renew, namespace))
            else:
                self._for_a_rank = namespace

    def take_for_a_rank(self) -> Namespace | None:
        """Returns the namespace whose record is due, if this client cannot write it."""
        namespace, self._for_a_rank = self._for_a_rank, None
        return namespace

    def _renew(self, namespace: Namespace) -> None:
        with suppress(StoreError):  # Lookups report a store that is down.
            record = NamespaceRecord.of(namespace)
            # It writes first, so that of two engines that start together at least one sees the other.
            write_record(self._store, record)
            if self._on_renewed:
                self._on_renewed(namespace)
            if not self._compared:
                _log_near_match(record, read_records(self._store))
                self._compared = True


def _log_near_match(own: NamespaceRecord, records: Sequence[NamespaceRecord]) -> None:
    near_matches = {
        other.id: differences(family_facts(own.facts), family_facts(other.facts))
        for other in records
        if own.is_near_match(other)
    }
    if near_matches:
        nearest = min(near_matches, key=lambda other: len(near_matches[other]))
        log.warning(
            "kvpool cannot share KV with namespace %s, another engine's of the same model in this pool. %s "
            "`kvpool explain` lists them all.",
            nearest,
            " ".join(
                f"{d.fact} is {d.ours} here and {d.theirs} there. {d.remedy}" for d in near_matches[nearest]
            ),
        )
