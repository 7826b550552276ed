"""Real engines on real servers: a pool across machines, and faults with the default deadlines."""

import contextlib
import json
import time

import pytest
import valkey

from tests.engine.faults import evict_one_object, generate_with
from tests.engine.test_bad_bytes import spoil_once
from tests.support.disk import stored_objects
from tests.support.harness import Engine, Server, check, connector, prompt, reference, saved, wait_for_hit
from tests.support.process import wait_until
from tests.support.servers import Master, Network, StorageNode, Valkey, is_alive

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("isolated")]

SMALL = {"staging_memory": "16MiB", "hold_memory": "16MiB"}
DEFAULT_DEADLINES = {"timeout": 3, "lookup_timeout": 1}
STALL_SECONDS = 15
"""Room for one deadline on a busy machine. Mooncake's own deadlines are 30 and 60 s."""


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


@contextlib.contextmanager
def engine_on(**settings):
    """Afterwards no block is held, and nothing has raised."""
    with Engine(kv_transfer_config=connector(**SMALL | DEFAULT_DEADLINES | settings)) as engine:
        free = engine.free_blocks()
        yield engine
        engine.drain()
        assert engine.free_blocks() == free and "Traceback" not in engine.log


def on_mooncake(master, **section):
    return {"backend": "mooncake", "mooncake": master.section | section}


def serves(engine, tokens):
    """The right output, in good time, whatever the pool does."""
    expected = reference("llama", tokens)
    with within(STALL_SECONDS):
        assert engine.generate(tokens).tokens == expected


def test_an_engine_on_another_machine_hits_on_what_the_first_computed():
    tokens = prompt(300)
    with Network() as network, contextlib.ExitStack() as stack:
        master = stack.enter_context(Master(host=network.add_host()))
        stack.enter_context(StorageNode(master, "64MB", host=network.add_host()))
        config = connector(**on_mooncake(master) | SMALL)
        first, second = (
            stack.enter_context(Engine(kv_transfer_config=config, netns=network.add_host().netns, wait=False))
            for _ in range(2)
        )
        check(first.ready().generate(tokens), 0, tokens)
        first.close()
        check(second.ready().generate(tokens), 256, tokens)


@pytest.mark.parametrize("transfer", ["staged", "direct"])
def test_an_engine_with_a_mooncake_json_lends_memory_and_hits(tmp_path, transfer):
    with Master() as master:
        sizes = {"global_segment_size": "32MB", "local_buffer_size": "4GB", "device_name": ""}
        (tmp_path / "mooncake.json").write_text(json.dumps(master.section | sizes | {"protocol": "tcp"}))
        config = connector(mooncake={"transfer": transfer}, **SMALL)
        env = {"MOONCAKE_CONFIG_PATH": tmp_path / "mooncake.json"}
        with Engine(kv_transfer_config=config, env=env, tensor_parallel_size=2) as engine:
            tokens = saved(engine, prompt(200))
            check(engine.generate(tokens), 192, tokens)
            assert "32 MiB per rank, 64 MiB in all" in engine.log
            engine.forget()
            check(generate_with(evict_one_object, engine, tokens), 128, tokens)


def test_an_engine_outlasts_an_absent_cluster_and_the_death_of_its_master_and_its_node():
    with (
        Master("--client_ttl=3", start=False) as master,
        StorageNode(master, "64MB", start=False) as node,
        engine_on(**on_mooncake(master)) as engine,
    ):
        serves(engine, tokens := prompt(200))
        master.start()
        node.start()
        wait_for_hit(engine, tokens, 192)
        for seed, server in enumerate((master, node), 1):
            engine.forget()
            server.kill()
            serves(engine, tokens)
            serves(engine, tokens := prompt(200, seed))
            engine.forget()
            server.start()
            wait_for_hit(engine, tokens, 192)


def test_an_engine_outlasts_a_node_that_freezes_during_a_get_and_during_a_put():
    with (
        Master("--client_ttl=120", "--put_start_discard_timeout_sec=2") as master,
        StorageNode(master, "64MB") as node,
        engine_on(**on_mooncake(master), lookup_timeout=30) as engine,
    ):
        wait_for_hit(engine, tokens := prompt(200), 192)
        engine.forget()
        with contextlib.ExitStack() as clock:

            def freeze(_):
                node.freeze()
                clock.enter_context(within(STALL_SECONDS))

            output = generate_with(freeze, engine, tokens)
        check(output, output.pooled, tokens)
        node.resume()
        serves(engine, [*tokens, 9])  # From the engine's own cache, which no late byte may have reached.
        wait_for_hit(engine, tokens, 192)

        engine.forget()
        dropped = engine.metric("vllm:kvpool_dropped_tokens")
        node.freeze()
        serves(engine, other := prompt(200, seed=1))
        with within(STALL_SECONDS):
            engine.forget()
        node.resume()
        for each in (other, tokens):
            wait_for_hit(engine, each, 192)
        assert engine.metric("vllm:kvpool_dropped_tokens") > dropped


