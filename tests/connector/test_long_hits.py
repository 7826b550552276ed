"""Hits of 128k tokens and more, through a real node server and real threads."""

import pytest

from tests.rig import Engine, Setup, pool, prompt
from tests.simulation.scenario import multi
from tests.support.node_server import node_server
from tests.support.servers import Valkey

pytestmark = pytest.mark.slow

K = 1024
PATIENT = dict.fromkeys(("timeout", "lookup_timeout", "hold_timeout"), 60) | {"max_held_fraction": 1}


def setup_for(tokens, family="dense", **more):
    return Setup(family, blocks=2 * tokens // 64 + 64, block_size=64, batch_tokens=16 * K, **more)


@pytest.mark.parametrize("family", ["dense", "window"])
def test_under_the_fail_policy_a_128k_hit_in_the_node_servers_memory_is_whole(family):
    tokens, setup = prompt(128 * K + 1), setup_for(128 * K, family, tp=2)
    with node_server("16MiB") as node:
        connector = pool(local={"socket": str(node.socket)}, hold_memory="256KiB", **PATIENT)
        with Engine(setup, multi(connector), model=False) as engine:
            assert engine.connector._connectors[0].pool_config.requires_prefetch
            engine.generate(tokens)
            engine.forget()
            assert engine.generate(tokens).external == 128 * K


def test_a_prompt_of_nearly_256k_tokens_hits_in_a_valkey_tier_behind_a_first_chunk_in_memory():
    length = 256 * K - 64
    tokens, setup = prompt(length + 1), setup_for(length, heads=8, head_size=2, layers=1)
    with (
        Valkey() as valkey,
        node_server("64MiB", local={"tiers": ["valkey"]}, valkey={"url": valkey.url}) as node,
    ):
        local = pool(local={"socket": str(node.socket)}, decline_slow_hits=False, **PATIENT)
        with Engine(
            setup, pool(backend="valkey", valkey={"url": valkey.url}, **PATIENT), model=False
        ) as writer:
            writer.generate(tokens)
        with Engine(setup, local, model=False) as engine:
            assert engine.generate(tokens[:65]).external == 64

            def hit():
                engine.forget()
                return engine.generate(tokens, params={"skip_save": True}).external

            # A lookup does without a tier whose first answer is later than `tier_wait`, and only then.
            assert next((found for _ in range(5) if (found := hit()) != 64), 64) == length
            assert engine.counters["hit_tokens", "valkey"] == 64 + length
