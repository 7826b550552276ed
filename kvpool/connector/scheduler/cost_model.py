"""Estimates from measurements how long loading a hit takes, and how long computing it again."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvpool.transfer.jobs import TOO_SLOW, JobResult

QUICK_SECONDS = 0.05
"""A load that takes less than this is never declined. Its timing is mostly noise."""
DETOUR_SECONDS = 0.02
"""What a load costs its request beside the transfer: a further step, and the pauses around that."""
STEADY_SECONDS = 0.2
"""A load that takes this long shows its link's speed, whatever its size."""
CERTAIN_SECONDS = 1.0
"""One load that takes this long is evidence enough. Shorter ones count only in pairs."""
ASSUMED_TOKENS_PER_SECOND = 2000
ASSUMED_LEAST_SECONDS = 5.0
"""Until it has timed a prefill, an engine is taken to be slow: this fast, and no hit quicker than this."""
TRIAL_SHARE = 0.1
"""To time a prefill, a request may spend this share of its load's time on computing."""
SAVE_MARGIN = 4
"""Until a tier has been read, it is taken to deliver at most so many times faster than it takes saves."""
PROBE_SECONDS = 5.0
"""While a tier's hits are declined, its speed is measured this often, to notice that it has recovered."""


class _Sample(NamedTuple):
    sequence: int
    size: int
    rate: float
    """Seconds for each byte or token."""
    is_steady: bool = False


class _History:
    """The latest samples for each power of two of size, so that small jobs do not push out a large one."""

    def __init__(self, keep: int) -> None:
        self._keep, self._sequence = keep, itertools.count()
        self._samples: dict[int, deque[_Sample]] = defaultdict(lambda: deque(maxlen=keep))

    def add(self, size: int, rate: float, is_steady: bool = False) -> None:
        self._samples[size.bit_length()].append(_Sample(next(self._sequence), size, rate, is_steady))

    def all(self) -> list[_Sample]:
        """Returns the samples, oldest first."""
        return sorted(itertools.chain(*self._samples.values()))

    def latest(self, size: int) -> list[_Sample]:
        """Returns the latest samples of jobs that were at least half as large, or steady.

        Others would mislead: a small load is mostly latency, and a short prefill attends to less.
        """
        return [each for each in self.all() if each.is_steady or 2 * each.size >= size][-self._keep :]


