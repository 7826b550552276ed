"""Keeps the writes of `kvpool doctor` and `kvpool bench` from evicting anything.

They write in namespaces that a store can recognise. One that never evicts for those says so in its status,
with `evicts_for_probes: false`. In any other they stay within the free room.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from kvpool.keys import NAMESPACE_BYTES, PROBE_PREFIX

PROBE_SECONDS = 3600.0
"""An older object in such a namespace was left by a command that was killed."""
HIGH_WATER = 0.9
"""Some stores, such as Mooncake, start to evict at this share of their capacity."""


def make_probe_namespace() -> bytes:
    return PROBE_PREFIX + secrets.token_bytes(NAMESPACE_BYTES - len(PROBE_PREFIX))


def is_probe(key_or_namespace: bytes) -> bool:
    return key_or_namespace.startswith(PROBE_PREFIX)


def room_for_probes(status: Mapping[str, Any]) -> int:
    """Returns how many bytes fit in a store and in each of its tiers, as far as its status tells."""
    rooms = [
        max(int(HIGH_WATER * each["capacity"]) - each["used"], 0)
        for each in (status, *status.get("tiers", {}).values())
        if each.get("capacity") and each.get("used") is not None and each.get("evicts_for_probes", True)
    ]
    return min(rooms, default=2**62)
