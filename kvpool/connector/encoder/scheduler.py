"""The scheduler's side of the encoder cache: it turns requests into claims, and each step into jobs.

Every method runs on the scheduler's thread, except those that say otherwise. The lookup threads talk to the
store and read adapters' files, and hand their results back through a deque.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from vllm.config import VllmConfig
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvpool.config import Settings
from kvpool.connector.adapters import Adapters
from kvpool.connector.encoder import entries
from kvpool.connector.encoder.engine import encoder_namespace, encoder_ranks
from kvpool.connector.encoder.items import Item, Tracked
from kvpool.connector.encoder.lifecycle import ENDS, Claim, Lifecycle, State, Transfer
from kvpool.connector.encoder.messages import EncoderJobs, EncoderReports, SaveEntry
from kvpool.connector.ledger import Ledger
from kvpool.connector.lookups import THREADS
from kvpool.errors import StoreError
from kvpool.keys import Stem
from kvpool.log import Log
from kvpool.namespace import Namespace
from kvpool.records import Recorder
from kvpool.stats import Stats
from kvpool.store import Client, Role, open_store
from kvpool.transfer import Report
from kvpool.transfer.lane import Lane

log = Log(__name__)


class Scheduler:
    cached_rows: Callable[[Request, int], int | None] = staticmethod(lambda request, index: None)
    """What the engine's own encoder cache has of an item."""

    def __init__(self, config: VllmConfig, settings: Settings, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        transfer, lora = config.ec_transfer_config, config.lora_config
        self._produces, self._consumes = transfer.is_ec_producer, transfer.is_ec_consumer
        lookahead = max(config.num_lookahead_tokens + 1, config.num_prefill_lookahead_tokens)
        self._step_tokens = config.scheduler_config.max_num_batched_tokens + lookahead
        self._adapters = Adapters(config) if lora and lora.enable_tower_connector_lora else None
        self.resolver = PlaceholderMetadataResolver(config.model_config)
        self._shared = encoder_namespace(config, settings)
        self.namespace: Namespace | None = self._shared
        """None from a reset until the workers have checked their weights."""
        self.store = open_store(Client(settings, Role.LOOKUP, stats, ranks=config.parallel_config.world_size))
        self._lane = Lane("encoder-lookup", THREADS)
        self._recorder = Recorder(self.store, self._lane.submit)
        self._results: deque[Callable[[], None]] = deque()
        self.ledger = Ledger(encoder_ranks(config))
        self.lifecycle = Lifecycle(settings, self.ledger, stats)
        self.requests: dict[str, Tracked] = {}
        self._admitted: Tracked | None = None
        self._steps = 0
        self._jobs = EncoderJobs()
        self._saving: set[Stem] = set()
        self._weights_check: int | None = None
        info = self.store.info()
        log.info("kvpool encoder cache: namespace %s, in %s.", self._shared.id.hex(), info.description)
        for warning in info.warnings:
            log.warning("%s", warning)

    def arrived(self, request: Request) -> Tracked:
        """Starts the lookups, so that they overlap the request's time in the queue."""
        tracked = self.requests[request.request_id] = Tracked(request)
        now = time.monotonic()
        if self._adapters and request.lora_request:
            self._adapters.saw(request.lora_request)
            tracked.salt, tracked.salt_deadline = None, now + self._settings.job_timeout
            self._lane.submit(partial(self._identify, self._adapters, tracked))
        tracked.catch_up(self.resolver)
        if self._keyed(tracked, now) and self._consumes:
            for item in tracked.items.values():
                self._claim(tracked, item, now)
            self._look_up(now)
        self._recorder.tend(self.namespace, now)
        return tracked

    def admits(self, request: Request, computed: int) -> bool:
        """Whether each item that the request's next step can reach is held, or will not come."""
        tracked = self._admitted = self.requests.get(request.request_id) or self.arrived(request)
        features, now = request.mm_features, time.monotonic()
        first, end = get_mm_features_in_window(features, computed, computed + self._step_tokens)
        if first == len(features) and not tracked.claims:
            return True
        self._take_results()
        tracked.catch_up(self.resolver)
        if self.namespace is None and self._weights_check is None:
            # No sooner: a request can arrive while the weights are off the device, or yet to be replaced.
            self._weights_check = self._jobs.weights_check = self.ledger.open(self._weights_checked)
        if not self._keyed(tracked, now):
            return False
        for item in [item for item in tracked.claims if item.last < first or not item.shareable]:
            self.lifecycle.drop(tracked.claims.pop(item))
        if not self._consumes:
            return True
        # Time in the queue, where vLLM does not consider a request, counts against no deadline to hold.
        at_front, tracked.last_step = tracked.last_step >= self._steps - 1, self._steps
        needed = dict.fromkeys(tracked.places[first:end])
        # What the step after it can reach is loaded too, but not waited for.
        ahead = get_mm_features_in_window(features, computed, computed + 2 * self._step_tokens)[1]
        settled, evicts = True, False
        for item in dict.fromkeys(tracked.places[first:ahead]):
            claim = self._claim(tracked, item, now, even_if_cached=evicts and item in needed)
            evicts |= self.cached_rows(request, item.last) is None
            if claim:
                self.lifecycle.advance(claim, now, urgent=at_front and item in needed)
            if claim and item in needed:
                claim = self._last_chance(tracked, item, now) or claim
                settled &= claim.state is State.READY or claim.state in ENDS
        return settled

    def holds(self, identifier: str) -> bool:
        """vLLM does not say for which request it asks, but it is always the last one it asked to admit."""
        tracked = self._admitted
        claim = tracked.claims.get(tracked.items[identifier]) if tracked else None
        if claim and claim.end and not claim.can_encode:
            self._stats.count("misses", label=claim.end.value)
            log.fault("A request fails: it has no media, and its encoding's transfer is %s.", claim.end.value)
        return claim is not None and claim.state is State.READY

    def allocated(self, request: Request, index: int) -> None:
        """vLLM calls this both for an item that `holds` promised and for one that it will encode."""
        tracked = self.requests[request.request_id]
        item = tracked.places[index]
        if (claim := tracked.claims.pop(item, None)) is None:
            return
        if claim.state is State.READY and claim.transfer.hold is not None:
            self._jobs.loads[item.identifier] = claim.transfer.hold
            item.pooled = True
        else:
            self._stats.count("misses", label=(claim.end or State.CANCELLED).value)
        self.lifecycle.drop(claim)

    def step(self, output: SchedulerOutput) -> EncoderJobs:
        self._admitted = None
        self._steps += 1
        self._look_up(time.monotonic())
        if self._produces and self.requests:
            for request_id, tokens in output.num_scheduled_tokens.items():
                if tracked := self.requests.get(request_id):
                    self._offer(tracked, tokens)
        jobs, self._jobs = self._jobs, EncoderJobs()
        for identifier in output.free_encoder_mm_hashes:
            jobs.loads.pop(identifier, None)  # Its request was preempted, and nothing would free it again.
        self._stats.count("hits", len(jobs.loads))
        jobs.releases, jobs.holds = self.lifecycle.take_jobs()
        return jobs

    def heard(self, reports: EncoderReports) -> None:
        for rank, report in reports.by_rank:
            self.ledger.record(rank, report)
        if reports.was_reset and self.namespace:
            self.reset()

    def finished(self, request: Request) -> None:
        if tracked := self.requests.pop(request.request_id, None):
            for claim in tracked.claims.values():
                self.lifecycle.drop(claim)

    def reset(self) -> None:
        """The weights may have changed. Nothing is loaded or saved until the workers have checked them."""
        self.namespace = self._weights_check = None
        self.lifecycle.clear()
        for tracked in self.requests.values():
            tracked.claims.clear()

    def close(self) -> None:
        self._lane.close()
        self.store.close()

    def _keyed(self, tracked: Tracked, now: float) -> bool:
        """Whether it is known under which keys this request's items lie."""
        reading = tracked.salt_deadline is not None and now < tracked.salt_deadline
        return self.namespace is not None and not reading

    def _weights_checked(self, report: Report) -> None:
        if report.job == self._weights_check:
            self.namespace = self._shared if report.ok else self._shared.private("weights changed")
            if not report.ok:
                log.warning(
                    "The weights have changed, so kvpool shares this engine's encodings with no other."
                )

    def _stem(self, tracked: Tracked, item: Item) -> Stem | None:
        adapter = tracked.request.lora_request
        if self.namespace is None or tracked.salt is None or not item.shareable:
            return None
        if self._adapters and adapter and not self._adapters.unchanged(adapter):
            return None
        return entries.entry_stem(self.namespace.id, item.identifier, item.modality, item.rows, tracked.salt)

    def _claim(self, tracked: Tracked, item: Item, now: float, even_if_cached: bool = False) -> Claim | None:
        """The request's claim on an item, unless the engine has the item or the pool cannot.

        `even_if_cached` is for an item that vLLM may evict in this very step, to fit an earlier one.
        """
        request = tracked.request
        cached = self.cached_rows(request, item.last) is not None
        if cached and not even_if_cached:
            if claim := tracked.claims.pop(item, None):
                self.lifecycle.drop(claim)
        elif item not in tracked.claims and self.namespace and (stem := self._stem(tracked, item)):
            # An instance that encodes for itself expects a producer only if the request speaks of one.
            expected = not self._produces or not item.can_encode or bool(request.ec_transfer_params)
            waits = expected and not cached and "private" not in self.namespace.facts
            tracked.claims[item] = self.lifecycle.claim(
                stem, item.rows, now, waits=waits, can_encode=item.can_encode
            )
        return tracked.claims.get(item)

    def _last_chance(self, tracked: Tracked, item: Item, now: float) -> Claim | None:
        """A request that would fail asks once more: its claim may have ended long before its turn came."""
        claim = tracked.claims[item]
        if not claim.end or item.can_encode or item.retried:
            return None
        item.retried = True
        claim = self.lifecycle.claim(claim.transfer.stem, item.rows, now, waits=False, can_encode=False)
        tracked.claims[item] = claim
        return claim

    def _offer(self, tracked: Tracked, tokens: int) -> None:
        """Saves what this step uses, even if it was encoded earlier: the pool may have lost it since."""
        request, start = tracked.request, tracked.request.num_computed_tokens
        first, end = get_mm_features_in_window(request.mm_features, start, start + tokens)
        for item in tracked.places[first:end]:
            if item.pooled or self.cached_rows(request, item.last) != item.rows:
                continue
            item.pooled = True
            stem = self._stem(tracked, item)
            if stem and stem not in self._saving and item.identifier not in self._jobs.loads:
                self._saving.add(stem)
                job = self.ledger.open(partial(self._saved, stem))
                self._jobs.saves.append(SaveEntry(job, item.identifier, stem, item.rows))

    def _saved(self, stem: Stem, report: Report) -> None:
        self._saving.remove(stem)
        if report.ok:
            self._stats.count("saves")
            self._stats.observe("save_seconds", report.seconds)
        else:
            self._stats.count("failures", label="save")

    def _take_results(self) -> None:
        for _ in range(len(self._results)):
            self._results.popleft()()

    def _look_up(self, now: float) -> None:
        self._take_results()
        for transfer in self.lifecycle.take_lookups(now):
            self._lane.submit(partial(self._find, transfer))

    def _find(self, transfer: Transfer) -> None:
        """On a lookup thread."""
        manifest, failed = None, True
        try:
            if transfer.state is State.WAITING:
                manifest, failed = entries.find(self.store, transfer.stem, transfer.rows), False
        except StoreError as error:
            self._stats.count("failures", label="lookup")
            log.fault("A kvpool lookup of an encoding failed: %s", error)
        finally:
            self._results.append(
                lambda: self.lifecycle.looked_up(transfer, manifest, time.monotonic(), failed)
            )

    def _identify(self, adapters: Adapters, tracked: Tracked) -> None:
        """On a lookup thread."""
        try:
            tracked.salt = adapters.salt(tracked.request.lora_request)
        finally:
            tracked.salt_deadline = None
