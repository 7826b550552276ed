"""The s3 store. It sends each key to the packs or to the records, and holds what those share."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

from kvpool import config
from kvpool.backend import Backend, GetResult
from kvpool.errors import ConfigError
from kvpool.keys import TABLE, Key
from kvpool.store import StoreCapabilities, StoreContext, StoreInfo
from kvpool_backends.s3.bucket import Bucket
from kvpool_backends.s3.catalog import Catalog
from kvpool_backends.s3.errors import WriteRefusedError
from kvpool_backends.s3.names import LINKS, PACKS
from kvpool_backends.s3.packs import PackedObjects
from kvpool_backends.s3.records import RecordObjects
from kvpool_backends.s3.settings import S3Settings
from kvpool_backends.s3.sweeper import Sweeper

T = TypeVar("T")

REMEDY = (
    "Check s3.bucket, s3.endpoint and s3.region, and that `aws s3 ls` lists the bucket from this machine."
)


class S3Backend(Backend):
    """A pool in a bucket, which any number of clients share without knowing of each other."""

    name = "s3"
    Settings = S3Settings
    batch_bytes = 64 * 2**20
    """Four packs, which move side by side: one connection to S3 carries only about 100 MB/s."""
    concurrency = 8
    keeps_dates = True

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        if not self.settings.bucket:
            raise ConfigError("The s3 store needs s3.bucket, such as my-bucket or s3://my-bucket/kv.")
        if not (find_spec("obstore") and find_spec("botocore")):
            raise ConfigError("The s3 store needs obstore and botocore: pip install obstore botocore.")
        if client.node_memory is not None:
            self.concurrency, self.batch_bytes = 32, 32 * 2**20
        self._bucket = Bucket(self.settings, client.settings.timeout)
        catalog = Catalog(self._bucket)
        self._sweeper = Sweeper(self._bucket, catalog, self.settings.capacity, client.may_shrink)
        self._packs = PackedObjects(client, self._bucket, catalog, self._sweeper)
        self._records = RecordObjects(self._bucket)
        self._refusal = ""

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(remedy=REMEDY, lookup_seconds=1.0)

    def connect(self) -> None:
        self._bucket.connect()

    def disconnect(self) -> None:
        self._bucket.disconnect()

    def close(self) -> None:
        self._bucket.close()

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        return self._route(keys, lambda objects, own, _: objects.exists(own))

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        try:
            return self._route(keys, lambda objects, own, at: objects.put(own, [buffers[i] for i in at]))
        except WriteRefusedError as error:
            self._refusal = str(error)
            return [False] * len(keys)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> list[bool]:
        try:
            return self._packs.put(keys, buffers, written)
        except WriteRefusedError as error:
            self._refusal = str(error)
            return [False] * len(keys)

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        return [pack.written if pack else None for pack in self._packs.holders(keys)]

    def remove_older(self, cutoff: float) -> None:
        self._sweeper.delete_older(cutoff)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        return self._route(keys, lambda objects, own, at: objects.get(own, [buffers[i] for i in at]))

    def remove(self, keys: Sequence[Key]) -> None:
        for objects, indices in self._split(keys):
            objects.remove([keys[index] for index in indices])

    def clear(self, namespace: bytes) -> int:
        return self._records.clear() if namespace == TABLE else self._sweeper.clear(namespace.hex())

    def clear_tenant(self, tenant: bytes) -> int:
        return sum(self._sweeper.clear(f"{namespace}/{tenant.hex()}") for namespace in self._namespaces())

    def clear_all(self) -> int:
        return sum(map(self._sweeper.clear, self._namespaces()))

    def why_refused(self) -> str:
        return f"{self._refusal[:1].upper()}{self._refusal[1:]}."

    def info(self) -> StoreInfo:
        at = f" at {self.settings.endpoint}" if self.settings.endpoint else ""
        return StoreInfo(f"s3://{self.settings.bucket}{at}", self._sweeper.capacity)

    def status(self) -> dict[str, Any]:
        usage = self._sweeper.read_usage()
        used = {"used": usage.used} if usage else {}
        return {"capacity": self._sweeper.capacity, **used, "requests": self._bucket.request_counts()}

    def _namespaces(self) -> set[str]:
        paths = [*self._bucket.subfolders(PACKS), *self._bucket.subfolders(LINKS)]
        return {path.rpartition("/")[2] for path in paths}

    def _split(self, keys: Sequence[Key]) -> list[tuple[PackedObjects | RecordObjects, list[int]]]:
        indices: dict[PackedObjects | RecordObjects, list[int]] = {}
        for index, key in enumerate(keys):
            indices.setdefault(self._records if key.startswith(TABLE) else self._packs, []).append(index)
        return list(indices.items())

    def _route(
        self,
        keys: Sequence[Key],
        call: Callable[[PackedObjects | RecordObjects, list[Key], list[int]], list[T]],
    ) -> list[T]:
        """Makes a call for the packs' keys and one for the records', and returns the results in order."""
        parts = self._split(keys)
        answers = self._bucket.each(lambda part: call(part[0], [keys[i] for i in part[1]], part[1]), parts)
        results: dict[int, T] = {}
        for (_, indices), answer in zip(parts, answers, strict=True):
            results.update(zip(indices, answer, strict=True))
        return [results[index] for index in range(len(keys))]
