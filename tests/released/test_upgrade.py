"""The release and the checkout side by side: one reads what the other stored, and uses its node server."""

import json
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from tests.conftest import servers_in
from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import about, image, model
from tests.support.harness import Engine, connector, prompt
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
def test_an_engine_hits_on_what_a_released_engine_stored(disk, family):
    question, pooled = (ABOUT_AN_IMAGE, 128) if family == "llava" else (prompt(200), 192)
    pool = connector(byte_format="canonical", **disk)  # As on a GPU. Mamba's state stays opaque.
    with ReleasedEngine(family, kv_transfer_config=pool) as writer:
        computed = writer.generate(question)
    with Engine(family, kv_transfer_config=pool) as reader:
        reader.spoil_pages()
        loaded = reader.generate(question)
    assert (computed.pooled, loaded.pooled, loaded.tokens) == (0, pooled, computed.tokens)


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
