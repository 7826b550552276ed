"""Each thing that a command or an HTTP request can ask of a pool.

An operation is plain data, so the same one runs on this machine or travels as the body of a request. Its
docstring and its fields' descriptions are the API's OpenAPI description.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from kvpool.config import Settings
from kvpool.keys import tenant_id
from kvpool.store import Store, StoreContext, open_store
from kvpool.tools import clear, node_server, prompts, record, status
from kvpool.tools.prompts.model import NoRecordError, PooledModel, find_model
from kvpool.tools.prompts.search import checked_tokens
from kvpool.tools.prompts.source import ModelChoice

Report = dict[str, Any]
"""JSON data: what an operation returns, and what its command prints with `--json`."""

_MODEL_SECONDS = 1.0
_Salt = Annotated[str | None, Field(min_length=1, description="The tenant's `cache_salt`.")]


class PoolAccess(ABC):
    """A way to a pool. Any thread may run operations."""

    @abstractmethod
    def run(self, operation: "Operation") -> Report: ...

    @abstractmethod
    def close(self) -> None: ...


class OwnPool(PoolAccess):
    """The pool that some settings name. Its store is opened when an operation first needs it."""

    def __init__(self, settings: Settings, start_server: bool = False) -> None:
        self.settings, self._start_server = settings, start_server
        self._store: Store | None = None
        self._lock = threading.Lock()
        self._model: tuple[ModelChoice, float, PooledModel] | None = None

    def run(self, operation: "Operation") -> Report:
        return operation.run(self)

    def close(self) -> None:
        if self._store:
            self._store.close()

    @property
    def store(self) -> Store:
        with self._lock:
            self._store = self._store or open_store(
                StoreContext(self.settings, start_server=self._start_server)
            )
            return self._store

    def model(self, choice: ModelChoice) -> PooledModel:
        """Keeps its answer for a moment, since `warm` asks for each document."""
        known = self._model
        if known is None or known[0] != choice or time.monotonic() > known[1]:
            found = find_model(self.store, choice.name, choice.served)
            known = self._model = choice, time.monotonic() + _MODEL_SECONDS, found
        return known[2]


@dataclass(frozen=True)
class Operation(ABC):
    """A request to a pool."""

    __pydantic_config__ = ConfigDict(extra="forbid")
    path: ClassVar[str]

    @abstractmethod
    def run(self, pool: OwnPool) -> Report: ...


@dataclass(frozen=True)
class ShowStatus(Operation):
    """Reports the hit rate, the time saved, the estimate for other sizes, and each tenant's use."""

    path = "status"
    tenant: Annotated[str | None, Field(description="Report only the tenant with this `cache_salt`.")] = None

    def run(self, pool: OwnPool) -> Report:
        return status.read_status(pool.settings, self.tenant).as_json()


@dataclass(frozen=True)
class ReloadSettings(Operation):
    """Has the node server read its settings file again, and apply it."""

    path = "reload"

    def run(self, pool: OwnPool) -> Report:
        return node_server.reload_server(pool.settings.section("local").socket)


@dataclass(frozen=True)
class ClearData(Operation):
    """Erases a namespace, a tenant or everything, on every tier and node.

    The erasure is complete unless the answer has `problems`.
    """

    path = "clear"
    namespace: Annotated[
        str | None, Field(description="An id, its first digits, a tag or a model's name.")
    ] = None
    tenant: _Salt = None
    all: Annotated[StrictBool, Field(description="Erase every model and tenant.")] = False
    dry_run: Annotated[StrictBool, Field(description="Only say what would be erased, and where.")] = False

    def run(self, pool: OwnPool) -> Report:
        clear.check_one_target(self.namespace, self.tenant, self.all)
        target = clear.choose_target(pool.store, self.namespace, self.tenant)
        if self.dry_run:
            return {"target": target.title, "pool": pool.store.info().description}
        return clear.clear_target(pool.store, pool.settings, target)


