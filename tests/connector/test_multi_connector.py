"""kvpool as one child of vLLM's `MultiConnector`."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from kvpool.keys import CHUNK, NAMESPACE
from tests.rig import Setup, prompt
from tests.simulation.audit import pools_in
from tests.simulation.scenario import multi
from tests.simulation.world import simulated

TOKENS = prompt(100)


def child(tag, **settings):
    return simulated(namespace=tag, chunk_tokens=16, **settings)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_loser_of_a_lookup_loads_nothing_keeps_nothing_and_goes_on_saving(world, order, policy):
    engine = world.engine(Setup(tp=2), multi(*map(child, order), policy=policy))
    winner, loser = (each.scheduler for each in pools_in(engine.connector))
    engine.warm(TOKENS[:50])
    assert engine.warm(TOKENS).external == 48
    if policy == "recompute":
        read = {keys[0][NAMESPACE] for name, keys in world.pool.calls if name == "get"}
        assert read == {winner.namespace.id}
    assert engine.loads_ended == {"r1": 1}
    assert loser.loads.prefetches.used_bytes == 0
    assert world.engine(Setup(), child(order[1])).generate(TOKENS).external == 96


def test_under_the_fail_policy_an_eviction_after_the_lookup_fails_no_request(world):
    engine = world.engine(Setup(), multi(child("a")))
    engine.warm(TOKENS)
    result = engine.add(TOKENS)
    world.advance()
    world.pool.evict([key for key in world.pool.keys if key[CHUNK] == result.chunk_ids[1]])
    engine.run()
    assert (result.finish, result.external) == ("length", 16)


def test_a_request_is_not_stuck_behind_the_blocks_that_vllm_reserved_for_its_failed_load(world):
    children = (child(tag, max_held_fraction=1) for tag in "ab")
    engine = world.engine(Setup(blocks=10), multi(*children, policy="recompute"))
    engine.warm(TOKENS)
    result = engine.add(TOKENS)
    world.advance()
    first = pools_in(engine.connector)[0].scheduler.namespace.id
    world.pool.evict([key for key in world.pool.keys if key[NAMESPACE] == first])
    engine.run()
    assert (result.finish, result.external) == ("length", 96)
    assert (engine.loads_ended, engine.loads_failed) == ({"r1": 2}, {"r1": 1})


class FailsToLoad(KVConnectorBase_V1, SupportsHMA):
    """Promises 64 tokens once, as a synchronous load, and reports with that step that it failed."""

    promised, blocks = False, ()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0 if self.promised else 64, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.promised, self.blocks = True, blocks.get_block_ids()[0][: num_external_tokens // 16]

    def build_connector_meta(self, scheduler_output):
        metadata = KVConnectorMetadata()
        metadata.blocks, self.blocks = self.blocks, ()
        return metadata

    def get_block_ids_with_load_errors(self):
        return set(self._connector_metadata.blocks if self._connector_metadata else ())

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def start_load_kv(self, *_, **__):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv


@pytest.mark.parametrize("aborted", [False, True])
def test_nothing_computed_from_another_connectors_failed_load_is_saved(world, aborted):
    failing = {"kv_connector": "FailsToLoad", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    setup = Setup(async_scheduling=True)
    engine = world.engine(setup, multi(failing, child("a"), policy="recompute"), model=False)
    result = engine.add(TOKENS)
    engine.run_for(1)
    assert result.request.num_computed_tokens == 100 and engine.in_flight
    if aborted:
        engine.abort(result)
    engine.run()
    assert world.pool.keys == []
    engine.results.clear()  # The stand-in model does not take back the token of the failed step.
    engine.generate(prompt(100, seed=1))
    assert len(world.pool.keys) == 12
