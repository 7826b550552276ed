"""Gives the index the rules of namespaces and the quotas of tenants. Everything here runs on the event loop.

A rule names a namespace by its id, and an engine's id changed with format 2. So a namespace without a rule of
its own takes that of its predecessor, which its record names.
"""

import numpy as np
from numpy.typing import NDArray

from kvpool.keys import tenant_id
from kvpool.namespace.registry import KEYS, RECORD_BYTES, TABLE, NamespaceRecord
from kvpool.server.accounting import MAX_NAMESPACES
from kvpool.server.settings import LocalSettings, NamespaceRule
from kvpool_native._index import Index

MAX_INHERITED = 1024


class NamespaceRules:
    """The rules of the settings, and those that namespaces have inherited."""

    def __init__(self, settings: LocalSettings, index: Index, memory: NDArray[np.uint8]) -> None:
        self._index, self._memory = index, memory
        self._ruled: set[bytes] = set()
        self._unruled: set[bytes] = set()
        # Commands name prompts by the records, which an idle engine would not write again.
        index.set_rule(TABLE, max(len(memory) // 4, 16 * RECORD_BYTES), 0, True)
        self.replace(settings)

    def replace(self, settings: LocalSettings) -> None:
        """Replaces all rules. What is over a lower quota stays until `Index.enforce_quotas`, or a write."""
        self._settings = settings
        self._index.set_expiry(settings.expiry)
        self._index.set_tenant_idle(settings.tenant_idle)
        named = {tenant_id(salt): rule.quota for salt, rule in settings.tenants.items()}
        self._index.set_tenant_quotas(settings.tenant_quota or 0, named)
        for namespace in self._ruled:
            self._index.set_rule(namespace, 0, settings.expiry, False)
        self._ruled.clear()
        self._unruled.clear()
        for name, rule in settings.namespaces.items():
            self._apply(bytes.fromhex(name), rule)
        for namespace, _, _ in self._index.namespaces():
            self.before_write(namespace)

    def before_write(self, namespace: bytes) -> None:
        """Lets a namespace inherit its rule, once memory has its record."""
        rules = self._settings.namespaces
        if not rules or namespace == TABLE or namespace in self._ruled or namespace in self._unruled:
            return
        if record := self._record_of(namespace):
            if record.previous in rules and len(self._ruled) < len(rules) + MAX_INHERITED:
                self._apply(namespace, rules[record.previous])
            elif len(self._unruled) < MAX_NAMESPACES:
                self._unruled.add(namespace)

    def _apply(self, namespace: bytes, rule: NamespaceRule) -> None:
        default = 0 if rule.pinned else self._settings.expiry
        expiry = default if rule.expiry is None else rule.expiry
        self._index.set_rule(namespace, rule.quota or 0, expiry, rule.pinned)
        self._ruled.add(namespace)

    def _record_of(self, namespace: bytes) -> NamespaceRecord | None:
        offsets, ticket = self._index.acquire(b"".join(KEYS), is_use=False)
        slots = [
            self._memory[at : at + RECORD_BYTES].tobytes()
            for at in np.frombuffer(offsets, np.int64)
            if at >= 0
        ]
        self._index.release(ticket)
        records = filter(None, map(NamespaceRecord.parse, slots))
        return next((record for record in records if record.id == namespace.hex()), None)
