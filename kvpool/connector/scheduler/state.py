"""The life of a request, as the scheduler's side sees it: its phases, and what is remembered in each."""

from dataclasses import dataclass, field
from enum import Enum, auto

from vllm.v1.request import Request

from kvpool.connector.metrics import MissReason
from kvpool.connector.request_options import RequestOptions
from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


class RequestPhase(Enum):
    """Where a request stands. The first four are its wait for admission, during which vLLM keeps asking."""

    LOOKING_UP = auto()
    """The store's answer has not come, or has not been used yet."""
    PREFETCHING = auto()
    """The ranks are fetching its hit into host memory, or it waits for room there."""
    OFFERED = auto()
    """vLLM has been told of a hit, and has not allocated blocks yet."""
    MISSED = auto()
    """vLLM has been told that there is no hit, and has not allocated blocks yet."""
    LOADING = auto()
    """It has blocks, and waits while the ranks fill them."""
    ADMITTED = auto()
    """It has blocks and waits for no load of ours, but no step has computed it yet."""
    RUNNING = auto()
    """A step has computed it since its admission, so its blocks hold what `num_computed_tokens` says."""
    LOAD_FAILED = auto()
    """A load of ours or of another connector has failed, and vLLM takes its blocks back."""
    PREEMPTED = auto()
    """vLLM took its blocks back while it was running."""
    FINISHED = auto()


WAITING = frozenset(
    {RequestPhase.LOOKING_UP, RequestPhase.PREFETCHING, RequestPhase.OFFERED, RequestPhase.MISSED}
)

MOVES: dict[RequestPhase, frozenset[RequestPhase]] = {
    # Each answer to vLLM can differ from the last. vLLM may also admit a request and ignore the answer.
    RequestPhase.LOOKING_UP: WAITING | {RequestPhase.ADMITTED},
    RequestPhase.PREFETCHING: WAITING | {RequestPhase.ADMITTED},
    RequestPhase.MISSED: WAITING | {RequestPhase.ADMITTED},
    RequestPhase.OFFERED: WAITING | {RequestPhase.ADMITTED, RequestPhase.LOADING},
    # vLLM may hear of a load's end before we do, and start the request.
    RequestPhase.LOADING: frozenset({RequestPhase.ADMITTED, RequestPhase.RUNNING, RequestPhase.LOAD_FAILED}),
    RequestPhase.ADMITTED: frozenset({RequestPhase.RUNNING, RequestPhase.LOAD_FAILED}),
    # A streaming session is admitted again for each new input, and keeps its blocks.
    RequestPhase.RUNNING: frozenset({RequestPhase.RUNNING, RequestPhase.PREEMPTED}),
    RequestPhase.LOAD_FAILED: frozenset({RequestPhase.LOOKING_UP}),
    RequestPhase.PREEMPTED: frozenset({RequestPhase.LOOKING_UP}),
    RequestPhase.FINISHED: frozenset(),
}
"""The allowed moves. A request may also finish in any phase."""


@dataclass(frozen=True)
class HitOffer:
    """The answer that the pool can load chunks `start` to `end`. Only an allocation makes it binding."""

    local_tokens: int
    start: int
    end: int
    tier: str
    """The farthest tier that it reads."""
    tier_start: int
    """The chunk from which it needs that tier."""
    size: int
    """The most bytes that any rank moves for it."""
    rest: MissReason
    """Why the tokens after it are not loaded."""
    layerwise: bool = False


@dataclass(frozen=True)
class Miss:
    """The answer that the pool loads nothing."""

    reason: MissReason
    audited: range = range(0)
    """The chunks that it has, and that are computed anyway to be compared."""
    is_early: bool = False
    """The store has not answered, and is too slow for its answer to matter."""


class Deferral(Enum):
    """The answer that vLLM must ask again in a later step, and why. Other requests run meanwhile."""

    LOOKUP = "its lookup has not ended"
    COMPARISON = "its hit comes from other code, whose KV is just being compared"
    HANDOVER = "a prefill instance is still saving its prompt"
    SHARED_LOAD = "another request is loading the same prefix"
    PREFETCH = "its hit is being prefetched"
    MODEL_CHECK = "the workers must first check their weights and adapters"
    YIELDING = "requests behind it have blocks, and must start first"


