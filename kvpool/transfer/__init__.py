"""The worker's side of every transfer: jobs in, exactly one report per job out. It knows nothing of vLLM."""

from kvpool.transfer.jobs import Chunks, Hold, Load, Report, Save
from kvpool.transfer.split import Share
from kvpool.transfer.worker import Transfers

__all__ = ["Chunks", "Hold", "Load", "Report", "Save", "Share", "Transfers"]
