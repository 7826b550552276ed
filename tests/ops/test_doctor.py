"""`kvpool doctor`, against real stores that work and that do not."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from kvpool.config import Settings
from kvpool.remote.store import RemoteStore
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, make_keys, save
from kvpool.tools import doctor as doctor_tool
from tests.conftest import servers_in
from tests.ops.commands import WITHOUT_TORCH, config_file, kvpool
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode, Valkey, free_port

pytestmark = pytest.mark.usefixtures("isolated")


def doctor(file, *arguments, code=0):
    report = kvpool("doctor", "-c", file, "--json", *arguments, code=code).json
    assert report["ok"] == (code == 0)
    return report["checks"]


def having(status, checks):
    return {check["name"]: check for check in checks if check["status"] == status}


@pytest.mark.slow
def test_it_goes_through_every_tier_and_leaves_nothing(tmp_path):
    with Master() as master, StorageNode(master, "64MB"), Valkey() as valkey:
        tiers = {"disk": {"path": str(tmp_path)}, "valkey": {"url": valkey.url}, "mooncake": master.section}
        with node_server(local={"tiers": list(tiers)}, timeout=30, **tiers) as server:
            passed = having("ok", doctor(server.config))
            assert list(passed) == ["versions", "settings", "device", "local", *tiers]
            for name in ("local", *tiers):
                speeds = passed[name]["bytes_per_second"]
                assert speeds["save"] > 0 < speeds["load"]
            assert server.status()["objects"] == server.open(backend="disk").status()["used"] == 0


def fill(store, count):
    """Returns the keys that the store then holds."""
    prompts = [make_keys(4, 2**16) for _ in range(count // 4)]
    for keys in prompts:
        save(store, keys)
    return [key for keys in prompts for key, found in zip(keys, store.exists(keys), strict=True) if found]


@pytest.mark.parametrize("through", ["disk", "local"], ids=["directly", "through-a-server-that-it-starts"])
def test_no_command_with_less_capacity_takes_anything_from_a_full_disk(runtime_dir, tmp_path, through):
    disk = {"path": tmp_path / "pool", "capacity": "8MiB"}
    settings = Settings.of({"backend": "disk", "disk": disk, "timeout": 30})
    with closing(open_store(StoreContext(settings, Role.WORKER))) as store:
        held = fill(store, 160)
        local = {"memory": "64MiB", "tiers": ["disk"]}
        file = config_file(
            tmp_path, backend=through, local=local, disk=disk | {"capacity": "1MiB"}, timeout=30
        )
        assert having("ok", doctor(file))["disk"]["bytes_per_second"]["save"] > 0
        bench = "bench", "--configured", "--shape", "llama-8b-tp8", "--size", "2MiB", "--rounds", "1"
        for command in bench, ["status"], ["explain"]:
            kvpool(*command, "-c", file)
        assert 100 < len(held) < 160 and all(store.exists(held))


def test_it_and_the_benchmark_evict_nothing_from_a_full_node_server():
    with node_server("8MiB", timeout=30) as server:
        held = fill(store := server.open(), 160)
        assert "too full" in having("ok", doctor(server.config))["local"]["detail"]
        arguments = "--configured", "--shape", "llama-8b-tp8", "--size", "2MiB", "-c", server.config
        assert "evicts nothing" in kvpool("bench", *arguments, code=1).err
        assert len(held) > 100 and all(store.exists(held))


def test_with_no_server_it_starts_one_and_says_so(runtime_dir, tmp_path):
    file = config_file(tmp_path, local={"memory": "8MiB"})
    first = kvpool("doctor", "-c", file).out
    # It knows a server that it started by an uptime, which is in tenths of a second.
    eventually(lambda: kvpool("status", "-c", file, "--json").json["uptime"] >= 1)
    second = kvpool("doctor", "-c", file).out
    assert "ok      local: the node server at" in first
    assert ("`kvpool stop`" in first, "`kvpool stop`" in second) == (True, False)
    assert len(servers_in(runtime_dir)) == 1

    config_file(tmp_path, local={"memory": "8MiB", "tenant_quota": "1MiB"})
    assert f"run `kvpool reload -c {file}`" in kvpool("doctor", "-c", file).out
    assert "local.tenant_quota" in kvpool("reload", "--json").json["applied"], "the server knows its file"


@pytest.mark.parametrize(
    ("backend", "cause", "remedy"),
    [
        ("local", "No node server is running", "kvpool serve"),
        ("disk", "a-file", "disk.path"),
        ("valkey", "refused", "valkey.url"),
        ("mooncake", "no master answers", "mooncake.master_server_address"),
    ],
)
def test_a_store_that_is_down_fails_with_its_cause_and_a_remedy(tmp_path, backend, cause, remedy):
    (tmp_path / "a-file").touch()
    sections = {
        "local": {"socket": tmp_path / "none.sock"},
        "disk": {"path": tmp_path / "a-file" / "pool"},
        "valkey": {"url": f"valkey://127.0.0.1:{free_port()}"},
        "mooncake": {"master_server_address": f"127.0.0.1:{free_port()}"},
    }
    file = config_file(tmp_path, backend=backend, **{backend: sections[backend]})
    failed = having("failed", doctor(file, code=1))
    assert list(failed) == [backend]
    assert cause in failed[backend]["detail"]
    assert remedy in failed[backend]["remedy"]


@pytest.mark.slow
def test_a_master_with_no_memory_fails(tmp_path):
    with Master() as master:
        checks = doctor(config_file(tmp_path, backend="mooncake", mooncake=master.section), code=1)
    assert "lends it memory" in having("failed", checks)["mooncake"]["remedy"]


@pytest.mark.slow
@pytest.mark.parametrize("torch", [True, False], ids=["device", "host"])
def test_a_cluster_whose_memory_the_engines_lend_passes_before_they_start(tmp_path, monkeypatch, torch):
    if not torch:
        monkeypatch.setitem(sys.modules, "torch", None)
    with Master() as master:
        section = master.section | {"global_segment_size": "32MB"}
        checks = doctor(config_file(tmp_path, backend="mooncake", mooncake=section))
    assert having("ok", checks)["mooncake"]["bytes_per_second"]["load"] > 0
    assert "lent memory itself" in having("warning", checks)["mooncake"]["detail"]


def test_a_dead_tier_fails_though_memory_works(tmp_path):
    valkey = {"url": f"valkey://127.0.0.1:{free_port()}"}
    with node_server(local={"tiers": ["valkey"]}, valkey=valkey, timeout=30) as server:
        checks = doctor(server.config, code=1)
        assert (list(having("failed", checks)), "local" in having("ok", checks)) == (["valkey"], True)
        # An engine's settings may name only the socket.
        checks = doctor(config_file(tmp_path, local={"socket": server.socket}))
        assert "valkey.url" in having("warning", checks)["valkey"]["remedy"]


@pytest.mark.parametrize("device", ["cpu", "none"])
def test_a_flipped_bit_fails(tmp_path, monkeypatch, device):
    acquire = RemoteStore.acquire

    def flipping(store, keys):
        lease = acquire(store, keys)
        lease.view(0)[-1] ^= 1
        return lease

    monkeypatch.setattr(RemoteStore, "acquire", flipping)
    file = config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool", "capacity": "32MiB"})
    failed = having("failed", doctor(file, "--device", device, code=1))
    assert "not those that were saved" in failed["disk"]["detail"]
    assert ("device" in failed) == (device == "none")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"chunk_token": 64}, "did you mean chunk_tokens"), ({"backend": "valkey"}, "needs valkey.url")],
)
def test_bad_settings_end_it_with_status_2(tmp_path, settings, message):
    failed = having("failed", doctor(config_file(tmp_path, **settings), code=2))
    assert message in failed["settings"]["detail"]


@pytest.mark.parametrize(
    ("vllm", "status"), [("0.35.1", "ok"), ("0.30.0", "ok"), ("0.29.0", "failed"), ("0.36.0", "warning")]
)
def test_the_version_of_vllm_is_judged(monkeypatch, vllm, status):
    monkeypatch.setattr(doctor_tool, "version", lambda name: vllm)
    assert next(doctor_tool.run_checks(None, None)).status == status


def test_it_checks_the_stores_where_there_is_no_torch(tmp_path):
    with node_server(local={"tiers": ["disk"]}, disk={"path": str(tmp_path)}, timeout=30) as server:
        report = subprocess.check_output([*WITHOUT_TORCH, "doctor", "--json", "-c", server.config])
    checks = json.loads(report)["checks"]
    assert {"local", "disk"} <= having("ok", checks).keys()
    assert "device" in having("warning", checks)


def test_a_named_file_replaces_the_one_in_the_environment(tmp_path, monkeypatch):
    (other := tmp_path / "other.yaml").write_text("no_such_setting: 1")
    monkeypatch.setenv("KVPOOL_CONFIG", str(other))
    file = config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool"})
    assert "disk" in having("ok", doctor(file))
