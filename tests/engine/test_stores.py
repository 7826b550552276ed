"""Each backend under a real engine, whole and layer by layer, in health and with faults."""

import contextlib

import pytest

from tests.conftest import kill, servers_in
from tests.engine.faults import evict_one_object, generate_with
from tests.support.disk import stored_objects
from tests.support.harness import Engine, check, connector, prompt, reference, saved, wait_for_hit
from tests.support.servers import Master, StorageNode, Valkey, private_network

pytestmark = pytest.mark.engine


@contextlib.contextmanager
def local(runtime_dir):
    yield {}, lambda _: kill(*servers_in(runtime_dir))


@contextlib.contextmanager
def disk(runtime_dir):
    def damage(_):
        for stored in stored_objects(runtime_dir / "disk").values():
            stored.flip(stored.size // 2)

    yield {"backend": "disk", "disk": {"path": str(runtime_dir / "disk")}}, damage


@contextlib.contextmanager
def valkey(_):
    with Valkey() as server:
        yield {"backend": "valkey", "valkey": {"url": server.url}}, lambda _: server.kill()


@contextlib.contextmanager
def mooncake(_):
    with private_network(), Master() as master, StorageNode(master, "64MB") as node:
        yield {"backend": "mooncake", "mooncake": master.section}, lambda _: node.kill()


@pytest.fixture(params=[local, disk, valkey, mooncake])
def store(request, runtime_dir):
    """Its settings, and a fault from which no object can be read."""
    with request.param(runtime_dir) as (settings, fault):
        yield settings | {"staging_memory": "16MiB", "hold_memory": "16MiB"}, fault


@pytest.mark.parametrize(
    ("family", "layerwise"), [("llama", False), ("llama", True), ("window", True), ("mamba", True)]
)
def test_a_store_gives_hits_and_its_faults_cost_only_a_recompute(store, family, layerwise):
    (settings, fault), tokens = store, prompt(200)
    with Engine(family, kv_transfer_config=connector(layerwise=layerwise, **settings)) as engine:
        free = engine.free_blocks()
        output = engine.generate(saved(engine, tokens))
        check(output, 192, tokens, family)
        assert output.waited == (not layerwise or family == "mamba")

        engine.forget()
        assert generate_with(evict_one_object, engine, tokens).tokens == reference(family, tokens)
        engine.forget()
        check(engine.generate(tokens), 192, tokens, family)  # The recompute has saved it again.

        engine.forget()
        assert generate_with(fault, engine, tokens).tokens == reference(family, tokens)
        engine.drain()
        assert engine.free_blocks() == free


def test_a_hit_past_the_budget_for_holds_loads_asynchronously(runtime_dir):
    chunk_bytes = 64 * 4 * 2 * 2 * 32 * 4  # Tokens, layers, heads, K and V, head size, float32.
    with Engine(kv_transfer_config=connector(layerwise=True, hold_memory=2 * chunk_bytes)) as engine:
        tokens = saved(engine, prompt(200))
        for part, hit, waited in ((tokens[:140], 128, False), (tokens, 192, True)):
            output = engine.generate(part)
            check(output, hit, part)
            assert output.waited == waited
            engine.forget()


def test_an_engine_starts_and_serves_without_its_store_and_hits_once_it_is_there():
    tokens = prompt(200)
    with Valkey(start=False) as server:
        settings = {"backend": "valkey", "valkey": {"url": server.url}, "staging_memory": "16MiB"}
        with Engine(kv_transfer_config=connector(**settings)) as engine:
            check(engine.generate(tokens), 0, tokens)
            server.start()
            wait_for_hit(engine, tokens, 192)


def test_mooncake_moves_pages_directly(runtime_dir):
    with mooncake(runtime_dir) as (settings, _):
        settings["mooncake"]["transfer"] = "direct"
        with Engine("window", kv_transfer_config=connector(**settings)) as engine:
            tokens = saved(engine, prompt(200))
            check(engine.generate(tokens), 192, tokens, "window")
