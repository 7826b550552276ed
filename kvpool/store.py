"""The Store interface: where objects live.

A store leases out host memory. To write: `reserve`, fill, `commit`. To read: `acquire`, read, `release`. Only
our own copy touches the KV cache, so a store that answers late can never write into a page that was reused.

Most stores implement the smaller `kvpool.backend.Backend` instead, and `RemoteStore` manages the leases.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from inspect import getattr_static
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from kvpool import config
from kvpool.config import Settings, SettingsSection
from kvpool.config.key_file import read_secrets
from kvpool.errors import ConfigError, UnsupportedError
from kvpool.keys import Key, size_of
from kvpool.utils import plugins
from kvpool.utils.stats import StatsRecorder

MISSING = -1
"""In `Lease.offsets`: nothing to read (`acquire`), or no room to write (`reserve`)."""
PRESENT = -2
"""In `Lease.offsets` after `reserve`: the store has the object already, or someone is writing it."""
DECLINED = -3
"""In `Lease.offsets` after `reserve`: the node server has a better use for the room. That is no fault."""


class Arena:
    """A range of host memory in which a store's leases lie. Objects in it start on 64-byte boundaries."""

    def __init__(self, memory: NDArray[np.uint8], is_transient: bool = False) -> None:
        self.memory = memory
        self.is_transient = is_transient
        """It serves one lease, and so is not worth pinning."""
        self.address: int = memory.ctypes.data
        self._on_close: list[Callable[[], None]] = []

    def on_close(self, callback: Callable[[], None]) -> None:
        """Registers a callback that runs before the memory is unmapped, so that a device can unpin it."""
        self._on_close.append(callback)

    def close(self) -> None:
        """Runs the callbacks and drops the memory, which is unmapped with its last view.

        The store calls this once no lease is left.
        """
        while self._on_close:
            self._on_close.pop()()
        self.memory = np.empty(0, np.uint8)


@dataclass(eq=False)
class Lease:
    """Host memory for some objects: room to write them, or their bytes to read.

    Until the lease ends, nobody else changes this memory, whatever becomes of the store or its server.
    """

    keys: Sequence[Key]
    arena: Arena
    offsets: NDArray[np.int64]
    """Per key, where the object starts in the arena, or `MISSING`, `PRESENT` or `DECLINED`."""

    @property
    def complete(self) -> bool:
        """Whether no key is `MISSING`."""
        return not (self.offsets == MISSING).any()

    def view(self, index: int) -> NDArray[np.uint8]:
        """Returns the memory of the object at `index`, without copying it."""
        start = int(self.offsets[index])
        if start < 0:
            raise KeyError(f"The lease has no memory for key {self.keys[index].hex()}.")
        return self.arena.memory[start : start + size_of(self.keys[index])]


class Role(Enum):
    """What kind of process opens a store."""

    LOOKUP = "lookup"
    """An engine's scheduler: it moves only small records, and lends no memory to a cluster."""
    WORKER = "worker"
    """An engine's rank, or the node server: it moves KV, and lends memory if the settings say so."""
    TOOL = "tool"
    """A command: it may move KV, but lends no memory, since it is about to exit."""


@dataclass(frozen=True)
class NodeMemory:
    """A node server's arena, which its tiers may read into and write from."""

    memory: NDArray[np.uint8]
    """The mapping of the whole file."""
    descriptor: int


@dataclass(frozen=True)
class StoreContext:
    """The settings and the caller's details that `Store.open` receives: role, device, ranks and metrics."""

    settings: Settings
    role: Role = Role.TOOL
    stats: StatsRecorder = field(default_factory=StatsRecorder)
    hold_bytes: int = 0
    """How many prefetched bytes the caller may keep leased, besides the leases of transfers under way."""
    device: str = "cpu"
    """The torch device of the caller's KV cache, such as `npu:3`."""
    ranks: int = 1
    """How many workers the caller's engine has."""
    replicas: int = 1
    """How many of those workers load the same objects as this one."""
    start_server: bool = True
    """False for a command that only looks, and so must not start a node server."""
    node_memory: NodeMemory | None = None
    """Set where the caller is a node server, whose one client of a tier serves every rank of the node."""
    may_shrink: bool = True
    """False for a node server that must keep what its tier holds, even beyond its settings' capacity."""
    engine: str = ""
    engine_cache_bytes: int = 0
    """An id of the caller's engine, and the size of that engine's own cache on this host."""
    leads_ranks: bool = False
    """Set for one rank of an engine whose scheduler has no client. It keeps the store to `max_age`."""


