"""What a rank does together with the others on its host, and for its host. It runs on the model's thread."""

from collections.abc import Sequence

from kvpool.connector.hosts.agent import HostAgent
from kvpool.connector.metadata import KVPoolHandshakeMetadata, RankDirectory
from kvpool.store import Store, StoreContext
from kvpool.transfer import SectionShare, TransferWorker
from kvpool.transfer.shared_fetch import ReplicaGroups
from kvpool.transfer.split import ReplicaTurn


class RankNeighbours:
    """Sets up shared fetches, the division of saves by pool, and the answers to the scheduler's lookups."""

    def __init__(
        self,
        rank: int,
        shares: Sequence[SectionShare],
        store: Store,
        context: StoreContext,
        transfers: TransferWorker,
    ) -> None:
        self._rank, self._shares, self._store, self._transfers = rank, shares, store, transfers
        self._replicas = ReplicaGroups(shares, store, context.settings, context.hold_bytes)
        self.offers = tuple(self._replicas.offers)
        self.spans_pools = False
        self.keeps_records = rank == 0
        """It writes the records and verdicts that come with a step."""
        self._agent: HostAgent | None = None
        self._has_met = False

    def meet(self, directory: RankDirectory, pool_id: str | None) -> None:
        """Takes in where the other ranks are. A later handshake of the same ranks changes nothing."""
        if self._has_met:
            return
        self._has_met, self.spans_pools = True, directory.spans_pools
        near = [each for each in directory.ranks if each.pool_id == pool_id or not directory.spans_pools]
        self._transfers.share_fetches(self._replicas.join([offer for each in near for offer in each.offers]))
        if directory.spans_pools:
            self._transfers.divide_saves({share: self._turn(share, near) for share in self._shares})
            self.keeps_records = self._rank in directory.invitations
        if invitation := directory.invitations.get(self._rank):
            self._agent = HostAgent(self._store, invitation)

    def close(self) -> None:
        self._replicas.close()
        if self._agent:
            self._agent.close()

    def _turn(self, share: SectionShare, near: Sequence[KVPoolHandshakeMetadata]) -> ReplicaTurn:
        """A rank that the handshake has left out cannot count on any other, and so saves every chunk."""
        ranks = [each.rank for each in near if share.suffixes[0] in each.suffixes]
        return ReplicaTurn(ranks.index(self._rank), len(ranks)) if self._rank in ranks else ReplicaTurn(0, 1)
