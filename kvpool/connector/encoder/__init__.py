"""The encoder cache: encodings of images, audio and video, shared through the same pool as KV.

`entries` and `lifecycle` do not need vLLM, so the connector is imported only when it is asked for.
"""

from typing import Any
from weakref import WeakSet

deferred: WeakSet[object] = WeakSet()
"""Requests that wait for an encoding. To the KV connector, they look as if there were no room for a hit."""


def __getattr__(name: str) -> Any:
    if name != "KVPoolECConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool.connector.encoder.hooks import KVPoolECConnector

    return KVPoolECConnector
