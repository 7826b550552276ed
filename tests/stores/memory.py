"""A backend in a dict, into which a test injects faults."""

from kvpool.backend import Backend, GetResult
from kvpool.config import Settings
from kvpool.store import Role, StoreContext


class Memory(Backend):
    """`before` maps a method's name to a function that runs first, and may block or raise."""

    name = "memory"

    def __init__(self, **settings):
        given = {"timeout": 30, "staging_memory": "2MiB"} | settings
        self.client = StoreContext(Settings.of(given), Role.WORKER)
        self.values, self.before, self.calls = {}, {}, []
        self.unreadable = set()

    def _enter(self, method):
        self.calls.append(method)
        self.before.get(method, lambda: None)()

    def connect(self):
        self._enter("connect")

    def disconnect(self):
        self._enter("disconnect")

    def exists(self, keys):
        self._enter("exists")
        return [key in self.values for key in keys]

    def put(self, keys, buffers):
        self._enter("put")
        for key, buffer in zip(keys, buffers, strict=True):
            self.values.setdefault(key, bytes(buffer))
        return [True] * len(keys)

    def get(self, keys, buffers):
        self._enter("get")
        return [self._read(key, buffer) for key, buffer in zip(keys, buffers, strict=True)]

    def _read(self, key, buffer):
        if key not in self.values:
            return GetResult.ABSENT
        if key in self.unreadable:
            return GetResult.FAILED
        if len(self.values[key]) != len(buffer):
            return GetResult.WRONG_LENGTH
        buffer[:] = self.values[key]
        return GetResult.FILLED

    def remove(self, keys):
        self._enter("remove")
        for key in keys:
            self.values.pop(key, None)
            self.unreadable.discard(key)
