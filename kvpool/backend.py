"""The Backend interface: the four calls that a key-value store needs to hold a pool.

An adapter, `kvpool.remote.RemoteStore`, adds the rest: staging memory, a header with the key and a checksum
in each object, deadlines, a circuit breaker and reconnection. So a backend may block, raise anything, and
return whatever bytes it finds.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainSerializer

from kvpool import config
from kvpool.config import SettingsSection
from kvpool.errors import ConfigError, UnsupportedError
from kvpool.keys import AFTER_NAMESPACE, FORMAT_VERSION, NAMESPACE, Key
from kvpool.store import Role, Store, StoreCapabilities, StoreContext, StoreInfo, chooses_direct_in_open


class GetResult(Enum):
    """What `Backend.get` did for one key."""

    FILLED = "filled"
    ABSENT = "absent"
    WRONG_LENGTH = "wrong length"
    """The value is not as long as its buffer, or is otherwise proven damaged. It will be removed."""
    FAILED = "failed"
    """The store has the value and could not deliver it. It is tried once more, and never removed."""


class Backend(ABC):
    """A client of a key-value store. Several threads call it at once, with distinct keys in each call.

    An exception means that the connection is in doubt: the adapter calls `disconnect`, then `connect`.
    """

    name: ClassVar[str]
    """The name of its entry point, and of its section in the settings."""
    Settings: ClassVar[type[SettingsSection]] = SettingsSection

    batch_bytes = 8 * 2**20
    """The size of a `put` or `get`, in bytes, that transfers fastest. A slow link gets smaller ones."""
    concurrency = 4
    """How many calls to `put` and `get` may run at once, even if given up on. Others never wait for those."""
    keeps_dates: ClassVar[bool] = False
    """Whether it has `put_dated`, `written_at` and `remove_older`. Without those, `max_age` is refused."""

    def __init__(self, client: StoreContext) -> None:
        """Reads the settings, and must not wait for the store.

        Raises `ConfigError` if they can never work.
        """
        self.client = client
        self.settings: Any = client.settings.section(self.name)

    @classmethod
    def check(cls, settings: config.Settings) -> None:
        """Raises `ConfigError` for settings that can never work, and opens nothing."""
        check_max_age(cls(StoreContext(settings, Role.LOOKUP)))

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        """Returns what the store declares of itself, and opens nothing."""
        return StoreCapabilities(direct=chooses_direct_in_open(cls, Backend, settings))

    @classmethod
    def open(cls, client: StoreContext) -> Store:
        """Returns a `Store` over a new instance of this backend."""
        from kvpool.remote import RemoteStore, TierStore

        return (TierStore if client.node_memory else RemoteStore)(cls(client))

    @abstractmethod
    def exists(self, keys: Sequence[Key]) -> Sequence[bool]:
        """Returns for each key whether the store has it."""

    @abstractmethod
    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[bool]:
        """Stores each buffer under its key, and does not change it. An existing value may be kept.

        Returns False for each key that the store refused, as a full one does.
        """

    @abstractmethod
    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> Sequence[GetResult]:
        """Fills each buffer with its key's value. Bytes that arrive there renew the call's deadline."""

    @abstractmethod
    def remove(self, keys: Sequence[Key]) -> None:
        """Removes these keys. An absent key is no error."""

    def clear(self, namespace: bytes) -> int:
        """Removes the keys that start with `namespace`, and returns how many there were."""
        raise UnsupportedError(f"The {self.name} store cannot remove a whole namespace.")

    def clear_tenant(self, tenant: bytes) -> int:
        """Removes the keys whose `keys.tenant_of` is `tenant`, and returns how many there were."""
        raise UnsupportedError(f"The {self.name} store cannot remove a tenant.")

    def list_keys(self, namespace: bytes) -> bytes:
        """Returns the joined keys that start with `namespace`. They show `kvpool forget` what is shared."""
        raise UnsupportedError(f"The {self.name} store cannot list its keys.")

    def clear_all(self) -> int:
        """Removes every key of kvpool's that is not in `keys.TABLE`, and returns how many there were."""
        raise UnsupportedError(f"The {self.name} store cannot remove everything.")

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> Sequence[bool]:
        """Is `put` under `max_age`. It also keeps when each object was first written, in seconds since 1970.

        An existing value may be kept, but only with its own date.
        """
        raise NotImplementedError

    def written_at(self, keys: Sequence[Key]) -> Sequence[float | None]:
        """Returns each object's date, or an earlier time. None means that it is absent, or has no date."""
        raise NotImplementedError

    def kept_date(self, written: float) -> float:
        """Returns what `written_at` will say of an object with this date, if it is much earlier."""
        return written

    def remove_older(self, cutoff: float) -> None:
        """Removes the objects that have no date after `cutoff`, other than those in `keys.TABLE`."""
        raise NotImplementedError

    def why_refused(self) -> str:
        """Returns a sentence on why the latest `put` refused objects. It must not wait for the store."""
        return "It may be full."

    def register(self, memory: memoryview, descriptor: int) -> None:  # noqa: B027
        """Receives the memory in which every buffer lies, before the first `connect`.

        That is the staging memory, or a node server's arena. It is the whole of the file `descriptor`, which
        another process can map.
        """

    def connect(self) -> None:  # noqa: B027
        """Connects before any call with keys, and after each `disconnect`. Raises if the store is down."""

    def disconnect(self) -> None:  # noqa: B027
        """Breaks off the calls under way, if it can.

        Once this and a call have both ended, by returning or by raising, nothing may touch that call's
        buffers. A backend that cannot promise that yet raises `BuffersInUseError`, and is asked again later.
        """

    def close(self) -> None:  # noqa: B027
        """Frees whatever outlives a connection. It is called after the last `disconnect`."""

    @property
    def moves_objects(self) -> bool:
        """False if this client can neither `put` nor `get`. A rank then does that for its scheduler."""
        return True

    def info(self) -> StoreInfo:
        """Returns the store's description, and must not wait for the store."""
        return StoreInfo(self.name)

    def status(self) -> dict[str, Any]:
        """Returns what the store can tell of its use, as JSON data."""
        return {}

    def take_removed(self) -> list[Key]:
        """Returns a key of each chunk seen to leave since the last call. It must not wait for the store."""
        return []

    def expect_handover(self) -> None:  # noqa: B027
        """Notes that a reader counts on the coming saves of any client. It must not wait for the store."""


