"""docs/start/migration.md, followed with the real `AscendStoreConnector` of each release."""

import json
import os
import re
import subprocess
import sys

import pytest

from kvpool.config import migration
from tests.ascend.engines import (
    HIT,
    PROMPT,
    RELEASES,
    AscendEngine,
    device_environment,
    vllm_ascend,
)
from tests.ops.commands import config_file
from tests.support.harness import connector, prompt, saved
from tests.support.node_server import KVPOOL

THEIR_SETTINGS = {"backend": "mooncake", "lookup_rpc_port": "0", "load_async": False}


def theirs(role="kv_both"):
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_role": role,
        "kv_connector_extra_config": THEIR_SETTINGS,
    }


def renamed(config):
    return config | {"kv_connector": "KVPoolConnector"}


@pytest.fixture
def patient(runtime_dir, monkeypatch):
    """Gives kvpool the tests' deadlines from a file, so that the connector's config stays as it was."""
    settings = connector(backend="mooncake", staging_memory="16MiB", hold_memory="16MiB")
    monkeypatch.setenv(
        "KVPOOL_CONFIG", str(config_file(runtime_dir, **settings["kv_connector_extra_config"]))
    )


class TheirEngine(AscendEngine):
    """An engine with `AscendStoreConnector`, whose saves hold no blocks and need no steps."""

    def __init__(self, release, role="kv_both"):
        # Its scheduler asks a worker through a socket, which every engine on a host would put in one place.
        env = {"VLLM_RPC_BASE_PATH": os.environ["XDG_RUNTIME_DIR"]}
        super().__init__(release, kv_transfer_config=theirs(role), env=env)

    def drain(self):
        def wait_for_saves(_):
            from vllm.distributed.kv_transfer import get_kv_transfer_group

            if sender := get_kv_transfer_group().connector_worker.kv_send_thread:
                sender.request_queue.join()

        self.call("collective_rpc", wait_for_saves)
        super().drain()

    def spoil_pages(self):
        """Its loads in 0.30 do not wait for the device, whose late writes would then spoil them."""
        super().spoil_pages()
        self.call("collective_rpc", lambda _: sys.modules["torch"].npu.synchronize())


def command(*arguments):
    """Runs `kvpool` as on an Ascend host, and returns its JSON."""
    result = subprocess.run(
        [*KVPOOL, *arguments, "--json"], env=os.environ | device_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.engine
@pytest.mark.parametrize("release", RELEASES)
def test_moving_over_and_rolling_back_on_one_cluster(release, cluster, patient):
    with TheirEngine(release) as old, AscendEngine(release, kv_transfer_config=renamed(theirs())) as new:
        saved(old, PROMPT)
        old.check(HIT)
        assert "lookup_rpc_port has no effect in kvpool" in new.log
        saved(new, PROMPT)  # The pool starts cold.
        new.check(HIT)

        # Only kvpool saves a block that generated tokens complete.
        for engine, pooled in (old, 128), (new, 256):
            question = prompt(254, seed=1)
            answer = engine.generate(question, max_tokens=4).tokens
            engine.forget()
            assert engine.generate(question + answer, max_tokens=1).pooled == pooled

        namespace = re.search(r"kvpool namespace (\w+):", new.log)[1]
        assert command("clear", namespace[:8], "--yes")["removed"] > 0  # Part of an id needs the record.
        old.forget(), new.forget()
        old.check(HIT)
        new.check(0)
        if release == "0.35.0rc1":  # 0.30 has no reset.
            new.forget()
            assert old.call("reset_prefix_cache", reset_connector=True)
            new.check(0)


@pytest.mark.slow
def test_the_doctor_checks_their_cluster_through_an_npu(cluster, patient):
    checks = {check["name"]: check for check in command("doctor")["checks"]}
    assert checks["device"]["detail"].startswith("npu:0")
    assert checks["mooncake"]["status"] == "ok" and "over ascend" in checks["mooncake"]["detail"]


@pytest.mark.engine
@pytest.mark.parametrize("release", RELEASES)
def test_a_renamed_child_of_multi_connector_hits_and_a_consumer_looks_up(release, cluster, patient):
    def wrapped(role):
        children = {"connectors": [renamed(theirs(role))]}
        return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": children}

    with AscendEngine(release, kv_transfer_config=wrapped("kv_producer")) as producer:
        saved(producer, PROMPT)
    with AscendEngine(release, kv_transfer_config=wrapped("kv_consumer")) as consumer:
        consumer.check(HIT)


def keys_read_by_their_connector(release):
    folder = vllm_ascend(release) / "vllm_ascend/distributed/kv_transfer/kv_pool/ascend_store"
    source = "".join(file.read_text() for file in folder.rglob("*.py"))
    constants = dict(re.findall(r'^(\w+) = "(\w+)"$', source, re.MULTILINE))
    read = re.findall(
        r'(?:extra_config\.get|get_from_extra_config)\(\s*(?:"(\w+)"|(\w+))',
        source,
    )
    keys = {literal or constants[name] for literal, name in read if literal or name in constants}
    # It passes the private ones to itself, and `pattern` is the model loader's.
    return {key for key in keys if key[0] != "_"} - {"pattern"}


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_kvpool_knows_every_key_that_their_connector_reads(release):
    known = {"backend", "connectors", *migration.HONOURED, *migration.NO_EFFECT, *migration.REFUSED}
    keys = keys_read_by_their_connector(release)
    assert len(keys) > 12 and keys - known == set()