@dataclass(frozen=True)
class StoreInfo:
    """A store's description of itself, for the start-up log and the commands."""

    description: str
    """One line for a log, with no secret in it."""
    capacity: int | None = None
    """The store's size in bytes, where it is known."""
    place: str | None = None
    """For a store that not every host sees: an id that is equal for clients who see the same objects."""
    warnings: tuple[str, ...] = ()


class Medium(Enum):
    """Where a store keeps its bytes, as far as an engine's metrics and events tell that apart."""

    MEMORY = "memory"
    DISK = "disk"
    NETWORK = "network"


MEMORY_TIER = "memory"
"""In `Store.tiers`: this machine's own memory. Any other tier is named after the store that keeps it."""


@dataclass(frozen=True)
class StoreCapabilities:
    """What a store declares of itself. It is known from the settings alone, before the store is opened."""

    direct: bool = False
    """The store moves KV pages itself, and so opens as a `DirectStore`."""
    medium: Medium = Medium.NETWORK
    remedy: str = ""
    """What `kvpool doctor` tells the user to check when the store does not answer."""
    leases_in_place: bool = False
    """A lease on an object in the nearest tier takes no further memory, so prefetches need no budget."""
    lookup_seconds: float = 0.0
    """How long a lookup may take while the store is healthy. An unset `tier_wait` is no shorter."""
    directory: str | None = None
    """A directory that lasts as long as the store's objects, in which a node server may keep its pins."""


