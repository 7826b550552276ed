"""Real engines on a pool that declines saves, and on one that takes its size from them."""

import pytest

from tests.local.test_default_size import MIB, ON_A_SMALL_HOST
from tests.support.harness import Engine, check, connector, prompt, saved
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine


def test_a_pool_without_a_size_grows_before_the_engines_first_request():
    with (
        node_server(None, command=ON_A_SMALL_HOST) as server,
        Engine(kv_transfer_config=connector(**server.settings)) as engine,
    ):
        assert server.status()["capacity"] == 128 * MIB
        tokens = saved(engine, prompt(200))
        check(engine.generate(tokens), 192, tokens)
        assert "the pool has 128 MiB. That is about 4 times the 32 MiB" in engine.log


def test_a_declined_save_is_no_fault_and_a_handover_gets_in():
    prompts = [prompt(200, seed) for seed in range(12)]
    with node_server("3MiB") as server, Engine(kv_transfer_config=connector(**server.settings)) as engine:

        def hits():
            pooled = [engine.generate(each, max_tokens=1).pooled for each in prompts]
            engine.forget()
            return pooled

        for _ in range(30):
            if 192 in (pooled := hits()) and server.status()["declined"]:
                break
        else:
            pytest.fail("The pool has kept nothing of the loop, or declined nothing.")
        assert engine.metric("vllm:kvpool_failures") == server.status()["refused"] == 0
        assert engine.metric("vllm:kvpool_dropped_tokens") == 0

        lost = prompts[pooled.index(min(pooled))]
        engine.generate(lost, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        engine.forget()
        check(engine.generate(lost), 192, lost)
