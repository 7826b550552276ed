"""The pool's own records: an object for each, since they are few, belong to no prompt, and are rewritten."""

import re
from collections.abc import Sequence

from kvpool.backend import GetResult
from kvpool.keys import AFTER_NAMESPACE, Key
from kvpool_backends.s3.bucket import Bucket

RECORDS = "records"
FEW = 4
"""Up to so many records are asked for one by one. For more, a listing shows which there are."""


class RecordObjects:
    """The four calls for the keys of the namespace `TABLE`. Nothing of them is cached."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        if len(keys) <= FEW:
            return [value is not None for value in self._bucket.each(self._bucket.read, map(_name, keys))]
        names = set(self._names())
        return [_name(key) in names for key in keys]

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        self._bucket.each(lambda i: self._bucket.write(_name(keys[i]), bytes(buffers[i])), range(len(keys)))
        return [True] * len(keys)

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        may_exist = self.exists(keys) if len(keys) > FEW else [True] * len(keys)

        def get(index: int) -> GetResult:
            if not may_exist[index] or (value := self._bucket.read(_name(keys[index]))) is None:
                return GetResult.ABSENT
            if len(value) != len(buffers[index]):
                return GetResult.WRONG_LENGTH
            buffers[index][:] = value
            return GetResult.FILLED

        return self._bucket.each(get, range(len(keys)))

    def remove(self, keys: Sequence[Key]) -> None:
        self._bucket.delete(list(map(_name, keys)))

    def clear(self) -> int:
        self._bucket.delete(names := self._names())
        return len(names)

    def _names(self) -> list[str]:
        listed = self._bucket.listing(RECORDS)
        return [each.name for each in listed if re.fullmatch(rf"{RECORDS}/[0-9a-f]{{72}}", each.name)]


def _name(key: Key) -> str:
    return f"{RECORDS}/{key[AFTER_NAMESPACE].hex()}"
