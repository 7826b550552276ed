"""The lifecycle under any order of events, beside a model of what two ranks hold."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvpool.config import Settings
from kvpool.connector.encoder import lifecycle
from kvpool.connector.encoder.lifecycle import ENDS, RECORD_SECONDS, TransferLifecycle, TransferState
from kvpool.connector.encoder.storage import EncodingManifest
from kvpool.connector.job_tracker import JobTracker
from kvpool.transfer import JobResult
from kvpool.utils.stats import StatsRecorder

RANKS, BUDGET = 2, 10
SIZES = {b"a": 3, b"b": 4, b"c": 5, b"d": 3, b"huge": 11}
WAIT, LOOKUP, HOLD, JOB = 4, 1, 2, 8
SETTINGS = Settings.of(
    {
        "lookup_timeout": LOOKUP,
        "hold_timeout": HOLD,
        "job_timeout": JOB,
        "encoder": {"resident_memory": BUDGET, "wait_timeout": WAIT},
    }
)
picks = st.integers(0, 7)
mostly = st.sampled_from([True, True, True, False])


def manifest(chunk_key):
    return EncodingManifest("torch.uint8", (SIZES[chunk_key],), bytes(16))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = JobTracker(RANKS)
        self.life = TransferLifecycle(SETTINGS, self.ledger, StatsRecorder())
        self.now = 0.0
        self.claims, self.ends = [], {}
        self.lookups, self.answered = [], []
        self.holds, self.reports, self.unreported = {}, {}, []
        self.idle = []
        """The resident transfers, longest unused first."""

    def states(self, but=None):
        return [claim.state for claim in self.claims if claim is not but]

    def snapshot(self):
        transfers = {chunk_key: transfer.state for chunk_key, transfer in self.life.transfers.items()}
        return self.states(), transfers, self.life.used_bytes

    # Requests.

    @rule(chunk_key=st.sampled_from(list(SIZES)), waits=st.booleans(), can_encode=st.booleans())
    def claim(self, chunk_key, waits=False, can_encode=True):
        claim = self.life.claim(chunk_key, SIZES[chunk_key], self.now, waits=waits, can_encode=can_encode)
        assert {c.transfer for c in self.claims if not c.end and c.transfer.chunk_key == chunk_key} <= {
            claim.transfer
        }
        self.claims.append(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks, urgent=mostly)
    def advance(self, pick, urgent=True):
        claim, before = self.claims[~pick % len(self.claims)], list(self.idle)
        self.life.advance(claim, self.now, urgent=urgent)
        if evicted := [transfer for transfer in before if transfer.state in ENDS]:
            assert evicted == before[: len(evicted)]
            assert self.life.used_bytes + evicted[-1].size > BUDGET, "It evicted more than it had to"

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def cancel(self, pick):
        claim = self.claims[~pick % len(self.claims)]
        others = self.states(but=claim)
        self.life.drop(claim)
        assert claim.state in ENDS and self.states(but=claim) == others

    @rule(chunk_key=st.sampled_from(list(SIZES)), done=mostly, failing=st.sampled_from([None] * 4 + [0, 1]))
    def hit(self, chunk_key, done, failing=None):
        """The usual order of events, which chance alone seldom completes."""
        self.claim(chunk_key)
        self.step(0.2)
        transfer = self.claims[-1].transfer
        if transfer in self.lookups:
            self.answer(self.lookups.index(transfer), "found")
        self.advance(0)
        self.step(0)
        for report in [report for report in self.unreported if report[0] == transfer.prefetch_job]:
            self.report(self.unreported.index(report), ok=report[1] != failing)
        self.ready_means_that_every_rank_holds_it()
        self.resident_items_are_listed()
        if done:
            self.cancel(0)

    @precondition(lambda self: len(self.claims) % 8 == 7)
    @rule()
    def reset(self):
        self.life.clear()
        assert not self.life.transfers

    # Time, the store and the ranks.

    @rule(seconds=st.sampled_from([0, 0.2, 0.2, LOOKUP, WAIT, RECORD_SECONDS]))
    def step(self, seconds):
        self.now += seconds
        due = self.life.take_lookups(self.now)
        assert not set(due) & set(self.lookups)
        self.lookups += due
        releases, holds = self.life.take_jobs()
        for hold in holds:
            self.holds[hold.id] = hold.chunk_key
            self.unreported += [(hold.id, rank) for rank in range(RANKS)]
        for job in releases:
            del self.holds[job]  # So a hold is released once at most.
        assert sum(SIZES[chunk_key] for chunk_key in self.holds.values()) == self.life.used_bytes
        assert all(ended > self.now - RECORD_SECONDS for _, ended in self.life.records.values())

    @precondition(lambda self: self.lookups)
    @rule(pick=picks, result=st.sampled_from(["found", "found", "absent", "error"]))
    def answer(self, pick, result):
        transfer = self.lookups.pop(pick % len(self.lookups))
        patient = [claim for claim in transfer.claims if self.now < (claim.producer_deadline or 0)]
        found = manifest(transfer.chunk_key) if result == "found" else None
        self.life.looked_up(transfer, found, self.now, result == "error")
        assert not any(claim.end for claim in patient if result != "error" or not claim.can_encode)
        self.answered.append(transfer)

    @precondition(lambda self: self.unreported)
    @rule(pick=picks, ok=mostly)
    def report(self, pick, ok):
        job, rank = self.unreported.pop(pick % len(self.unreported))
        self.reports[job, rank] = ok
        before = self.snapshot()
        self.ledger.record(rank, JobResult(job, ok))
        assert job in self.holds or self.snapshot() == before

    @precondition(lambda self: self.answered)
    @rule(flag=st.booleans())
    def repeat_every_event(self, flag):
        before = self.snapshot()
        for transfer in set(self.answered) - set(self.lookups):
            self.life.looked_up(transfer, manifest(transfer.chunk_key) if flag else None, self.now, not flag)
        for (job, rank), ok in self.reports.items():
            self.ledger.record(rank, JobResult(job, not ok))
        assert self.snapshot() == before

    # What always holds.

    @invariant()
    def ready_means_that_every_rank_holds_it(self):
        for transfer in self.life.transfers.values():
            if transfer.state in (TransferState.READY, TransferState.RESIDENT):
                assert self.holds[transfer.prefetch_job] == transfer.chunk_key
                assert all(self.reports.get((transfer.prefetch_job, rank)) for rank in range(RANKS))

    @invariant()
    def claims_and_transfers_agree(self):
        live = [claim for claim in self.claims if not claim.end]
        assert all(self.life.transfers[claim.transfer.chunk_key] is claim.transfer for claim in live)
        for transfer in self.life.transfers.values():
            assert transfer.claims == {claim for claim in live if claim.transfer is transfer}
            assert transfer.state not in ENDS and (transfer.state is TransferState.RESIDENT) != bool(
                transfer.claims
            )

    @invariant()
    def an_end_is_final(self):
        assert all(
            self.ends.setdefault(claim, claim.end) is claim.state for claim in self.claims if claim.end
        )

    @invariant()
    def the_budget_is_kept(self):
        counted = [t.size for t in self.life.transfers.values() if t.prefetch_job is not None]
        assert sum(counted) == self.life.used_bytes <= BUDGET

    @invariant()
    def resident_items_are_listed(self):
        resident = [t for t in self.life.transfers.values() if t.state is TransferState.RESIDENT]
        self.idle = [t for t in dict.fromkeys([*self.idle, *resident]) if t in resident]

    def teardown(self):
        """Even if the store and the ranks fall silent, every wait ends and nothing stays reserved."""
        for _ in range(2 * len(SIZES)):
            self.step(JOB)
            for claim in self.claims:
                self.life.advance(claim, self.now)
        assert set(self.states()) <= {TransferState.READY, *ENDS}
        for claim in self.claims:
            self.life.drop(claim)
        assert {transfer.state for transfer in self.life.transfers.values()} <= {TransferState.RESIDENT}
        self.life.clear()
        self.step(RECORD_SECONDS)
        assert (self.holds, self.life.used_bytes, self.life.transfers, self.life.records) == ({}, 0, {}, {})


TestLifecycle = Machine.TestCase
TestLifecycle.settings = settings(
    max_examples=100,
    stateful_step_count=50,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)


def test_records_are_bounded_in_number():
    life = TransferLifecycle(SETTINGS, JobTracker(RANKS), StatsRecorder())
    chunk_keys = [number.to_bytes(4) for number in range(lifecycle.MAX_RECORDS + 1)]
    for chunk_key in chunk_keys:
        life.drop(life.claim(chunk_key, 1, 0, waits=True, can_encode=True))
    assert [life.state_of(chunk_key) for chunk_key in chunk_keys] == [None] + [
        TransferState.CANCELLED
    ] * lifecycle.MAX_RECORDS


def test_a_long_wait_for_room_leaves_the_load_its_own_time():
    machine = Machine()
    for chunk_key in (b"b", b"c", b"a"):
        machine.hit(chunk_key, done=False)
    late = machine.claims[-1]
    assert late.state is TransferState.AVAILABLE
    machine.cancel(1)
    machine.step(HOLD)
    machine.advance(0)
    assert late.state is TransferState.LOADING
    machine.step(HOLD)
    machine.advance(0)
    assert late.state is TransferState.EXPIRED


@pytest.mark.parametrize("rank", range(RANKS))
def test_one_ranks_failure_fails_the_transfer_and_frees_its_room(rank):
    machine = Machine()
    machine.hit(b"a", done=False, failing=rank)
    machine.step(0)
    assert (machine.states(), machine.holds) == ([TransferState.FAILED], {})


def test_a_lookup_that_began_before_the_producers_deadline_does_not_end_the_wait():
    machine = Machine()
    machine.claim(b"a", waits=True)
    machine.step(WAIT - 0.25)
    for state in TransferState.WAITING, TransferState.EXPIRED:
        machine.step(0.5)
        machine.answer(0, "absent")
        assert machine.states() == [state]


def test_a_request_without_its_media_outwaits_a_slow_lookup_and_a_slow_load():
    machine = Machine()
    for can_encode in True, False:
        machine.claim(b"a", waits=True, can_encode=can_encode)
    machine.step(0)
    machine.step(LOOKUP)
    assert machine.states() == [TransferState.EXPIRED, TransferState.WAITING]
    machine.answer(0, "found")
    for seconds, state in (
        (0, TransferState.LOADING),
        (HOLD, TransferState.LOADING),
        (JOB - HOLD, TransferState.EXPIRED),
    ):
        machine.step(seconds)
        machine.advance(0)
        assert machine.claims[-1].state is state


def test_time_in_the_queue_counts_against_no_deadline():
    machine = Machine()
    machine.claim(b"a")
    machine.step(0)
    machine.answer(0, "found")
    for urgent in False, False, True:
        machine.step(JOB)
        machine.advance(0, urgent)
    assert machine.states() == [TransferState.LOADING]
