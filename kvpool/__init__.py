"""A KV-cache pool for vLLM and vllm-ascend."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvpool.api import Pool as Pool


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, so it imports nothing until asked.
    if name != "Pool":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool.api import Pool

    return Pool
