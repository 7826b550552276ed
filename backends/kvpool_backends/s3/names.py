"""The names in the bucket. They are the whole index, since one listing returns a thousand of them.

    packs/SCOPE/FOLDER/WRITTEN.SUFFIX.SHARDS.CHUNKS     the values of some shards of some chunks
    packs/SCOPE/FOLDER/used                             empty; its time is the folder's last use
    links/SCOPE/CHUNK/FOLDER.MASK.EARLIER               empty; the folder has objects of this chunk

A scope is `NAMESPACE/TENANT`. docs/guides/s3.md describes each field.
"""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from kvpool.keys import (
    CHUNK,
    CHUNK_KEY,
    NAMESPACE,
    NO_PARENT,
    PARENT,
    PARENT_BYTES,
    ChunkKey,
    Key,
    ShardSuffix,
    shard_of,
    size_of,
    stage_of,
    tenant_of,
)
from kvpool.remote.envelope import HEADER_BYTES

PACKS, LINKS, USED = "packs", "links", "used"
DIGEST_BYTES = 8
PACK_CHUNKS = 20
"""So many digests fit into the 255 characters that MinIO allows between two slashes."""
PACK_BYTES = 16 * 2**20
ANCHOR_SPACING = 16
FIRST_SHARD, ALL_SHARDS = 1, 2**32 - 1

_FOLDER = r"[0-9a-f]{24}/(?:[0-9a-f]{12}|none)/[0-9a-f]{16}"
_PACK = re.compile(
    rf"{PACKS}/({_FOLDER})/([0-9a-f]{{8}})\.([0-9a-f]{{16}})\.([1-9]\d{{0,4}})\.([\w-]+)", re.A
)
_USE_MARK = re.compile(rf"{PACKS}/({_FOLDER})/{USED}")
_LINK = re.compile(rf"{LINKS}/({_FOLDER})/([0-9a-f]{{16}})\.([0-9a-f]{{8}})\.([0-9a-f]{{16}})")

Entry: TypeAlias = bytes
"""What a pack's name tells of a key: the digest of its chunk key, and its shard suffix."""


class ChunkName(NamedTuple):
    """A chunk, by as much of its id as its children's keys have."""

    scope: str
    id: bytes

    @property
    def is_anchor(self) -> bool:
        """Whether every writer links this chunk. The id alone decides, so all writers agree."""
        return self.id[-1] % ANCHOR_SPACING == 0

    @property
    def links(self) -> str:
        return f"{LINKS}/{self.scope}/{self.id.hex()}"


def chunk_of(key: Key) -> ChunkName:
    tenant = tenant_of(key)
    return ChunkName(
        f"{key[NAMESPACE].hex()}/{tenant.hex() if tenant else 'none'}", key[CHUNK][:PARENT_BYTES]
    )


def parent_of(key: Key) -> ChunkName | None:
    return None if key[PARENT] == NO_PARENT else ChunkName(chunk_of(key).scope, key[PARENT])


def suffix_of(key: Key) -> ShardSuffix:
    return key[CHUNK_KEY.stop :]


def entry_of(key: Key) -> Entry:
    return _digest(key[CHUNK_KEY]) + key[CHUNK_KEY.stop :]


@lru_cache(maxsize=256)
def _digest(chunk_key: ChunkKey) -> bytes:
    return hashlib.blake2s(chunk_key, digest_size=DIGEST_BYTES).digest()


def shard_bit(key: Key) -> int:
    """Returns a key's bit in a link's mask. Only the first shard of the first stage has `FIRST_SHARD`."""
    suffix = suffix_of(key)
    number = 8 * stage_of(suffix) + shard_of(suffix)
    return 2 << (number - 1) % 31 if number else FIRST_SHARD


def _later_shard(suffix: ShardSuffix, step: int) -> ShardSuffix:
    return (int.from_bytes(suffix) + (step << 32)).to_bytes(len(suffix))


