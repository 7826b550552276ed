"""Has requests that share a pooled prefix share one load of it.

The first request loads the prefix, and the others wait. vLLM's own prefix cache then gives them its blocks.
"""

from vllm.v1.request import RequestStatus

from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.connector.scheduler.state import HitOffer, RequestPhase, RequestState
from kvpool.utils.rounding import cdiv

LEAST_SHARE = 10
"""A request waits only if one part in so many is shared, of its own hit and of the other request's."""
MAX_WAITS_IN_VAIN = 2
"""A wait brings nothing if that load fails or is aborted, or if its window or state lies elsewhere."""


class SharedLoads:
    """Knows the hits that are being fetched, and tells a request when to wait for one."""

    def __init__(self, has_prefix_cache: bool) -> None:
        self._has_prefix_cache = has_prefix_cache
        self._leaders: dict[RequestState, tuple[RequestLookup, HitOffer]] = {}

    def lead(self, state: RequestState, lookup: RequestLookup, hit: HitOffer) -> None:
        """Notes a request that will fetch this hit as soon as it has room."""
        self._leaders[state] = lookup, hit

    def forget(self, state: RequestState) -> None:
        self._leaders.pop(state, None)

    def is_waiting(self, state: RequestState) -> bool:
        """Returns whether the load that a request has begun to wait for is still under way."""
        leader = state.admission.leader
        return leader is not None and leader in self._leaders and _is_worth_waiting_for(leader, state)

    def follow(self, state: RequestState, lookup: RequestLookup, hit: HitOffer) -> bool:
        """Returns whether another request is fetching enough of this hit that it is better to wait for it."""
        admission = state.admission
        waits = admission.waits_in_vain + 1 if hit.start <= admission.followed_from else 0
        if not self._has_prefix_cache or admission.prefetch or waits >= MAX_WAITS_IN_VAIN:
            return False
        for leader, (its_lookup, its_hit) in self._leaders.items():
            least = cdiv(max(hit.end - hit.start, its_hit.end - its_hit.start), LEAST_SHARE)
            last = max(hit.start, its_hit.start) + least - 1
            # A chunk's key stands for the whole prefix up to it.
            is_shared = last < min(hit.end, its_hit.end) and lookup.chunk_key(last) == its_lookup.chunk_key(
                last
            )
            if is_shared and leader is not state and _is_worth_waiting_for(leader, state):
                admission.leader, admission.followed_from, admission.waits_in_vain = leader, hit.start, waits
                return True
        return False


def _is_worth_waiting_for(leader: RequestState, follower: RequestState) -> bool:
    """Returns whether the leader's blocks are on their way to vLLM's prefix cache.

    Once its bytes have come, the leader waits only for its turn, which a more urgent request need not.
    """
    if prefetch := leader.admission.prefetch:
        has_come = prefetch.is_ready
    # vLLM puts a load's blocks in its prefix cache just as it takes the request out of this status.
    elif leader.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
        has_come = leader.phase is not RequestPhase.LOADING
    else:
        return False
    return not (has_come and follower.request < leader.request)
