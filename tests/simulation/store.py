"""A store in a dict, with the faults of one across a network. The adapter above it is the real one."""

import math
from collections import Counter

from kvpool.backend import Backend, GetResult
from kvpool.errors import StoreError
from kvpool.keys import size_of
from kvpool.namespace.registry import TABLE
from kvpool.store import MEMORY_TIER

FAULTS = ("error", "late", "refused", "unreadable", "short", "flipped")
"""A late call is given up on, and then takes effect at some later time."""


class Pool:
    """What all clients of the store see."""

    def __init__(self, world):
        self._world = world
        self.objects = {}
        self.rates = {}
        """The chance of each fault, in each call that it can strike."""
        self.struck = Counter()
        self.down_until = 0.0
        self.calls = []
        """The name and the keys of each call for KV, in order."""
        self.rate = math.inf
        """The bytes that the link carries in a second, in each direction."""
        self.key_seconds = 0.0
        """How long a lookup takes for each key."""
        self.carried = Counter()
        """The bytes of KV that each kind of call has moved."""
        self.near = None
        """If a set, the store has two tiers, and these keys lie in memory on this side of the link."""
        self._link_free = Counter()

    @property
    def is_slow(self):
        return self.rate < math.inf

    def carry(self, name, keys):
        """Takes as long as the link needs for these objects, after the calls that came before."""
        if name == "put" and self.near is not None:
            self.near.update(keys)
        size = sum(size_of(key) for key in keys if key not in (self.near or ()) and not key.startswith(TABLE))
        self.carried[name] += size
        if size:
            self._link_free[name] = max(self._link_free[name], self._world.now) + size / self.rate
            self._world.sleep_until(self._link_free[name])

    @property
    def keys(self):
        """Those of the KV, without the engines' records."""
        return [key for key in self.objects if not key.startswith(TABLE)]

    def strikes(self, fault):
        if struck := fault in self.rates and self._world.random.random() < self.rates[fault]:
            self.struck[fault] += 1
        return struck

    def evict(self, keys):
        for key in keys:
            self.objects.pop(key, None)

    def damage(self, key):
        self.objects[key] = self.flipped(self.objects[key])

    def flipped(self, value):
        value, bit = bytearray(value), self._world.random.randrange(8 * len(value))
        value[bit // 8] ^= 1 << bit % 8
        return bytes(value)

    def restart(self, seconds):
        self.objects.clear()
        self.down_until = self._world.now + seconds


class SimulatedBackend(Backend):
    name = "simulated"
    world = None

    @classmethod
    def open(cls, client):
        store, near = super().open(client), cls.world.pool.near
        if near is not None:
            exists, store.tiers = store.exists, (MEMORY_TIER, cls.name)
            store.exists = lambda keys: bytes(
                found and 2 - (key in near) for key, found in zip(keys, exists(keys), strict=True)
            )
        return cls.world.audit.watch(store)

    def __init__(self, client):
        super().__init__(client)
        self._pool, self.batch_bytes = self.world.pool, self.world.batch_bytes

    def exists(self, keys):
        self._note("exists", keys)
        self.world.sleep_until(self.world.now + len(keys) * self._pool.key_seconds)
        return [key in self._pool.objects for key in keys]

    def put(self, keys, buffers):
        self._note("put", keys)
        self._pool.carry("put", keys)
        room = self.world.random.randrange(len(keys)) if self._pool.strikes("refused") else len(keys)
        for key, buffer in zip(keys[:room], buffers, strict=False):
            self._pool.objects.setdefault(key, bytes(buffer))
        return [index < room for index in range(len(keys))]

    def get(self, keys, buffers):
        self._note("get", keys)
        self._pool.carry("get", keys)
        pool, outcomes = self._pool, []
        victim = self.world.random.choice(keys)
        for key, buffer in zip(keys, buffers, strict=True):
            value = pool.objects.get(key)
            if value is None or (key is victim and pool.strikes("unreadable")):
                outcomes.append(GetResult.ABSENT if value is None else GetResult.FAILED)
                continue
            if key is victim and pool.strikes("short"):
                value = value[: self.world.random.randrange(len(value))]
            elif key is victim and pool.strikes("flipped"):
                value = pool.flipped(value)
            buffer[: len(value)] = value
            outcomes.append(GetResult.FILLED)
        return outcomes

    def remove(self, keys):
        self._pool.evict(keys)

    def _note(self, name, keys):
        if of_kv := [key for key in keys if not key.startswith(TABLE)]:
            self._pool.calls.append((name, of_kv))


class SimulatedSupervisor:
    """In place of `BackendSupervisor`: the seed, not a clock, decides which calls miss the deadline."""

    problem = "it is restarting"

    def __init__(self, backend):
        self._world = backend.world

    @property
    def up(self):
        return self._world.now >= self._world.pool.down_until

    def call(self, name, work, kind=None, on_failure=lambda: None, timeout=None):
        world = self._world
        world.audit.expect(world.in_task, f"An engine's own thread waited for the store's {name}.")
        if not self.up or world.pool.strikes("error"):
            on_failure()
        elif world.pool.strikes("late"):
            world.submit(None, lambda: (work(), on_failure()), delay=world.random.expovariate(20))
        else:
            return work()
        raise StoreError(f"The simulated store failed in {name}.")

    def close(self):
        pass
