"""What must hold all the time, and what must hold once an engine is idle.

The stand-in model checks each page that it attends to. These are the other invariants: of bytes, of
liveness and of wasted work.
"""

from collections import Counter

import numpy as np
from vllm.v1.request import RequestStatus

from kvpool.connector.scheduler.load import MAX_FAILED_FETCHES
from kvpool.connector.scheduler.save_queue import GRACE_SECONDS
from kvpool.connector.scheduler.state import Deferral, Miss
from kvpool.keys import CHUNK, NAMESPACE
from kvpool.layout import SKIP
from kvpool.namespace.registry import TABLE

TICK = 0.002
"""The least time between two steps, in seconds."""
IDLE_STEPS = 6 + GRACE_SECONDS / TICK
"""It takes so many steps to let a quick save end, to call it back, and to use its blocks."""


def pools_in(connector):
    """The kvpool connectors, where a `MultiConnector` may wrap them."""
    return [each for each in getattr(connector, "_connectors", [connector]) if hasattr(each, "pool_config")]


class Audit:
    def __init__(self, world):
        self._world = world
        self.violations = []
        """Kept for later, because a transfer turns any exception into a failed job."""
        self.seen = Counter()
        self._engine_of, self._owner_of = {}, {}
        self._prefixes, self._weights = {}, {}
        self._idle_steps = Counter()
        """By engine, for how many steps in a row it has computed nothing although it could."""
        self._abandoned = {}
        """By engine, the blocks of aborted loads that its ranks have been told of."""

    def expect(self, holds, violation):
        if not holds:
            self.violations.append(AssertionError(violation))

    def raise_first(self):
        if self.violations:
            raise self.violations[0]

    def adopt(self, engine):
        for rank in engine.ranks:
            self._engine_of[rank.stream] = engine
            for connector in pools_in(rank.connector):
                self._owner_of[connector.worker.store] = engine, rank, connector

    def watch(self, store):
        commit = store.commit

        def checked(lease):
            for index in np.flatnonzero(lease.offsets >= 0) if store in self._owner_of else ():
                self._check_object(*self._owner_of[store], lease.keys[index], lease.view(index))
            commit(lease)

        store.commit = checked
        return store

    def copying(self, stream, copy, writes):
        engine = self._engine_of[stream]
        # vLLM hashes the blocks of a synchronous load as it allocates them.
        parked = not any(each.pool_config.loads_layerwise for each in pools_in(engine.connector))
        self.seen["objects put together"] += writes and copy.arena.is_transient
        self.seen["layer-wise loads" if writes else "layer-wise saves"] += len(copy.layers) < len(
            copy.section.layers
        )
        for number in set(copy.blocks.ravel().tolist()) - {SKIP}:
            block = engine.blocks.blocks[number]
            self.expect(
                block.ref_cnt > 0 and not block.is_null, f"A copy used block {number}, which is free."
            )
            if writes:
                self.expect(number not in self._abandoned.get(engine, ()), "An aborted load went on.")
            if writes and parked:
                self.expect(
                    block.block_hash is None, f"A load wrote block {number} of the engine's own cache."
                )

    def aborted_blocks(self, engine):
        """Returns the blocks of aborted loads, which the next step must stop."""
        manager = engine.scheduler.kv_cache_manager
        aborted = [name for name, request in engine.scheduler.requests.items() if request.is_finished()]
        return {number for name in aborted for group in manager.get_block_ids(name) for number in group}

    def stepped(self, engine, tokens, aborted_blocks):
        self._abandoned[engine] = aborted_blocks & self.aborted_blocks(engine)
        self.seen["loads cancelled"] += bool(aborted_blocks)
        self._check_liveness(engine, tokens)
        for connector in pools_in(engine.connector):
            used, budget = (
                connector.scheduler.loads.prefetches.used_bytes,
                connector.pool_config.settings.hold_memory,
            )
            self.expect(0 <= used <= budget, f"Holds take {used} bytes of a budget of {budget}.")
        failures = max(engine.loads_failed.values(), default=0)
        most = MAX_FAILED_FETCHES * len(pools_in(engine.connector))
        self.expect(failures <= most, "A hit that had failed was offered again.")
        self.raise_first()

    def _check_liveness(self, engine, tokens):
        """No engine idles while a request could run, and none waits for a load that is not under way."""
        sides = [connector.scheduler for connector in pools_in(engine.connector)]
        requests = engine.scheduler.requests.values()
        is_loading = any(
            each.is_finished() or each.status == RequestStatus.WAITING_FOR_REMOTE_KVS for each in requests
        )
        could_run = bool(engine.scheduler.running) or any(
            all(isinstance(side.requests[each.request_id].admission.answer, Miss) for side in sides)
            for each in requests
            if not each.is_finished()
        )
        is_following = [
            each.admission.answer is Deferral.SHARED_LOAD for side in sides for each in side.requests.values()
        ]
        self.seen["waits for a shared load"] += any(is_following)
        is_fetching = any(side.loads.prefetches.used_bytes for side in sides)
        is_idle = not (tokens or is_loading) and (could_run or (any(is_following) and not is_fetching))
        self._idle_steps[engine] = self._idle_steps[engine] + 1 if is_idle else 0
        allowed = IDLE_STEPS
        if sides and engine.config.kv_transfer_config.kv_role == "kv_producer":  # It keeps its promises.
            allowed += pools_in(engine.connector)[0].pool_config.settings.handover_timeout / TICK
        self.expect(self._idle_steps[engine] <= allowed, "An engine idled while a request could have run.")

    def assert_clean(self, engine):
        """Every request has ended as it should, and nothing of it is left."""
        self._world.settle()
        self.raise_first()
        assert not engine.busy
        for name, result in engine.results.items():
            request = result.request
            assert result.finish in ("length", "stop", "abort"), f"{name} ended with {result.finish}."
            assert result.finish != "length" or len(result.tokens) == request.max_tokens, (
                f"{name} lost tokens."
            )
            due = result.text.tokens[request.num_prompt_tokens :][: len(result.tokens)]
            assert result.tokens == due, f"{name} has tokens that the model did not sample."
        used = [block.block_id for block in engine.blocks.blocks if block.ref_cnt and not block.is_null]
        assert not used, f"Blocks {used} were never freed."
        assert engine.blocks.get_num_free_blocks() == engine.setup.blocks - 1
        for side in (connector.scheduler for connector in pools_in(engine.connector)):
            assert not (side.requests or len(side.jobs)), "A request or a job is left."
            assert side.saves.queue.held_blocks == side.loads.prefetches.used_bytes == 0, (
                "Blocks or bytes still count as held."
            )
        counts = engine.counters
        assert counts["lookup_tokens"] == counts["hit_tokens"] + counts["missed_tokens"], (
            "A token is miscounted."
        )
        for worker in (each.worker for rank in engine.ranks for each in pools_in(rank.connector)):
            assert worker.transfers.idle, "A rank has a job or a hold left."
            assert worker.store.staging.free_bytes == worker.store.staging.size, "A lease was never returned."

    def _check_object(self, engine, rank, connector, key, payload):
        """An object has the words of its key's tokens. Their order shows when a load is attended to."""
        if not rank.pages or key.startswith(TABLE):
            return
        geometry = connector.pool_config.cache_groups
        prefix = self._prefix(engine, key[CHUNK])
        if prefix is None:
            return self.expect(
                any(r.request.lora_request for r in engine.results.values()), "A key is unknown."
            )
        text, prompt_tokens, end = prefix
        [(share, shard)] = [
            (s, s.suffixes.index(key[40:])) for s in connector.worker.shares if key[40:] in s.suffixes
        ]
        group = geometry.by_id[share.group]
        # A namespace stands for one set of weights, for good.
        weights = self._weights.setdefault(key[NAMESPACE], rank.weights)
        in_tail, lookahead = end % geometry.chunk_tokens, geometry.lookahead_tokens
        start = end - (in_tail or group.blocks_per_object * group.block_tokens)
        words = [
            rank.pages[layer.name].expected(text, start, end, weights, lookahead)
            for layer in share.section.layers
        ]
        due = np.concatenate(
            [(each[:, shard] if len(share.suffixes) > 1 else each).ravel() for each in words]
        )
        self.seen["objects checked"] += 1
        self.seen["tails checked"] += bool(in_tail)
        self.seen["states of answers checked"] += group.is_state and end > prompt_tokens
        found = payload.view(np.uint32)
        if in_tail and not group.is_state:  # The rest of the block is not the tail's.
            found = found[np.isin(found, due)]
        self.expect(
            np.sort(found).tobytes() == np.sort(due).tobytes(),
            f"Rank {rank.number} stored wrong bytes for tokens {start} to {end} of group {share.group}.",
        )

    def _prefix(self, engine, chunk):
        if (engine, chunk) not in self._prefixes:
            for result in engine.results.values():
                size = result.cache_groups.chunk_tokens
                whole = {count * size: chunk_id for count, chunk_id in enumerate(result.chunk_ids, 1)}
                for end, chunk_id in (whole | result.tail_ids).items():
                    self._prefixes[engine, chunk_id] = result.text, result.request.num_prompt_tokens, end
        return self._prefixes.get((engine, chunk))