class Store(ABC):
    """A client of one store.

    Any thread may call any method. Opening succeeds while the store is down, and the client finds it again
    unaided. A call that takes keys raises `StoreError` once it has made no progress for about
    `settings.timeout`. The keys of one call are distinct, and come in prompt order.
    """

    Settings: ClassVar[type[SettingsSection]] = SettingsSection
    """The model of this store's section in the YAML."""

    tiers: Sequence[str]
    """Names of the places where `exists` can find an object, nearest first."""
    batch_bytes: int
    """The size of a lease, in bytes, that transfers fastest."""
    loan_bytes: int
    """How many bytes a client can count on having leased at once for transfers, in each direction."""
    concurrency: int = 4
    """How many transfers it is worth running at once, in both directions together."""
    can_encrypt: ClassVar[bool] = False
    """Whether it honours `encryption`. With that setting, any other store is refused."""
    keeps_max_age: ClassVar[bool] = False
    """The same for `max_age`."""
    opened_with: config.Settings
    """The pool's settings. `open_store` sets this, and a store need not."""

    @classmethod  # noqa: B027
    def check(cls, settings: config.Settings) -> None:
        """Raises `ConfigError` for settings that can never work, and opens nothing."""

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        """Returns what the store declares of itself, and opens nothing."""
        return StoreCapabilities(
            direct=issubclass(cls, DirectStore) or chooses_direct_in_open(cls, Store, settings)
        )

    @classmethod
    def open(cls, client: StoreContext) -> Self:
        """Returns a client of the store. By default it passes the context to the constructor."""
        return cls(client)  # type: ignore[call-arg]

    @abstractmethod
    def exists(self, keys: Sequence[Key]) -> bytes:
        """Returns a byte for each key: 0 if it is absent, else 1 plus the index of its tier in `tiers`.

        Nothing is pinned, so the object may be gone by the time it is read.
        """

    @abstractmethod
    def reserve(self, keys: Sequence[Key]) -> Lease:
        """Leases room for the objects that the store lacks."""

    @abstractmethod
    def commit(self, loan: Lease) -> None:
        """Publishes a filled reservation. The lease ends even if this raises."""

    @abstractmethod
    def acquire(self, keys: Sequence[Key]) -> Lease:
        """Leases the verified bytes of the objects that the store has."""

    @abstractmethod
    def release(self, loan: Lease) -> None:
        """Ends a lease; a reservation is discarded. Never raises, and does nothing if the lease has ended."""

    @abstractmethod
    def remove(self, keys: Sequence[Key]) -> None:
        """Removes these objects. An absent key is no error."""

    @abstractmethod
    def clear(self, namespace: bytes) -> int:
        """Removes a namespace from every tier, and returns how many objects went. It may take long."""

    @abstractmethod
    def info(self) -> StoreInfo:
        """Returns the store's description, even while the store is down."""

    @abstractmethod
    def close(self) -> None:
        """Closes the client within a bounded time. Repeating it does no harm."""

    @property
    def moves_objects(self) -> bool:
        """False for a client that can only look keys up, as a scheduler's on an Ascend link."""
        return True

    def clear_tenant(self, tenant: bytes) -> int:
        """Removes every object whose `keys.tenant_of` is `tenant`, and returns how many went."""
        raise UnsupportedError("This store cannot remove a tenant.")

    def list_keys(self, namespace: bytes) -> bytes:
        """Returns the joined keys of a namespace's objects, in any order. It may take long."""
        raise UnsupportedError("This store cannot list its keys.")

    def clear_all(self) -> int:
        """Removes every object but the pool's own records, and returns how many went."""
        raise UnsupportedError("This store cannot remove everything.")

    def status(self) -> dict[str, Any]:
        """Returns the store's use, hits and clients as JSON data, as far as it can tell."""
        return {}

    def call(self, name: str, arguments: Any = None) -> Any:
        """Asks a node server for something that is not on the data path, and returns its answer.

        The arguments are a mapping or a msgspec structure, and the answer is plain data. The call lasts for
        as long as the server works on it. Any other store, and an older server, raises `UnsupportedError`.
        """
        raise UnsupportedError(
            "Only a node server can do that, and these settings use none. Set `backend: local`."
        )

    def promote_ahead(self, hit: str, keys: Sequence[Key]) -> None:  # noqa: B027
        """Starts to bring these objects to the nearest tier, since a waiting request will load them.

        `hit` names them for this client, and a later call with that name replaces them. With no keys it
        withdraws them. This is only a hint, so it waits for no tier and never raises.
        """

    def expect_handover(self) -> None:  # noqa: B027
        """Tells the eviction policy that a reader counts on the coming saves, whichever client makes them.

        A node server passes that on to its tiers, and a backend with this client's next write. This is only a
        hint, so it waits for no tier and never raises.
        """

    def arena(self) -> Arena | None:
        """Returns the memory that leases come from now, so that a device can pin it before the first one."""
        return None

    def take_removed(self) -> list[Key]:
        """Returns a key of each chunk that left the store since the last call, where the store can tell."""
        return []


