"""One rank's sending and receiving threads: jobs in, exactly one result per job out. It knows no engine."""

from kvpool.transfer.jobs import ChunkBlocks, CompareJob, FetchPlan, JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.split import SectionShare
from kvpool.transfer.worker import TransferWorker
from kvpool.utils.released_paths import keep_released_names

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


keep_released_names(__name__)
