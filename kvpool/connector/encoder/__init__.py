"""The encoder cache: encodings of images, audio and video, shared through the same pool as KV.

`entries` and `lifecycle` do not need vLLM, so the connector is imported only when it is asked for.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "KVPoolECConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool.connector.encoder.hooks import KVPoolECConnector

    return KVPoolECConnector
