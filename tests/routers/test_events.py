"""What real engines announce of the pool, beyond what they have just saved."""

import time

import pytest

from tests.compat.releases import CHOSEN, on
from tests.routers.subscriber import DISK, MEMORY, NETWORK, heard_engine
from tests.support.harness import check, prompt, wait_until
from tests.support.node_server import kvpool, node_server
from tests.support.servers import Valkey, private_network

pytestmark = pytest.mark.engine

TOKENS, OTHER = prompt(200), prompt(200, seed=1)


def salted(tokens, salt="acme-secret"):
    return {"prompt_token_ids": tokens, "cache_salt": salt}


def save(engine, router, *prompts):
    """The subscription is in place once an event has come."""
    seeds = iter(range(100, 10**6))
    wait_until(
        lambda: (engine.generate(prompt(17, next(seeds)), max_tokens=1), router.receive(), router.events)[2]
    )
    engine.generate_all(list(prompts), max_tokens=1)
    engine.drain()


def erase(node, *what):
    result = kvpool("clear", "-c", node, "--yes", *what)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("release", CHOSEN)
def test_the_pool_is_announced_after_a_reset_on_a_hit_and_after_a_restart(release, runtime_dir):
    with node_server() as node:
        with heard_engine(runtime_dir / "events", node.settings, **on(release)) as (engine, router):
            save(engine, router, TOKENS)
            router.wait_for(TOKENS, {MEMORY: 192})
            for arguments in {}, {"reset_connector": True}:
                router.forget()
                assert engine.call("reset_prefix_cache", **arguments)
                router.wait_for(TOKENS, {MEMORY: 192})
                assert router.events[0]["type"] == "AllBlocksCleared"

            router.forget()
            engine.enqueue([TOKENS])
            engine.in_scheduler(lambda s: [setattr(r, "session_id", "chat") for r in s.requests.values()])
            check(engine.finish()[0], 192, TOKENS)
            router.wait_for(TOKENS, {MEMORY: 192})
            own, ours = (
                next(e for e in router.events if e.get("token_ids") and e["medium"] == m)
                for m in ("GPU", "CPU")
            )
            for field in "block_hashes", "extra_keys", "block_size", "group_idx", "kv_cache_spec_kind":
                assert ours[field] == own[field]
            assert ours["session_id"] == "chat"

            router.forget()
            engine.generate(TOKENS)
            assert router.held(TOKENS) == {}
            node.freeze()  # The request starts ahead of its lookup.
            engine.enqueue([TOKENS], max_tokens=100, extra_args={"kv_cache_report_mode": "full"})
            engine.run(lambda llm: [llm.llm_engine.step() for _ in range(2)] and None)
            node.thaw()
            engine.finish()
            router.wait_for(TOKENS, {MEMORY: 192})

        with heard_engine(runtime_dir / "events", node.settings, **on(release)) as (engine, router):
            router.wait_for(TOKENS, {MEMORY: 192})
            check(engine.generate(TOKENS), 192, TOKENS)
            erase(node.config, "--all")
            router.wait_for(TOKENS, {})


def test_engines_follow_each_others_chunks_through_the_tiers_a_restart_and_an_erasure(runtime_dir):
    tiered = {
        "local": {"tiers": ["disk"], "expiry": 2},
        "disk": {"path": runtime_dir / "disk", "capacity": "64MiB"},
    }
    with (
        node_server(**tiered) as node,
        heard_engine(runtime_dir / "a", {"config": str(node.config)}) as (first, router),
        heard_engine(runtime_dir / "b", {"config": str(node.config)}) as (second, other_router),
    ):
        save(first, router, TOKENS, salted(OTHER))
        for each, tokens in (router, TOKENS), (router, OTHER), (other_router, TOKENS):
            each.wait_for(tokens, {DISK: 192})
        assert not any(b"acme-secret" in change[3] for change in described_in(node, first))
        assert other_router.held(OTHER) == {}

        seen = len(router.events)

        def is_heard_in_memory():
            """The hit is repeated, since its chunks may expire again before the first engine has looked."""
            second.forget()
            check(second.generate(TOKENS), 192, TOKENS)
            router.receive()
            return any(event["medium"] == "CPU" for event in router.events[seen:])

        wait_until(is_heard_in_memory)

        node.stop()
        node.start()
        wait_until(lambda: len(described_in(node, first)) == 6)
        erase(node.config, "--tenant", "acme-secret")
        router.wait_for(OTHER, {})
        router.wait_for(TOKENS, {DISK: 192})
        assert len(described_in(node, first)) == 3
        kept = first.in_scheduler(
            lambda s: [r.description for r in s.connector.scheduler.events._chunks.records.values()]
        )
        assert len(kept) == 3 and not any(b"acme-secret" in each for each in kept)


def described_in(node, engine):
    """All that the node server tells a new engine like this one."""
    style = engine.in_scheduler(lambda scheduler: scheduler.connector.scheduler.events._watch.style())
    return node.open().call("announce", {"reader": str(time.time()).encode(), "style": style})["changes"]


def test_a_shared_store_is_remote_and_what_is_erased_evicted_or_too_old_is_withdrawn(runtime_dir):
    with private_network(), Valkey() as valkey:
        settings = {"backend": "valkey", "valkey": {"url": f"valkey://{valkey.address}"}}
        (config := runtime_dir / "pool.yaml").write_text(repr(settings))
        with heard_engine(runtime_dir / "a", settings) as (engine, router):
            save(engine, router, TOKENS, salted(OTHER))
            engine.forget()
            router.wait_for(OTHER, {NETWORK: 192})
            erase(config, "--tenant", "acme-secret")
            router.wait_for(OTHER, {})
            assert router.held(TOKENS) == {NETWORK: 192}

            engine.in_scheduler(
                lambda s: s.connector.scheduler.store.clear(s.connector.scheduler.namespace.id)
            )
            check(engine.generate(TOKENS, kv_transfer_params={"max_offload_tokens": 64}), 0, TOKENS)
            engine.drain()
            router.wait_for(TOKENS, {NETWORK: 64})

        with heard_engine(runtime_dir / "a", settings | {"max_age": 3}) as (engine, router):
            save(engine, router, OTHER)
            wait_until(lambda: router.ever_held(OTHER) == {NETWORK: 192})
            router.wait_for(OTHER, {})
