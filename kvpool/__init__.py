"""A KV-cache pool for vLLM and vllm-ascend."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvpool.api import Pool as Pool


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, so it imports nothing until asked.
    if name != "Pool":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool.api import Pool

    return Pool


class _MovedModuleFinder:
    """Finds the modules of 0.1.0 that have moved. Python asks it last, when an import would fail."""

    @staticmethod
    def find_spec(name: str, *_: object) -> Any:
        if not name.startswith("kvpool"):
            return None
        return import_module("kvpool.utils.released_paths").find_moved_module(name)


sys.meta_path.append(_MovedModuleFinder)
