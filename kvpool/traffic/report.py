"""The report of one request. Its field names are part of the node server's protocol.

The server sees only objects, and sees each many times: for every rank, poll and check. Only the engine knows
what made up a request, and how many of its tokens were loaded in the end.
"""

from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
import numpy as np

from kvpool.keys import CHUNK, CHUNK_KEY, NAMESPACE_BYTES, NO_TENANT, TENANT_BYTES, ChunkKey
from kvpool.namespace import Namespace
from kvpool.namespace.registry import NamespaceRecord

CHUNK_ID = np.dtype("<u8")
MAX_CHUNKS = 2**15
"""A report names at most so many chunks, which bounds the server's work for it."""
MAX_BATCH_REPORTS = 256

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
TenantId = Annotated[bytes, msgspec.Meta(min_length=TENANT_BYTES, max_length=TENANT_BYTES)]


class ReportedModel(msgspec.Struct, frozen=True):
    """The model that served a request, and the size of its chunks."""

    name: Annotated[str, msgspec.Meta(max_length=200)]
    namespace: Annotated[bytes, msgspec.Meta(min_length=NAMESPACE_BYTES, max_length=NAMESPACE_BYTES)]
    chunk_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**24)]
    chunk_bytes: _Size
    """What one chunk takes in this server's memory, over all ranks."""

    def __post_init__(self) -> None:
        if not self.name.isprintable():
            raise ValueError("a model's name must be printable")

    @classmethod
    def of(cls, namespace: Namespace, chunk_tokens: int, chunk_bytes: int) -> Self:
        """Takes the name that the namespace's record has, which is short and has no secret."""
        return cls(NamespaceRecord.of(namespace).model, namespace.id, chunk_tokens, chunk_bytes)

    @property
    def bytes_per_token(self) -> int:
        return max(round(self.chunk_bytes / self.chunk_tokens), 1)


class RequestReport(msgspec.Struct, omit_defaults=True):
    """What one request asked of the pool, and what it got. It holds no token and no salt."""

    model: ReportedModel
    chunks: Annotated[bytes, msgspec.Meta(max_length=MAX_CHUNKS * CHUNK_ID.itemsize)]
    """The `chunk_ids` of its prompt, and then of as much of its answer as was saved."""
    prompt_tokens: _Count
    """0 for a save that only fills the pool, and counts as no request."""
    tenant: TenantId = NO_TENANT
    engine_hit_tokens: _Count = 0
    """What the engine's own cache had. The pool was not asked for those."""
    hit_tokens: Annotated[dict[str, _Count], msgspec.Meta(max_length=16)] = {}
    """What was loaded, by tier."""
    is_handover: bool = False
    """A prefill instance had just computed the hit for this very request, so it saved no prefill."""
    max_hit_tokens: _Count | None = None
    """Where its hit would have ended had the pool had everything, if that is short of its last chunk."""
    saved_chunks: _Count | None = None
    """How many of `chunks` it left in the pool, if not all."""
    load_seconds: _Seconds = 0.0
    prefill_tokens: _Count = 0
    prefill_seconds: _Seconds = 0.0
    """Its share of the engine's time for computing `prefill_tokens`, if that was timed."""

    def __post_init__(self) -> None:
        if len(self.chunks) % CHUNK_ID.itemsize:
            raise ValueError("its chunks are not a whole number of ids")

    @property
    def lookup_tokens(self) -> int:
        """What the engine would have had to compute without the pool. Hit rates are shares of this."""
        return max(self.prompt_tokens - self.engine_hit_tokens, 0)

    def as_save(self) -> Self:
        """Returns the report of a request that did the same to the pool, and counts in no hit rate."""
        return msgspec.structs.replace(
            self, prompt_tokens=0, engine_hit_tokens=0, hit_tokens={}, load_seconds=0.0
        )


class ReportBatch(msgspec.Struct):
    """The arguments of the call `report`."""

    reports: Annotated[list[RequestReport], msgspec.Meta(max_length=MAX_BATCH_REPORTS)]
    lost: _Count = 0
    """How many reports the client has had to drop since its last batch."""


def chunk_ids(chunk_keys: Sequence[ChunkKey]) -> bytes:
    """Returns a short id for each of a request's chunks. Those of two namespaces differ."""
    keys = np.frombuffer(b"".join(chunk_keys[:MAX_CHUNKS]), np.uint8).reshape(-1, CHUNK_KEY.stop)
    size = CHUNK_ID.itemsize
    return (keys[:, CHUNK][:, :size] ^ keys[:, :size]).tobytes()
