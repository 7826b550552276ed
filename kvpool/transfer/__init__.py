"""The worker's side of every transfer: jobs in, exactly one report per job out. It knows nothing of vLLM."""

from kvpool.transfer.jobs import ChunkBlocks, JobResult, LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.split import SectionShare
from kvpool.transfer.worker import TransferWorker

__all__ = ["ChunkBlocks", "JobResult", "LoadJob", "PrefetchJob", "SaveJob", "SectionShare", "TransferWorker"]