def test_an_engine_outlasts_a_full_cluster():
    with (
        Master("--default_kv_lease_ttl=2000") as master,
        StorageNode(master, "16MB"),
        engine_on(**on_mooncake(master)) as engine,
    ):
        for seed in range(8):  # 3.75 MiB each.
            engine.generate(prompt(1921, seed), max_tokens=1)
        serves(engine, prompt(200))
        engine.forget()
        assert engine.generate(prompt(1921), max_tokens=1).pooled < 1920
        wait_for_hit(engine, prompt(200, seed=9), 192)


def test_fifty_requests_pass_while_the_store_refuses_connections_is_full_and_recovers():
    with Valkey() as server, engine_on(backend="valkey", valkey={"url": server.url}) as engine:

        def ten_requests():
            outputs = engine.generate_all(prompts, max_tokens=2)
            assert [each.tokens for each in outputs] == [reference("llama", p, max_tokens=2) for p in prompts]
            engine.forget()
            return True

        admin, prompts = valkey.Valkey(port=server.port), [prompt(70, seed) for seed in range(10)]
        ten_requests()
        server.kill()
        ten_requests(), ten_requests()
        server.start()
        admin.config_set("maxmemory", 1)
        admin.flushall()
        wait_until(lambda: ten_requests() and "errorstat_OOM" in admin.info("errorstats"))
        admin.config_set("maxmemory", 0)
        ten_requests()
        wait_for_hit(engine, prompts[0], 64)
        assert engine.metric("vllm:kvpool_store_errors") >= 10
        assert engine.log.count("store is unavailable, so") <= 4


def test_bytes_flipped_on_disk_cost_one_recompute_and_are_replaced(tmp_path):
    settings = {"backend": "disk", "disk": {"path": str(tmp_path)}, "timeout": 30, "lookup_timeout": 30}
    with engine_on(**settings) as engine:
        tokens = saved(engine, prompt(200))
        max(stored_objects(tmp_path).values(), key=lambda stored: stored.size).flip(1000)
        serves(engine, tokens)
        engine.forget()
        check(engine.generate(tokens), 192, tokens)
        assert engine.metric("vllm:kvpool_checksum_rejections") == 1
        assert engine.metric("vllm:kvpool_failures", kind="load") == 1


def test_a_store_that_never_answers_holds_up_neither_a_lookup_nor_a_running_decode():
    with Valkey() as server, engine_on(backend="valkey", valkey={"url": server.url}, timeout=60) as engine:
        wait_for_hit(engine, tokens := prompt(200), 192)
        engine.forget()
        batch = [prompt(20, seed=1), tokens]
        expected = [reference("llama", each) for each in batch]
        server.freeze()
        with within(STALL_SECONDS):
            assert [output.tokens for output in engine.generate_all(batch)] == expected
        server.resume()
        assert engine.metric("vllm:kvpool_missed_tokens", reason="timeout") >= 192
        wait_for_hit(engine, tokens, 192)


def test_a_server_that_is_asked_to_stop_during_a_stuck_save_ends_within_ten_seconds():
    with Master("--client_ttl=120") as master, StorageNode(master, "64MB") as node:
        config = connector(**on_mooncake(master) | SMALL)
        with Server("llama", "--kv-transfer-config", json.dumps(config)) as server:
            node.freeze()
            check(server.generate(tokens := prompt(200)), 0, tokens)
            master.freeze()
            family = server._process.children(recursive=True)
            assert sum("kvpool_backends/mooncake" in " ".join(each.cmdline()) for each in family) == 2
            with within(10):
                server._process.terminate()
                wait_until(lambda: not any(map(is_alive, family)), "the engine's processes to end")


def test_a_direct_transfer_saves_no_nan():
    tokens, other = prompt(200), prompt(200, 1)
    direct = {"transfer": "direct", "global_segment_size": "32MB"}
    with (
        Master() as master,
        Engine(
            kv_transfer_config=connector(backend="mooncake", mooncake=master.section | direct, **SMALL)
        ) as engine,
    ):
        spoil_once(engine, "layers.0.mlp", rows=slice(0, 200))
        engine.generate_all([tokens, other], max_tokens=1, prompt_logprobs=0)
        engine.forget()
        assert engine.metric("vllm:kvpool_dropped_tokens", reason="not_finite") == 192
        check(engine.generate(other), 192, other)
        check(engine.generate(tokens), 0, tokens)
