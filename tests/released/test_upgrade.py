"""The release and the checkout side by side: one reads what the other stored, and uses its node server."""

import json
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from kvpool.namespace.registry import TABLE
from tests.conftest import servers_in
from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import about, image, model
from tests.engine.test_stores import disk as on_disk
from tests.engine.test_stores import local, mooncake, valkey
from tests.ops.commands import config_file, kvpool
from tests.support.harness import Engine, check, connector, prompt, saved, wait_until
from tests.support.node_server import node_server
from tests.support.process import Process
from tests.support.released_kvpool import ReleasedEngine, ReleasedProcess, released_kvpool, released_python

pytestmark = pytest.mark.engine

KVPOOL = sys.executable, "-P", "-c", "from kvpool.cli import main; main()"
WORDS = " ".join(f"w{token}" for token in prompt(120))
ABOUT_AN_IMAGE = {
    "prompt": f"<image> {WORDS}",
    "multi_modal_data": {"image": Image.new("RGB", (56, 56), "red")},
}


@pytest.fixture
def disk(tmp_path):
    return {"backend": "disk", "disk": {"path": str(tmp_path)}}


@pytest.mark.parametrize("family", ["llama", "mla", "window", "mamba", "llava"])
def test_an_engine_hits_on_what_a_released_engine_stored(disk, family, tmp_path):
    question, pooled = (ABOUT_AN_IMAGE, 128) if family == "llava" else (prompt(200), 192)
    pool = connector(byte_format="canonical", **disk)  # As on a GPU. Mamba's state stays opaque.
    with ReleasedEngine(family, kv_transfer_config=pool) as writer:
        computed = writer.generate(question)
    with Engine(family, kv_transfer_config=pool) as reader:
        reader.spoil_pages()
        loaded = reader.generate(question)
        reader.drain()
        previous = reader.in_scheduler(lambda s: s.connector.scheduler.namespace.previous.namespace.id.hex())
    assert (computed.pooled, loaded.pooled, loaded.tokens) == (0, pooled, computed.tokens)

    # What was used has moved to format 2.
    config = config_file(tmp_path, **disk)
    assert kvpool("clear", previous, "--yes", "--json", "-c", config).json["namespace"] == previous
    with Engine(family, kv_transfer_config=pool) as reader:
        reader.spoil_pages()
        moved = reader.generate(question)
    assert (moved.pooled, moved.tokens) == (pooled, computed.tokens)


@pytest.mark.parametrize("kind", [local, on_disk, valkey, mooncake])
def test_a_released_engine_and_a_new_one_run_side_by_side_on_each_store(kind, runtime_dir):
    with kind(runtime_dir) as (settings, _):
        pool = connector(**settings, staging_memory="16MiB")
        with ReleasedEngine(kv_transfer_config=pool) as old, Engine(kv_transfer_config=pool) as new:
            tokens, longer = saved(old, prompt(200)), prompt(330)
            check(new.generate(longer), 192, longer)
            new.forget()
            check(new.generate(longer), 320, longer)
            check(old.generate(tokens), 192, tokens)


def test_format_1_is_read_into_longer_chunks_and_clearing_the_model_clears_both_formats(disk, tmp_path):
    pool = connector(**disk)
    with ReleasedEngine("deep", kv_transfer_config=pool, served_model_name="ours") as old:
        saved(old, tokens := prompt(600))
    with Engine("deep", kv_transfer_config=pool, served_model_name="ours") as new:
        assert "chunks of 512 tokens" in new.log
        check(new.generate(tokens), 512, tokens, "deep")
        new.forget()
        config = config_file(tmp_path, **disk)
        assert len(kvpool("explain", "--json", "-c", config).json["shared"]) == 1
        assert len(kvpool("clear", "ours", "--yes", "--json", "-c", config).json["namespaces"]) == 2
        check(new.generate(tokens), 0, tokens, "deep")


def test_a_released_decode_instance_does_not_wait_for_a_new_prefill_instance_and_a_new_one_does(disk):
    patient = connector("kv_consumer", **disk, handover_timeout=3000)
    with ReleasedEngine(kv_transfer_config=patient) as old, Engine(kv_transfer_config=patient) as new:
        old.generate(prompt(200, 1))
        with Engine(kv_transfer_config=connector("kv_producer", **disk)) as prefill:
            params = prefill.generate(tokens := prompt(200), max_tokens=1).kv_transfer_params
            assert (params["kvpool_tokens"], params["kvpool_format_2_tokens"]) == (0, 192)
            check(new.generate(tokens, kv_transfer_params=params), 192, tokens)
            check(old.generate(tokens, kv_transfer_params=params), 0, tokens)


