"""What the servers allow and how they evict, read at each connection, and the warnings that follow."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvpool_backends.valkey.resp import ErrorReply, NodeConnections, info_fields
from kvpool_backends.valkey.topology import UNUSED_NAME

ENOUGH_SAMPLES = 32
"""The server evicts at random among about the oldest one in `maxmemory-samples` of its keys. Those prompts
have gaps, and what follows a gap cannot be hit."""

_TRIALS = ((b"TOUCH", UNUSED_NAME), (b"MGET", UNUSED_NAME), (b"MSET", UNUSED_NAME, b"", UNUSED_NAME))
"""The commands that an ACL written for release 0.1.0 lacks. This MSET lacks a value, so it writes nothing."""
_EXPIRY_TRIALS = ((b"TOUCH", UNUSED_NAME), (b"MULTI",), (b"EXEC",))
_DENIALS = ("NOPERM", "unknown command", "unsupported")


@dataclass(frozen=True)
class ServerSurvey:
    """The findings for all nodes together."""

    capacity: int | None = None
    denied: frozenset[bytes] = frozenset()
    """The commands that the store would use, and must do without."""
    warnings: tuple[str, ...] = ()

    @property
    def reads_split(self) -> bool:
        return not self.denied & {b"MGET", b"MULTI", b"EXEC"}

    @property
    def writes_split(self) -> bool:
        return self.denied <= {b"TOUCH"}


def survey(nodes: Sequence[NodeConnections], has_expiry: bool) -> ServerSurvey:
    memories = [info_fields(node.ask(b"INFO", b"memory")) for node in nodes]
    limits = [int(memory.get("maxmemory", 0)) for memory in memories]
    capacity = sum(limits) if limits and all(limits) else None
    policies = [memory.get("maxmemory_policy", "") for memory in memories if memory]
    evicting = ("allkeys", "volatile") if has_expiry else ("allkeys",)
    warnings = []
    if not all(capacity and policy.startswith(evicting) for policy in policies):
        warnings.append("The server will not evict: set its maxmemory, and maxmemory-policy allkeys-lru.")
    elif (samples := min(map(_samples, nodes), default=ENOUGH_SAMPLES)) < ENOUGH_SAMPLES:
        warnings.append(
            f"With maxmemory-samples {samples}, eviction leaves gaps in prompts, and a full server wastes "
            "up to a quarter of its memory. Set its maxmemory-samples to 64."
        )
    trials = _EXPIRY_TRIALS if has_expiry else _TRIALS
    denied = frozenset(command for node in nodes for command in _denied(node, trials))
    if denied:
        rights = " ".join(f"+{command.decode().lower()}" for command in sorted(denied))
        warnings.append(
            f"The store works, but holds fewer prompts than it could: give its ACL user {rights}."
        )
    return ServerSurvey(capacity, denied, tuple(warnings))


def _samples(node: NodeConnections) -> int:
    """Returns `maxmemory-samples`. Where the user may not read it, it is taken to be enough."""
    reply = node.ask(b"CONFIG", b"GET", b"maxmemory-samples")
    return int(reply[1]) if isinstance(reply, list) and reply else ENOUGH_SAMPLES


def _denied(node: NodeConnections, trials: Sequence[Sequence[bytes]]) -> list[bytes]:
    return [
        trial[0]
        for trial, reply in zip(trials, node.ask_all(trials), strict=True)
        if isinstance(reply, ErrorReply) and any(denial in reply.message for denial in _DENIALS)
    ]