def check_max_age(backend: Backend) -> None:
    if backend.client.settings.max_age and not backend.keeps_dates:
        raise ConfigError(
            f"max_age is set, but the {backend.name} store cannot tell how old its objects are. Use another "
            "store, or leave max_age out."
        )


def prefix_of(namespace: bytes) -> str:
    """Returns the prefix of the names of a namespace's objects. It has no character special in a pattern."""
    return f"kvpool{FORMAT_VERSION}-{namespace.hex()}-"


def name_of(key: Key) -> str:
    """Returns a key as text, with a prefix that keeps it apart from other users of the store."""
    return prefix_of(key[NAMESPACE]) + key[AFTER_NAMESPACE].hex()


def hide_secrets(url: str) -> str:
    """Returns `url` without its password, even if that has characters that should have been escaped."""
    url = re.sub(r"(?is)([?&]\w*password=).*", r"\1***", url)
    return re.sub(r"(?s)^(\w+://)?([^:@/]*:)?.*@", r"\1\2***@", url)


Url = Annotated[str, PlainSerializer(hide_secrets, when_used="json")]
"""A setting that is shown without its password."""

PathText = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
"""A setting that is a path, given as text or as a `pathlib.Path`."""

# The names of release 0.1.0.
Read = GetResult
Client = StoreContext
Section = SettingsSection