@dataclass(frozen=True)
class ReadRequests(Operation):
    """Returns the requests that have ended since a cursor, as lines of a trace, and the next cursor."""

    path = "record"
    secret: Annotated[str, Field(min_length=16, description="Random text that hides the trace's ids.")]
    cursor: Annotated[
        dict[str, str | Annotated[int, Field(ge=0, lt=2**63)]] | None,
        Field(description="From the last answer. Without it, start from now."),
    ] = None

    def run(self, pool: OwnPool) -> Report:
        return record.read_requests(pool.store, self.cursor, self.secret)


@dataclass(frozen=True)
class PromptOperation(Operation):
    """A request about one prompt."""

    tokens: Annotated[
        list[StrictInt],
        Field(fail_fast=True, description="Its token ids, as the engine's `/tokenize` gives them."),
    ]
    tenant: _Salt = None
    model: Annotated[
        str | None, Field(description="A model's name, a tag or a namespace id, where the pool has several.")
    ] = None
    served: Annotated[
        Sequence[str],
        Field(description="An engine's names for its model. A model with one of them is preferred."),
    ] = ()

    def _arguments(self, pool: OwnPool) -> tuple[Store, list[int], str | None, PooledModel]:
        return pool.store, self.tokens, self.tenant, pool.model(ModelChoice(self.model, tuple(self.served)))


@dataclass(frozen=True)
class LookUpPrompt(PromptOperation):
    """Reports how many of a prompt's tokens an engine would load, and from which tier."""

    path = "lookup"

    def run(self, pool: OwnPool) -> Report:
        try:
            return prompts.lookup(*self._arguments(pool))
        except NoRecordError as error:
            return _nothing_pooled(self.tokens, str(error))


def _nothing_pooled(tokens: list[int], warning: str) -> Report:
    """Reports as `lookup` does, for a pool that knows no model."""
    return {
        "model": None,
        "prompt_tokens": len(checked_tokens(tokens)),
        "namespace": None,
        "tokens": 0,
        "prefix_tokens": 0,
        "tokens_by_tier": {},
        "chunk_tokens": None,
        "pooled": False,
        "too_short": False,
        "namespaces": [],
        "warnings": [warning],
    }


@dataclass(frozen=True)
class PrefetchPrompt(PromptOperation):
    """Brings a prompt from the tiers into memory."""

    path = "prefetch"

    def run(self, pool: OwnPool) -> Report:
        return prompts.prefetch(*self._arguments(pool))


@dataclass(frozen=True)
class PinPrompt(PromptOperation):
    """Keeps a prompt in memory until it is unpinned, also through restarts."""

    path = "pin"
    label: Annotated[str, Field(description="What the list of pins calls it.")] = ""

    def run(self, pool: OwnPool) -> Report:
        return prompts.pin(*self._arguments(pool), self.label)


@dataclass(frozen=True)
class UnpinPrompt(PromptOperation):
    """Lets a pinned prompt be evicted again."""

    path = "unpin"

    def run(self, pool: OwnPool) -> Report:
        return prompts.unpin(*self._arguments(pool))


@dataclass(frozen=True)
class ForgetPrompt(PromptOperation):
    """Removes a prompt from every tier, but not a head that other prompts share."""

    path = "forget"
    keep: Annotated[StrictInt | None, Field(description="Keep just so many leading tokens.")] = None

    def run(self, pool: OwnPool) -> Report:
        return prompts.forget(*self._arguments(pool), self.keep)


@dataclass(frozen=True)
class ListPins(Operation):
    """Lists the pins, with their budget."""

    path = "pins"
    tenant: Annotated[_Salt, Field(description="List only those with this `cache_salt`.")] = None

    def run(self, pool: OwnPool) -> Report:
        report = prompts.list_pins(pool.store)
        if self.tenant:
            report["pins"] = [pin for pin in report["pins"] if pin["tenant"] == tenant_id(self.tenant).hex()]
        return report


@dataclass(frozen=True)
class UnpinById(Operation):
    """Ends a pin by its id."""

    path = "pins/remove"
    id: Annotated[str, Field(description="From the list of pins.")]

    def run(self, pool: OwnPool) -> Report:
        return prompts.unpin_by_id(pool.store, self.id)


OPERATIONS = (
    *(ShowStatus, ReloadSettings, ClearData, ReadRequests),
    *(LookUpPrompt, PrefetchPrompt, PinPrompt, UnpinPrompt, ForgetPrompt, ListPins, UnpinById),
)
