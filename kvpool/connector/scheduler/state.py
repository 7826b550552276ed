"""What the scheduler's side remembers of one request."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import NonNegativeInt, Strict, TypeAdapter, ValidationError
from vllm.v1.request import Request

from kvpool.connector.scheduler.lookup import RequestLookup
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

NEVER = 2**62
HANDOVER = "kvpool_tokens"
"""In `kv_transfer_params`: the tokens that a prefill instance is saving, for the decode one to wait for."""

_FLAG = TypeAdapter(bool)
_COUNT = TypeAdapter(int)
_LIMIT: TypeAdapter[int] = TypeAdapter(Annotated[NonNegativeInt, Strict()])


@dataclass(frozen=True)
class HitOffer:
    """A hit that vLLM has been told of. Only the allocation that follows makes it binding."""

    local_tokens: int
    start: int
    end: int
    tier: str
    layerwise: bool = False


@dataclass(eq=False)
class PendingPrefetch:
    """A hold job for a hit, from chunk `start` to `end`."""

    start: int
    end: int
    size: int
    deadline: float
    job: int = -1
    ok: bool | None = None
    seconds: float = 0.0


@dataclass(eq=False)
class AdmissionState:
    """One wait for admission. A request that is preempted, or whose load failed, makes another."""

    lookup: RequestLookup | None = None
    asked: float | None = None
    """When vLLM first asked for this lookup's answer."""
    local_tokens: int = 0
    offer: HitOffer | None = None
    miss: str = "not_ready"
    """Why the tokens past the offer are not loaded."""
    hold: PendingPrefetch | None = None
    wants_hold_since: float | None = None
    gave_up_holding: bool = False
    idle_refusals: int = 0
    is_answered: bool = False
    """vLLM had an answer when it last asked. If it asks again, it has found no room for the request."""


@dataclass(eq=False, slots=True)
class RequestState:
    request: Request
    arrived: float
    no_load: str | None
    """Why it must not load, if it must not."""
    save_limit: int
    """Tokens past this are not saved."""
    handover_tokens: int
    attempt: AdmissionState | None = field(default_factory=AdmissionState)
    """None from admission until vLLM asks again."""
    lookup: RequestLookup | None = None
    """The lookup of the last admission, which tells saves what the store has. None: nothing is saved."""
    tier: str = ""
    loaded_tokens: int = 0
    vouched_tokens: int = 0
    """Where that admission's hit came from, its length, and how far the local cache and our load reach."""
    admission: RequestLookup | None = None
    """The lookup of the last admission, whether or not anything is saved. It has the request's content."""
    first_step: int = 0
    """The first step that computed it since that admission."""
    has_local_hit: bool = False
    computing: bool = False
    """It has been scheduled since that admission, so its blocks hold what `num_computed_tokens` says."""
    next_chunk: int = 0
    head_checked: bool = False
    counted: bool = False
    """Its next admission follows a failed load, whose tokens the statistics have counted already."""


def track(request: Request, now: float, loads: bool) -> RequestState:
    params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
    limit = 0 if _read(params, "skip_save", _FLAG) else _read(params, "max_offload_tokens", _LIMIT)
    skips = not loads or _read(params, "skip_load", _FLAG)
    return RequestState(
        request,
        now,
        no_load="skipped" if skips else None,
        save_limit=NEVER if limit is None else limit,
        handover_tokens=_read(params, HANDOVER, _COUNT) or 0,
    )


def _read(params: dict[str, Any], name: str, kind: TypeAdapter[Any]) -> Any:
    try:
        return kind.validate_python(params[name]) if params.get(name) is not None else None
    except ValidationError:
        log.fault("A request's kv_transfer_params has a bad value for %s, which is ignored.", name)
        return None
