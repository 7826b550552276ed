"""One rank's sending and receiving threads: jobs in, exactly one result per job out. It knows no engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvpool.transfer.jobs import ChunkBlocks, CompareJob, FetchPlan, JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.utils.released_paths import keep_released_names

if TYPE_CHECKING:
    from kvpool.transfer.split import SectionShare
    from kvpool.transfer.worker import TransferWorker

__all__ = [
    "ChunkBlocks",
    "CompareJob",
    "FetchPlan",
    "JobResult",
    "LoadJob",
    "PrefetchJob",
    "SaveJob",
    "SectionShare",
    "TransferWorker",
]


_NEED_TORCH = {"SectionShare": "split", "TransferWorker": "worker"}

keep_released_names(__name__)
_released_name = globals()["__getattr__"]


def __getattr__(name: str) -> Any:
    # The commands use this package's searches, also where there is no torch.
    if name in _NEED_TORCH:
        return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    return _released_name(name)