class DirectStore(Store):
    """A store that moves KV pages itself, straight from and to the device: `transfer: direct`.

    An object is a list of pieces. `addresses[i, j]` is where piece `j` of key `i` lies and `sizes[j]` is its
    length. Neither call returns or raises while the store can still touch those addresses.
    """

    @abstractmethod
    def register(self, spans: Sequence[tuple[int, int]]) -> None:
        """Registers these allocations, each an address and a length, in place of all earlier ones."""

    @abstractmethod
    def put_pages(self, keys: Sequence[Key], addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> int:
        """Stores the objects that the store lacks, and returns how many those were."""

    @abstractmethod
    def get_pages(self, keys: Sequence[Key], addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        """Fills every piece or raises `StoreError`. A piece with address 0 is thrown away."""


def chooses_direct_in_open(plugin: type, base: type, settings: Settings) -> bool:
    """Returns whether a plug-in that declares no capabilities is expected to open as a `DirectStore`.

    Release 0.1.0 had no capabilities: a plug-in's own `open` returned a `DirectStore` if its section had
    `transfer: direct`. With the `open` of `base` it cannot do that, so there the key means something else.
    """
    return (
        getattr_static(plugin, "open") is not getattr_static(base, "open")
        and plugins.load("stores", settings.backend) is plugin
        and getattr(settings.section(settings.backend), "transfer", None) == "direct"
    )


def check_store(settings: Settings, name: str | None = None) -> None:
    """Raises `ConfigError` if the store called `name` can never work with these settings."""
    plugins.load("stores", name or settings.backend).check(settings)
    if settings.encryption.key_file and (declared := capabilities_of(settings, name)).medium != Medium.MEMORY:
        if declared.direct:
            raise _cannot_encrypt(name or settings.backend)
        read_secrets(settings.encryption.key_file)


def _cannot_encrypt(name: str) -> ConfigError:
    return ConfigError(
        f"encryption.key_file is set, but the {name} store would write plain text. Only a backend whose "
        "objects pass through host memory is encrypted, which rules out `transfer: direct`."
    )


def capabilities_of(settings: Settings, name: str | None = None) -> StoreCapabilities:
    """Returns what the store called `name` declares; by default, the configured backend."""
    declared: StoreCapabilities = plugins.load("stores", name or settings.backend).capabilities(settings)
    return declared


def medium_of(settings: Settings, tier: str) -> Medium:
    """Returns the medium of one of `Store.tiers`. A node server's tier may not be installed here."""
    if tier == MEMORY_TIER:
        return Medium.MEMORY
    return capabilities_of(settings, tier).medium if tier in plugins.installed("stores") else Medium.NETWORK


def has_distant_tier(settings: Settings, tiers: Sequence[str]) -> bool:
    """Returns whether any of `Store.tiers` declares that its lookups take long."""
    known = (tier for tier in tiers if tier in plugins.installed("stores"))
    return any(capabilities_of(settings, tier).lookup_seconds for tier in known)


@contextmanager
def reading(store: Store, keys: Sequence[Key]) -> Iterator[Lease]:
    """Leases the objects that the store has, for the length of the block.

    This and the helpers below are functions, so that they cannot clash with a method of a plug-in's `Store`.
    """
    lease = store.acquire(keys)
    try:
        yield lease
    finally:
        store.release(lease)


@contextmanager
def writing(store: Store, keys: Sequence[Key]) -> Iterator[Lease]:
    """Leases room for the objects that the store lacks, and commits them unless the block raises."""
    lease = store.reserve(keys)
    try:
        yield lease
        store.commit(lease)
    finally:
        store.release(lease)


def get_bytes(store: Store, keys: Sequence[Key]) -> dict[Key, bytes]:
    """Returns copies of those of these objects that the store has."""
    with reading(store, keys) as lease:
        return {key: lease.view(i).tobytes() for i, key in enumerate(keys) if lease.offsets[i] >= 0}


def put_bytes(store: Store, key: Key, data: bytes) -> bool:
    """Stores one object unless the store has it already. Returns False if there was no room."""
    with writing(store, [key]) as lease:
        if lease.offsets[0] >= 0:
            lease.view(0).data[:] = data
        return lease.complete


def open_store(client: StoreContext, name: str | None = None) -> Store:
    """Opens the store called `name`; by default, the configured backend."""
    store: Store = plugins.load("stores", name or client.settings.backend).open(client)
    if client.settings.encryption.key_file and (isinstance(store, DirectStore) or not store.can_encrypt):
        store.close()
        raise _cannot_encrypt(name or client.settings.backend)
    if client.settings.max_age and not store.keeps_max_age:
        store.close()
        raise ConfigError(
            f"max_age is set, but the {name or client.settings.backend} store cannot tell how old its "
            "objects are. Use another store, or leave max_age out."
        )
    store.opened_with = client.settings
    return store


# The names of release 0.1.0.
Loan = Lease
Client = StoreContext
Section = SettingsSection
Stats = StatsRecorder
