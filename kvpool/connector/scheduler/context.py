"""What the parts of the scheduler's side share. All of it belongs to the scheduler's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvpool.connector.config import Plan
from kvpool.connector.job_tracker import Ledger
from kvpool.connector.metadata import StepJobs
from kvpool.connector.model.content import ContentReader
from kvpool.namespace import Namespace
from kvpool.transfer.prefix import Need
from kvpool.utils.stats import Stats


@dataclass(eq=False)
class Context:
    plan: Plan
    stats: Stats
    ledger: Ledger
    reader: ContentReader
    jobs: StepJobs = field(default_factory=StepJobs)
    """What the next step will carry to the workers."""
    namespace: Namespace | None = None
    """None until the workers' handshake."""
    needs: Mapping[int, Need] = field(default_factory=dict)
    rank_bytes: Sequence[Mapping[int, int]] = ()
    """By rank and group: the bytes of one chunk."""

    def load_bytes(self, start: int, end: int) -> int:
        """The most that any rank moves for a hit from chunk `start` to `end`."""
        return max(
            sum(size * len(self.needs[group].chunks(start, end)) for group, size in sizes.items())
            for sizes in self.rank_bytes
        )
