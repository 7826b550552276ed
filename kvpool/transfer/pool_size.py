"""Lets an engine wait for its node server to take its default size."""

import time

from kvpool.errors import StoreError, UnsupportedError
from kvpool.store import MEMORY_TIER, Store
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_SETTLE_SECONDS = 10.0
_RETRY_SECONDS = 0.05


def wait_for_pool_size(store: Store, logs: bool) -> None:
    """Lets a node server grow before this rank pins its memory, which it would otherwise do twice."""
    if store.tiers[0] != MEMORY_TIER or store.info().capacity is None:
        return
    deadline = time.monotonic() + _SETTLE_SECONDS
    while time.monotonic() < deadline:
        try:
            explanation = store.call("settle_size")
        except UnsupportedError:
            return
        except StoreError:  # A server that grows sends its clients away for a moment.
            time.sleep(_RETRY_SECONDS)
            continue
        if explanation and logs:
            log.info("kvpool: %s", explanation)
        return
