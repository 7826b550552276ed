"""What `kvpool status` shows."""

from contextlib import closing
from typing import Any

from kvpool.config import Settings
from kvpool.namespace.registry import TABLE
from kvpool.store import StoreContext, StoreInfo, open_store


def read_status(settings: Settings) -> tuple[StoreInfo, dict[str, Any]]:
    """Returns the store's description and its status. It starts no node server."""
    with closing(open_store(StoreContext(settings, start_server=False))) as store:
        status = store.status()
        info = store.info()
    for level in status, *status.get("tiers", {}).values():
        level.get("namespaces", {}).pop(TABLE.hex(), None)  # The table of records belongs to no model.
    return info, status