class LoadCostModel:
    """Remembers how fast this engine prefills, and how fast it loads from each tier."""

    def __init__(self) -> None:
        self._prefills = _History(5)
        self._loads: dict[str, _History] = defaultdict(lambda: _History(2))
        self._save_seconds_per_block = 0.0

    def on_save_timed(self, seconds_per_block: float) -> None:
        self._save_seconds_per_block = seconds_per_block

    def on_prefill_ended(self, tokens: int, seconds_per_token: float) -> None:
        if seconds_per_token > 0:
            self._prefills.add(tokens, seconds_per_token)

    def on_fetch_ended(self, tier: str, size: int, result: JobResult) -> None:
        """Notes the speed that a load, a prefetch or a probe of `size` bytes from this tier has seen."""
        if not result.link_seconds:
            return
        was_cut = result.reason == TOO_SLOW
        seconds = min(result.seconds, result.link_seconds)
        for _ in range(2 if was_cut or seconds >= CERTAIN_SECONDS else 1):
            self._loads[tier].add(size, result.link_seconds / size, was_cut or seconds >= STEADY_SECONDS)

    def compute_seconds(self, tokens: int) -> float:
        """Returns how long the engine would take to compute these tokens, with nothing else to do.

        With only far shorter prefills to go by, it may be off either way: they attend to less, and their
        steps' fixed cost falls on fewer tokens. `trial_tokens` mends that.
        """
        if not (samples := self._prefills.all()):
            return max(tokens / ASSUMED_TOKENS_PER_SECOND, ASSUMED_LEAST_SECONDS)
        comparable = self._prefills.latest(min(tokens, max(each.size for each in samples)))
        return tokens * min(each.rate for each in comparable)

    def is_worth_loading(self, tier: str, size: int, tokens: int) -> bool:
        """Returns False if recent fetches from this tier show that computing these tokens is quicker."""
        return self._load_seconds(tier, size) <= self._longest_load(tokens)

    def may_be_worth_loading(self, tier: str, size: int, blocks: int, tokens: int) -> bool:
        """Returns the same as `is_worth_loading`, but judges a tier that has never been read by its saves."""
        if self._loads[tier].all():
            return self.is_worth_loading(tier, size, tokens)
        seconds = blocks * self._save_seconds_per_block / SAVE_MARGIN
        return seconds <= self._longest_load(tokens)

    def trial_tokens(self, tier: str, size: int, tokens: int) -> int:
        """Returns how many of a slow hit's tokens to compute, if no prefill has been long enough to judge it.

        On a warm pool an engine may compute nothing but questions, and loads teach nothing about computing.
        """
        longest = max(self._prefills.all(), key=attrgetter("size"), default=None)
        rate = longest.rate if longest else 1 / ASSUMED_TOKENS_PER_SECOND
        trial = min(int(TRIAL_SHARE * self._load_seconds(tier, size) / rate), tokens // 4)
        return trial if longest is None or trial >= 4 * longest.size else 0

    def _longest_load(self, tokens: int) -> float:
        return max(self.compute_seconds(tokens) - DETOUR_SECONDS, QUICK_SECONDS)

    def _load_seconds(self, tier: str, size: int) -> float:
        """Returns how long so many bytes would take from this tier, or 0 if there is too little to go by."""
        history = self._loads[tier]
        if len(evidence := history.latest(size)) < 2:
            return 0.0
        # Any fetch since then that was faster, however small, shows that the link can do better.
        return size * min(each.rate for each in history.all() if each.sequence >= evidence[0].sequence)


@dataclass
class _Prefill:
    started: float
    tokens: int
    outputs_before: int
    engine_tokens: int = 0
    """What the engine has computed, of all requests, in the steps from its first to its last."""
    scheduled: int = 0


class PrefillTimer:
    """Times prefills for the cost model, from a request's first step to its next token."""

    def __init__(
        self, cost_model: LoadCostModel, on_timed: Callable[[Request, int, float], None] = lambda *_: None
    ) -> None:
        """`on_timed` hears of each prefill: its request, its tokens, and its share of the engine's time."""
        self._cost_model, self._on_timed = cost_model, on_timed
        self._prefills: dict[Request, _Prefill] = {}

    def note_started(self, request: Request, tokens: int, now: float) -> None:
        self._prefills[request] = _Prefill(now, tokens, request.num_output_tokens)

    def note_step(self, output: SchedulerOutput) -> None:
        for request, prefill in self._prefills.items():
            if prefill.scheduled < prefill.tokens:
                prefill.scheduled += output.num_scheduled_tokens.get(request.request_id, 0)
                prefill.engine_tokens += output.total_num_scheduled_tokens

    def note_ended(self, now: float) -> None:
        """Reports the prefills that have given a token since the last call."""
        for request in [each for each in self._prefills if self._has_ended(each)]:
            self.note_finished(request, now)

    def note_finished(self, request: Request, now: float) -> None:
        """Stops timing a request, and reports its prefill if that has given a token."""
        if request in self._prefills and self._has_ended(request):
            prefill = self._prefills[request]
            seconds_per_token = (now - prefill.started) / prefill.engine_tokens
            self._cost_model.on_prefill_ended(prefill.tokens, seconds_per_token)
            self._on_timed(request, prefill.tokens, prefill.tokens * seconds_per_token)
        self.forget(request)

    def forget(self, request: Request) -> None:
        self._prefills.pop(request, None)

    def _has_ended(self, request: Request) -> bool:
        return bool(request.num_output_tokens > self._prefills[request].outputs_before)