MatchResult = HitOffer | Miss | Deferral


@dataclass(eq=False)
class PendingPrefetch:
    """A prefetch job for a hit from chunk `start` to `end`. If the job ends early, `end` moves back."""

    start: int
    end: int
    size: int
    job: int = -1
    is_ready: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class HitLimit:
    """The chunk before which a request's hits must end, since a fetch of it has failed or was too slow."""

    end: int
    reason: MissReason
    failures: int


@dataclass(eq=False, slots=True)
class AdmissionState:
    """One wait for admission, and what came of it. A request that loses its blocks starts another."""

    lookup: RequestLookup | None = None
    first_asked: float | None = None
    """When vLLM first asked for this lookup's answer."""
    local_tokens: int = 0
    """What vLLM's own prefix cache had when it last asked."""
    own_tokens: int = 0
    """The same with any partial tail, which vLLM does not tell a connector."""
    answer: MatchResult | None = None
    idle_refusals: int = 0
    """For how many idle steps in a row vLLM has found no room for the hit."""
    prefetch: PendingPrefetch | None = None
    prefetch_wanted_since: float | None = None
    leader: "RequestState | None" = None
    """The request whose load it has last waited for."""
    followed_from: int = -1
    """The chunk at which its own hit began then."""
    waits_in_vain: int = 0
    load_job: int | None = None
    was_aborted: bool = False
    """The request ended while it waited for its load."""
    loaded_tokens: int = 0
    """How much of the hit vLLM took, less what a load that ended early has left out."""
    load_seconds: float = 0.0
    first_step: int = 0
    has_local_hit: bool = False
    """Its first step built on KV that neither it nor our load has made."""
    is_compared: bool = False

    @property
    def offer(self) -> HitOffer | None:
        return self.answer if isinstance(self.answer, HitOffer) else None

    @property
    def is_audited(self) -> bool:
        return isinstance(self.answer, Miss) and bool(self.answer.audited)

    @property
    def expected_computed_tokens(self) -> int:
        """How far vLLM's own cache and our load reach. Anything more came from another connector."""
        return self.local_tokens + self.loaded_tokens


@dataclass(eq=False, slots=True)
class RequestState:
    """What the scheduler's side remembers of one request. `SavePlanner` keeps how far it has been saved."""

    request: Request
    arrived: float
    options: RequestOptions
    phase: RequestPhase = RequestPhase.LOOKING_UP
    admission: AdmissionState = field(default_factory=AdmissionState)
    no_load: MissReason | None = None
    """Why it must never load again, if it must not."""
    limit: HitLimit | None = None
    cached_tokens: int | None = None
    """How much of its prompt did not have to be computed. It is set at its first step."""

    def move_to(self, phase: RequestPhase) -> None:
        """Changes the phase. A move that the table lacks is logged, and the request loads no more."""
        if phase is not RequestPhase.FINISHED and phase not in MOVES[self.phase]:
            self.no_load = self.no_load or MissReason.SKIPPED
            log.fault(UNEXPECTED_MOVE, self.phase.name, phase.name)
        self.phase = phase

    def answer_with(self, answer: MatchResult) -> None:
        """Remembers what vLLM is told, and moves to the phase that this implies."""
        if isinstance(answer, Deferral):
            if answer is not self.admission.answer:
                log.debug("kvpool defers request %s: %s.", self.request.request_id, answer.value)
            self.move_to(RequestPhase.PREFETCHING if answer is Deferral.PREFETCH else RequestPhase.LOOKING_UP)
        else:
            self.move_to(RequestPhase.OFFERED if isinstance(answer, HitOffer) else RequestPhase.MISSED)
        self.admission.answer = answer


UNEXPECTED_MOVE = (
    "vLLM has moved a request from %s to %s, which kvpool does not expect. It loads nothing more."
)