@dataclass(frozen=True, slots=True)
class Pack:
    """An object in the bucket: for each of some chunks, the values of a run of shards of one section."""

    folder: str
    """`SCOPE/FOLDER`."""
    written: int
    """When its values were first written, in seconds since the epoch. A rewrite keeps this."""
    first_suffix: ShardSuffix
    shards: int
    digests: tuple[bytes, ...]

    @classmethod
    def parse(cls, name: str) -> "Pack | None":
        """Returns None for a name that kvpool did not make."""
        if not (match := _PACK.fullmatch(name)) or len(match[5]) % 4 == 1:
            return None
        suffix, shards = bytes.fromhex(match[3]), int(match[4])
        joined = base64.urlsafe_b64decode(match[5] + "==")
        digests = tuple(joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES))
        pack = cls(match[1], int(match[2], 16), suffix, shards, digests)
        is_sound = shard_of(suffix) + shards <= 2**16 and not len(joined) % DIGEST_BYTES
        return pack if is_sound and pack.name == name else None

    @property
    def name(self) -> str:
        chunks = base64.urlsafe_b64encode(b"".join(self.digests)).decode().rstrip("=")
        return f"{PACKS}/{self.folder}/{self.written:08x}.{self.first_suffix.hex()}.{self.shards}.{chunks}"

    @property
    def value_bytes(self) -> int:
        return HEADER_BYTES + size_of(self.first_suffix)

    @property
    def count(self) -> int:
        return len(self.digests) * self.shards

    @property
    def size(self) -> int:
        return self.count * self.value_bytes

    def entries(self) -> list[Entry]:
        """Returns what it holds, in the order of the values."""
        suffixes = [_later_shard(self.first_suffix, step) for step in range(self.shards)]
        return [digest + suffix for digest, suffix in product(self.digests, suffixes)]

    def position(self, entry: Entry) -> int:
        shard = shard_of(entry[DIGEST_BYTES:]) - shard_of(self.first_suffix)
        return self.digests.index(entry[:DIGEST_BYTES]) * self.shards + shard


def make_packs(folder: str, written: int, entries: Sequence[Entry]) -> Iterator[Pack]:
    """Returns few packs that hold exactly these entries, with their chunks in this order."""
    suffixes: dict[bytes, list[ShardSuffix]] = {}
    for entry in entries:
        suffixes.setdefault(entry[:DIGEST_BYTES], []).append(entry[DIGEST_BYTES:])
    chunks_by_run: dict[tuple[ShardSuffix, int], list[bytes]] = {}
    for digest, of_chunk in suffixes.items():
        for run in _shard_runs(sorted(of_chunk)):
            chunks_by_run.setdefault(run, []).append(digest)
    for (suffix, shards), digests in chunks_by_run.items():
        step = min(max(PACK_BYTES // (shards * size_of(suffix)), 1), PACK_CHUNKS)
        for at in range(0, len(digests), step):
            yield Pack(folder, written, suffix, shards, tuple(digests[at : at + step]))


def _shard_runs(suffixes: Sequence[ShardSuffix]) -> Iterator[tuple[ShardSuffix, int]]:
    """Yields the first suffix and the length of each run of consecutive shards."""
    first, length = suffixes[0], 1
    for suffix in suffixes[1:]:
        follows = shard_of(suffix) and suffix == _later_shard(first, length)
        if follows and (length + 1) * size_of(first) <= PACK_BYTES:
            length += 1
        else:
            yield first, length
            first, length = suffix, 1
    yield first, length


@dataclass(frozen=True, slots=True)
class Link:
    """Leads from a chunk to a folder that has objects of it."""

    chunk: ChunkName
    folder: str
    mask: int
    """The `shard_bit` of every shard that its writer may have put there."""
    earlier: ChunkName | None
    """The last anchor before the chunk, or as near to that as the writer knew. None if the chunk is one."""

    @classmethod
    def parse(cls, name: str) -> "Link | None":
        if not (match := _LINK.fullmatch(name)):
            return None
        scope, _, chunk = match[1].rpartition("/")
        earlier = ChunkName(scope, bytes.fromhex(match[4])) if match[4] != NO_PARENT.hex() else None
        return cls(ChunkName(scope, bytes.fromhex(chunk)), f"{scope}/{match[2]}", int(match[3], 16), earlier)

    @property
    def name(self) -> str:
        earlier = self.earlier.id if self.earlier else NO_PARENT
        return f"{self.chunk.links}/{self.folder.rpartition('/')[2]}.{self.mask:08x}.{earlier.hex()}"


def use_mark(folder: str) -> str:
    return f"{PACKS}/{folder}/{USED}"


def folder_of(name: str) -> str | None:
    """Returns the folder to which a pack, a use mark or a link belongs, and None for any other name."""
    if mark := _USE_MARK.fullmatch(name):
        return mark[1]
    return own.folder if (own := Link.parse(name) or Pack.parse(name)) else None