def test_mooncakes_direct_transfer_reads_format_1(runtime_dir):
    with mooncake(runtime_dir) as (settings, _):
        settings["mooncake"]["transfer"] = "direct"
        with ReleasedEngine(kv_transfer_config=connector(**settings)) as old:
            tokens = saved(old, prompt(200))
        with Engine(kv_transfer_config=connector(**settings)) as new:
            check(new.generate(tokens), 192, tokens)


def test_an_engine_takes_the_encoding_that_a_released_engine_stored(disk):
    question, pool = about(image(1)), ec_connector("ec_both", **disk)
    with ReleasedEngine(model("vision"), ec_transfer_config=pool) as writer:
        computed = writer.generate(question)
    with Instance(ec_connector("ec_consumer", **disk)) as reader:
        loaded = reader.generate(question)
        assert (reader.count("hits"), reader.take_encoded(), loaded.tokens) == (1, 0, computed.tokens)


def through_the_api(process, settings, call, seed):
    """Saves or loads 192 tokens whose KV follows from `seed`. Returns the count, and if the KV is there."""

    def use_pool(child):
        import torch

        from kvpool import Pool

        kv = torch.randn(3, 12, 2, 16, 64, generator=torch.Generator().manual_seed(seed)).half()
        cache = kv.clone() if call == "save" else torch.zeros_like(kv)
        with Pool(settings | {"timeout": 30}) as pool:
            pool.register(list(cache), model="my-model")
            return getattr(pool, call)(range(seed, seed + 192), range(12)), torch.equal(cache, kv)

    return process.execute(use_pool)


def test_the_python_api_loads_what_the_released_one_stored(disk):
    with ReleasedProcess() as writer, Process() as reader:
        assert through_the_api(writer, disk, "save", seed=1) == (192, True)
        writer.assert_released()
        assert through_the_api(reader, disk, "load", seed=1) == (192, True)
        assert through_the_api(reader, disk, "load", seed=2) == (0, False)


@pytest.mark.parametrize("released_server", [True, False], ids=["released-server", "released-client"])
def test_a_client_works_with_the_other_versions_node_server(runtime_dir, released_server):
    settings = {"local": {"memory": "64MiB"}}
    with ReleasedProcess() as released, Process() as current:
        owner, guest = (released, current) if released_server else (current, released)
        assert through_the_api(owner, settings, "save", seed=1) == (192, True)  # This starts the server.
        (server,) = servers_in(runtime_dir)
        assert (psutil.Process(server).cmdline()[0] == released_python(optimised=False)[0]) == released_server
        assert {"node.sock", "node.sock.lock", "node.sock.log"} <= {
            f.name for f in runtime_dir.glob("kvpool/*")
        }

        assert through_the_api(guest, settings, "load", seed=1) == (192, True)
        assert through_the_api(guest, settings, "save", seed=2) == (192, True)
        assert through_the_api(owner, settings, "load", seed=2) == (192, True)
        released.assert_released()

    def guest_command(*arguments):
        command = [*(KVPOOL if released_server else released_kvpool()), *arguments, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    assert guest_command("status")["capacity"] == 64 * 2**20
    assert guest_command("clear", "my-model", "--yes")["removed"] == 12
    assert guest_command("stop")["pid"] == server
    assert not servers_in(runtime_dir)


def test_a_quota_for_the_released_namespace_holds_after_the_upgrade(disk, tmp_path):
    with ReleasedEngine(kv_transfer_config=connector(**disk)) as old:
        saved(old, prompt(200))
    (released,) = kvpool("explain", "--json", "-c", config_file(tmp_path, **disk)).json["namespaces"]
    two_chunks = {"namespaces": {released["id"]: {"quota": "256KiB"}}}
    with (
        node_server("64MiB", local=two_chunks) as node,
        Engine(kv_transfer_config=connector(**node.settings)) as new,
    ):
        wait_until(lambda: kvpool("explain", "--json", "-c", node.config).json["namespaces"], "the record")
        saved(new, prompt(300))
        used = [each["used"] for name, each in node.status()["namespaces"].items() if name != TABLE.hex()]
    assert used == [2**18]
