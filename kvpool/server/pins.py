"""Keeps named sets of objects in memory, within a budget. Everything here runs on the event loop.

A pin names keys, whether or not memory has them yet. Each object is leased once, from its arrival until its
last pin ends, so pins that share a head pay for it once. A pin ends when one of its objects is removed.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Annotated, Any

import msgspec
import numpy as np

from kvpool.config import format_size
from kvpool.errors import KVPoolError
from kvpool.keys import KEY_BYTES, NAMESPACE, Key, size_of, sizes_of, split_keys, tenant_of
from kvpool.store import MISSING
from kvpool_native._index import Index

MAX_PINS = 2**14
MAX_PINNED_KEYS = 2**19
_CHECK_KEYS = 2**12
"""So many keys are checked in one step, which takes about a millisecond."""

PinId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
_Text = Annotated[str, msgspec.Meta(max_length=256)]


class JoinedKeys(msgspec.Struct):
    """The arguments of a call about some objects."""

    keys: bytes

    def __post_init__(self) -> None:
        if len(self.keys) % KEY_BYTES:
            raise ValueError(f"a key has {KEY_BYTES} bytes")


class PinnedPrompt(JoinedKeys):
    """A pin without a time limit, as a client asks for it and as it is kept on file."""

    id: PinId
    label: _Text = ""
    model: _Text = ""
    tokens: int = 0
    pinned_at: Annotated[float, msgspec.Meta(ge=0, le=2**34)] = 0


@dataclass(eq=False)
class _Pin:
    keys: list[Key]
    made_at: float
    """In seconds since 1970."""
    prompt: PinnedPrompt | None = None
    """None for a pin with a time limit."""
    expires_at: float = math.inf


class PinTable:
    """The pins of one server, and the leases on their objects."""

    def __init__(
        self, index: Index, budget: int, max_age: float | None, on_ended: Callable[[PinnedPrompt], object]
    ) -> None:
        """`on_ended` hears of each pinned prompt that ends, whatever the cause."""
        self._index, self.budget, self._on_ended = index, budget, on_ended
        self._max_age = max_age
        self._prompts: dict[str, _Pin] = {}
        self._timed: dict[str, _Pin] = {}
        self._over_budget: dict[str, _Pin] = {}
        """Pins from before a restart, for which a smaller budget has no room. They hold nothing."""
        self._users: Counter[Key] = Counter()
        self._tickets: dict[Key, bytes] = {}
        self.pinned_bytes = self.held_bytes = 0
        self._checks: Iterator[list[Key]] = iter(())
        self._is_closed = False

    @property
    def pinned_objects(self) -> int:
        return len(self._users)

    def pin(self, prompt: PinnedPrompt) -> None:
        """Adds or replaces a pin, if need be at the cost of those with a time limit. Raises if it cannot."""
        pin = _Pin(_distinct(prompt.keys), prompt.pinned_at, prompt)
        self.check(pin.keys)
        old = self._prompts.get(prompt.id)
        if not self._has_room(pin, [old] if old else []):
            self._make_room(pin, [old] if old else [])
        self._over_budget.pop(prompt.id, None)
        self._put(self._prompts, prompt.id, pin)

    def restore(self, prompt: PinnedPrompt) -> bool:
        """Takes back a pin from before a restart. Returns False if it must wait for room in the budget."""
        self._over_budget[prompt.id] = _Pin(_distinct(prompt.keys), prompt.pinned_at, prompt)
        return self._admit(prompt.id)

    def unpin(self, name: str) -> bool:
        if pin := self._over_budget.pop(name, None) or self._pop(self._prompts, name):
            assert pin.prompt is not None
            self._on_ended(pin.prompt)
            for waiting in list(self._over_budget):
                self._admit(waiting)
        return bool(pin)

    def retain(self, name: str, keys: bytes, seconds: float) -> int:
        """Pins for a time as many leading objects as the budget has room for, and returns how many.

        A name that is in use keeps its objects too, and the later of the two times.
        """
        self.check(wanted := _distinct(keys))
        costs = accumulate(0 if key in self._users else size_of(key) for key in wanted)
        room = self.budget - self.pinned_bytes
        fitting = wanted[: min(sum(cost <= room for cost in costs), MAX_PINNED_KEYS - len(self._users))]
        if not fitting or (name not in self._timed and len(self._timed) >= MAX_PINS):
            return 0
        old = self._timed.get(name) or _Pin([], time.time(), expires_at=0)
        end = max(old.expires_at, time.monotonic() + seconds)
        self._put(self._timed, name, _Pin(list(dict.fromkeys(old.keys + fitting)), old.made_at, None, end))
        return len(fitting)

    def release(self, name: str) -> bool:
        return bool(self._pop(self._timed, name))

    def drop(self, whose: bytes, before: float = math.inf) -> None:
        """Ends the pins that were made before a time, of a namespace, of a tenant, or with b"" of anyone."""

        def is_theirs(key: Key) -> bool:
            return not whose or whose in (key[NAMESPACE], tenant_of(key))

        self._end_where(lambda pin: pin.made_at < before and any(map(is_theirs, pin.keys)))

    def tick(self) -> None:
        """Ends the pins whose time is up, and checks the next few objects."""
        now = time.monotonic()
        for name in [name for name, pin in self._timed.items() if now >= pin.expires_at]:
            self.release(name)
        if self._max_age:  # Its objects may have expired while no server held them.
            self.drop(b"", before=time.time() - self._max_age)
        if not (keys := next(self._checks, None)):
            self._checks = _in_steps(list(self._users))
            keys = next(self._checks, [])
        self.check(keys)

    def check(self, keys: Sequence[Key]) -> None:
        """Leases those of these objects that are pinned and have arrived.

        It also finds those that were removed. Their memory stays out of use for as long as it is leased.
        """
        keys = [key for key in dict.fromkeys(keys) if key in self._users]
        if self._is_closed or not keys:
            return
        offsets, ticket = self._index.acquire(b"".join(keys), is_use=False)
        is_present = (np.frombuffer(offsets, np.int64) != MISSING).tolist()
        present = list(compress(keys, is_present))
        step = len(ticket) // max(len(present), 1)
        fresh = {key: ticket[at * step : (at + 1) * step] for at, key in enumerate(present)}
        gone = {key for key in keys if key in self._tickets and self._tickets[key] != fresh.get(key)}
        self._let_go(keys)
        self._tickets |= fresh
        self.held_bytes += _total(present)
        if gone:
            self._end_where(lambda pin: not gone.isdisjoint(pin.keys))

    def close(self) -> None:
        """Ends every lease and no pin, since another cache may take over the index and the pins on file."""
        self._let_go(list(self._tickets))
        self._is_closed = True

    @property
    def over_budget(self) -> int:
        """How many pins hold nothing, for lack of room in the budget."""
        return len(self._over_budget)

    def has_any(self, keys: Sequence[Key]) -> bool:
        return not self._users.keys().isdisjoint(keys)

    def all_keys(self) -> list[Key]:
        """Returns the keys of the pinned prompts, heads first."""
        return list(dict.fromkeys(key for pin in self._prompts.values() for key in pin.keys))

    def prompts(self) -> list[PinnedPrompt]:
        return [pin.prompt for pin in self._prompts.values() if pin.prompt]

    def usage(self) -> dict[str, int]:
        return {"budget": self.budget, "pinned_bytes": self.pinned_bytes, "retained": len(self._timed)}

    def names(self) -> list[str]:
        return [*self._prompts, *self._over_budget]

    def describe(self, name: str) -> dict[str, Any] | None:
        """Returns a pinned prompt as JSON data, or None if there is none of that name."""
        if not ((pin := self._prompts.get(name) or self._over_budget.get(name)) and (prompt := pin.prompt)):
            return None
        tenant = tenant_of(pin.keys[0]) if pin.keys else None
        return {
            "id": prompt.id,
            "label": prompt.label,
            "model": prompt.model,
            "tenant": tenant.hex() if tenant and any(tenant) else None,
            "tokens": prompt.tokens,
            "pinned_at": prompt.pinned_at,
            "bytes": _total(pin.keys),
            "bytes_in_memory": _total(list(compress(pin.keys, self._index.peek(b"".join(pin.keys))))),
            "over_budget": name in self._over_budget,
        }

    def _bytes_with(self, pin: _Pin, ending: Sequence[_Pin]) -> int:
        """Returns what would be pinned with this pin, and without those."""
        leaving = Counter(key for each in ending for key in each.keys)
        freed = {key for key, count in leaving.items() if count == self._users[key]}
        added = [key for key in pin.keys if key not in self._users or key in freed]
        return self.pinned_bytes - _total(list(freed)) + _total(added)

    def _has_room(self, pin: _Pin, ending: Sequence[_Pin]) -> bool:
        keys = len(self._users) + sum(key not in self._users for key in pin.keys)
        if keys > MAX_PINNED_KEYS or (len(self._prompts) >= MAX_PINS and not ending):
            raise KVPoolError(
                f"The node server takes at most {MAX_PINS:,} pins, with {MAX_PINNED_KEYS:,} objects in all."
            )
        return self._bytes_with(pin, ending) <= self.budget

    def _make_room(self, pin: _Pin, ending: Sequence[_Pin]) -> None:
        if (needed := self._bytes_with(pin, [*ending, *self._timed.values()])) > self.budget:
            raise KVPoolError(
                f"The pin was refused: it takes {format_size(_total(pin.keys))}, and all pins would take "
                f"{format_size(needed)} of a budget of {format_size(self.budget)}. Unpin a prompt "
                "(`kvpool pin --list` shows them), or raise local.pin_memory."
            )
        while self._bytes_with(pin, ending) > self.budget:
            self.release(next(iter(self._timed)))

    def _admit(self, name: str) -> bool:
        if fits := self._bytes_with(self._over_budget[name], []) <= self.budget:
            self._put(self._prompts, name, self._over_budget.pop(name))
        return fits

    def _put(self, table: dict[str, _Pin], name: str, pin: _Pin) -> None:
        new = [key for key in pin.keys if key not in self._users]
        self.pinned_bytes += _total(new)
        self._users.update(pin.keys)
        self._pop(table, name)
        table[name] = pin
        self.check(new)

    def _pop(self, table: dict[str, _Pin], name: str) -> _Pin | None:
        if pin := table.pop(name, None):
            self._users.subtract(pin.keys)
            unused = [key for key in pin.keys if not self._users[key]]
            for key in unused:
                del self._users[key]
            self.pinned_bytes -= _total(unused)
            self._let_go(unused)
        return pin

    def _let_go(self, keys: Sequence[Key]) -> None:
        held = [key for key in keys if key in self._tickets]
        self._index.release(b"".join(map(self._tickets.pop, held)))
        self.held_bytes -= _total(held)

    def _end_where(self, is_ended: Callable[[_Pin], bool]) -> None:
        for table in self._timed, self._over_budget, self._prompts:
            for name in [name for name, pin in table.items() if is_ended(pin)]:
                (self.release if table is self._timed else self.unpin)(name)


def _distinct(keys: bytes) -> list[Key]:
    return list(dict.fromkeys(split_keys(keys)))


def _total(keys: Sequence[Key]) -> int:
    return int(sizes_of(keys).sum())


def _in_steps(keys: list[Key]) -> Iterator[list[Key]]:
    return (keys[at : at + _CHECK_KEYS] for at in range(0, len(keys), _CHECK_KEYS))
