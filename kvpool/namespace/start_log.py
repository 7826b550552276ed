"""The lines with which an engine says, at its start, which pool it uses and what it keeps there.

They are the first that a user reads, so they explain each word that the README does not.
"""

from kvpool.config import Settings, format_size
from kvpool.namespace.namespace import Namespace
from kvpool.store import StoreInfo
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


def log_backend(settings: Settings, info: StoreInfo, pool_tokens: int | None, own_tokens: int | None) -> None:
    """Logs where the pool is, and its size in tokens beside that of the engine's own cache."""
    sizes = []
    if pool_tokens is not None:
        sizes.append(f" It has room for {pool_tokens:,} tokens of this model.")
    if own_tokens is not None:
        sizes.append(f" The engine's own cache has room for {own_tokens:,} tokens.")
    log.info(
        "kvpool backend: %s (%s). The pool is in %s.%s",
        settings.backend,
        settings.why_backend,
        info.description,
        "".join(sizes),
    )


def log_namespace(namespace: Namespace, chunk_tokens: int, chunk_bytes: int) -> None:
    """Logs the namespace's id, the unit in which prompts are saved, and which engines can read them."""
    if "private" in namespace.facts:
        readers = "No other engine can read them"
    elif "opaque" in namespace.facts["byte_format"]:
        readers = (
            "They keep this engine's own byte order, so other engines need the same device type, block size "
            "and usually TP size to read them"
        )
    else:
        readers = "Other engines that run this model can read them at any TP size and block size"
    log.info(
        "kvpool namespace %s: that id names this model's part of the pool. Prompts are saved there in chunks "
        "of %d tokens (%s each). %s. `kvpool explain` shows which engines share.",
        namespace.id.hex(),
        chunk_tokens,
        format_size(chunk_bytes),
        readers,
    )
