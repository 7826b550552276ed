"""Adds requests' reports up: in all, by model and by tenant. Every table is bounded."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvpool.traffic.report import RequestReport

K = TypeVar("K")
V = TypeVar("V")

MAX_MODELS = 64
MAX_TENANTS = 4096
MAX_NAMESPACES_PER_MODEL = 16
OTHER_TIER = "other"
"""Stands for the tiers that only an engine's other hosts have."""


@dataclass
class TokenCounts:
    """What some requests have asked of the pool, and got."""

    requests: int = 0
    prompt_tokens: int = 0
    lookup_tokens: int = 0
    handover_tokens: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)

    def add(self, report: RequestReport, hits: Counter[str]) -> None:
        self.requests += 1
        self.prompt_tokens += report.prompt_tokens
        self.lookup_tokens += report.lookup_tokens
        self.handover_tokens += hits.total() if report.is_handover else 0
        self.hit_tokens.update(hits)

    def as_json(self) -> dict[str, Any]:
        return {
            "requests": self.requests,
            "prompt_tokens": self.prompt_tokens,
            "engine_hit_tokens": self.prompt_tokens - self.lookup_tokens,
            "lookup_tokens": self.lookup_tokens,
            "hit_tokens": dict(self.hit_tokens),
            "handover_tokens": self.handover_tokens,
            "token_hit_rate": self.hit_tokens.total() / self.lookup_tokens if self.lookup_tokens else 0.0,
        }


@dataclass
class ModelCounts:
    """One model's tokens, and how long its engines take to compute a token and have taken to load."""

    tokens: TokenCounts = field(default_factory=TokenCounts)
    namespaces: dict[bytes, None] = field(default_factory=dict)
    bytes_per_token: int = 0
    load_seconds: float = 0.0
    _tokens_squared: int = 0
    _tokens_by_seconds: float = 0.0

    def note_costs(self, report: RequestReport) -> None:
        _row(self.namespaces, report.model.namespace, lambda: None, MAX_NAMESPACES_PER_MODEL)
        self.bytes_per_token = report.model.bytes_per_token
        self.load_seconds += 0 if report.is_handover else report.load_seconds
        self._tokens_squared += report.prefill_tokens**2
        self._tokens_by_seconds += report.prefill_tokens * report.prefill_seconds

    @property
    def seconds_saved(self) -> float | None:
        """How long the hits would have taken to compute, less their loads. None until a prefill is timed.

        The speed is a least-squares fit, so long prefills decide it. Short ones are mostly fixed costs.
        """
        if not (spared := self.tokens.hit_tokens.total() - self.tokens.handover_tokens):
            return 0.0
        if not self._tokens_squared:
            return None
        return spared * self._tokens_by_seconds / self._tokens_squared - self.load_seconds

    def as_json(self) -> dict[str, Any]:
        return self.tokens.as_json() | {
            "seconds_saved": self.seconds_saved,
            "bytes_per_token": self.bytes_per_token,
            "namespaces": [namespace.hex() for namespace in self.namespaces],
        }


class TrafficCounts:
    """The counts of all requests, and of the models and tenants that were seen last."""

    def __init__(self) -> None:
        self.total = TokenCounts()
        self.models: dict[str, ModelCounts] = {}
        self.tenants: dict[bytes, TokenCounts] = {}

    def add(self, report: RequestReport, tiers: Container[str]) -> None:
        model = _row(self.models, report.model.name, ModelCounts, MAX_MODELS)
        model.note_costs(report)
        if not report.prompt_tokens:
            return
        hits: Counter[str] = Counter()
        for tier, tokens in report.hit_tokens.items():
            hits[tier if tier in tiers else OTHER_TIER] += tokens
        for counts in self.total, model.tokens, _row(self.tenants, report.tenant, TokenCounts, MAX_TENANTS):
            counts.add(report, hits)


def _row(table: dict[K, V], name: K, new: Callable[[], V], most: int) -> V:
    """Returns a row, and makes it the table's last. Past `most` rows, the first is dropped."""
    row = table[name] = table.pop(name) if name in table else new()
    if len(table) > most:
        del table[next(iter(table))]
    return row
