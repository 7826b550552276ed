"""Faults put into kvpool on purpose. If the simulation passes with one of them, it is blind to that kind."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from kvpool.connector.job_tracker import JobTracker
from kvpool.connector.metrics import MissReason
from kvpool.connector.scheduler.chunk_keys import ChunkKeyBuilder
from kvpool.connector.scheduler.computed import ComputedBlocks
from kvpool.connector.scheduler.hits import HitChooser
from kvpool.connector.scheduler.holds import BlockHolds
from kvpool.connector.scheduler.load import LoadPlanner
from kvpool.connector.scheduler.prefetch import PrefetchManager
from kvpool.connector.scheduler.save import SavePlanner
from kvpool.connector.scheduler.scheduler import ConnectorScheduler
from kvpool.connector.scheduler.shared_loads import SharedLoads
from kvpool.connector.scheduler.state import RequestPhase
from kvpool.connector.scheduler.window_rule import WindowRule
from kvpool.connector.worker import worker as worker_module
from kvpool.connector.worker.sharding import LayerSlice, RankSharding
from kvpool.connector.worker.worker import ConnectorWorker
from kvpool.remote.header import ChecksumEnvelope
from kvpool.sharing.translation import LayoutTranslation
from kvpool.transfer.progress import JobProgress
from kvpool.transfer.receive import ReceivingThreads
from kvpool.transfer.send import SaveOperation

BREAKS = {}
"""By name, a function that returns the patch."""


def breaks(owner, name):
    """The decorated function replaces `owner.name`, and gets the original as its first argument."""

    def register(broken):
        def patch():
            original = getattr(owner, name)
            return mock.patch.object(owner, name, lambda *args, **more: broken(original, *args, **more))

        BREAKS[broken.__name__.replace("_", " ")] = patch
        return broken

    return register


@breaks(BlockHolds, "__init__")
def a_save_holds_no_blocks(original, holds, *args):
    original(holds, *args)
    holds._block_pool = SimpleNamespace(touch=len, free_blocks=list)


@breaks(SaveOperation, "_start_after")
def a_save_skips_its_fence(original, saving, fence):
    original(saving, None)


@breaks(SavePlanner, "advance")
def a_save_takes_tokens_not_yet_computed(original, saves, state, computed, **options):
    original(saves, state, computed + 16, **options)


@breaks(ReceivingThreads, "_usable_part")
def a_failed_get_is_ignored(original, threads, fetch, batch, *_):
    return batch


@breaks(ChecksumEnvelope, "open")
def checksums_are_not_checked(original, envelope, keys, plain, stored):
    return stored.starts


@breaks(ConnectorWorker, "get_transfer_results")
def a_rank_reports_a_load_twice(original, worker):
    results, again = original(worker), getattr(worker, "again", set())
    worker.again = set(results.finished_recving)
    results.finished_recving |= again
    return results


@breaks(JobTracker, "__init__")
def a_job_ends_with_its_first_rank(original, tracker, ranks):
    original(tracker, 1)


@breaks(ConnectorWorker, "_wait_for_layer")
def a_layer_does_not_wait_for_its_load(original, worker, layer):
    pass


@breaks(LoadPlanner, "_on_failure")
def a_failed_hit_is_offered_again(original, *_):
    return MissReason.LOAD_FAILED


@breaks(PrefetchManager, "release")
def an_unused_prefetch_is_kept(original, manager, admission):
    if admission.prefetch:
        manager.used_bytes, admission.prefetch = manager.used_bytes - admission.prefetch.size, None


@breaks(ConnectorScheduler, "reset_cache")
def a_reset_keeps_the_namespace(original, scheduler):
    pass


@breaks(RankSharding, "slice_of")
def ranks_with_other_heads_count_as_replicas(original, sharding, spec):
    own = original(sharding, spec)
    return LayerSlice(0, 1, own.index * own.replicas + own.replica, own.count * own.replicas)


@breaks(LoadPlanner, "_last_boundary")
def a_hit_stops_one_chunk_short(original, *arguments):
    return max(original(*arguments) - 1, 0)


@breaks(ConnectorScheduler, "_wait_again")
def a_request_skips_a_phase(original, scheduler, state):
    state.move_to(RequestPhase.LOOKING_UP)
    return original(scheduler, state)


@breaks(BlockHolds, "on_shortage")
def a_save_keeps_blocks_that_the_engine_wants(original, holds, give_back):
    pass


@breaks(ConnectorWorker, "bind_connector_metadata")
def an_aborted_load_is_not_cancelled(original, worker, step):
    step.cancelled = [job for job in step.cancelled if job not in worker._loads]
    original(worker, step)


@breaks(JobProgress, "using_blocks")
def a_stopped_job_goes_on_using_its_blocks(original, progress):
    return nullcontext()


@breaks(SharedLoads, "follow")
def each_request_of_a_burst_loads_for_itself(original, *_):
    return False


@breaks(SharedLoads, "is_waiting")
def a_request_waits_for_a_load_that_has_ended(original, shared, state):
    return state.admission.leader is not None


@breaks(worker_module, "chunks_before")
def a_load_that_ends_early_keeps_a_chunk_too_many(original, excluded, chunk_keys):
    return min(original(excluded, chunk_keys) + 1, len(chunk_keys) - 1)


@breaks(HitChooser, "_probe")
def a_declined_tier_is_never_probed(original, *_):
    pass


@breaks(LayoutTranslation, "pieces")
def a_peers_object_is_put_together_with_a_piece_missing(original, *arguments):
    pieces = original(*arguments)
    return pieces[:-1] or pieces


@breaks(ChunkKeyBuilder, "tail_key")
def a_tail_is_stored_under_fewer_tokens_than_it_has_seen(original, builder, request, keys, tokens):
    return original(builder, request, keys, tokens - 4 * (tokens % 16 > 4))


@breaks(ComputedBlocks, "answer_states")
def the_running_state_is_taken_for_that_of_an_answers_last_chunk(original, computed, request, settled):
    for offer in original(computed, request, settled):
        table = computed._manager.get_block_ids(request.request_id)[offer.group]
        yield offer._replace(block_id=table[(settled - 1) // 16])


@breaks(WindowRule, "_first_near_end")
def no_window_is_kept_at_a_prompts_end(original, rule, prompt_tokens):
    return prompt_tokens
