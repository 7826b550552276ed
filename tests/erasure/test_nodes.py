"""An erasure reaches every node that shares a store, and nothing brings the data back."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvpool.admin.operations import ClearData, OwnPool
from kvpool.config import Settings
from kvpool.keys import tenant_id
from kvpool.testing import eventually, load, make_keys, save
from tests.erasure.traces import (
    client_of,
    count_in,
    files_in,
    memory_files_of,
    samples_of,
    tenant_keys,
    values_in,
)
from tests.ops.commands import config_file, kvpool
from tests.support.node_server import node_server

pytestmark = pytest.mark.slow

LONG_GRACE = [
    sys.executable,
    "-P",
    "-c",
    "from kvpool.server import tier_eraser; tier_eraser.GRACE_POLLS *= 3; "
    "from kvpool.cli import main; main()",
]
"""For a server whose report must name other nodes. It waits only for those that begin within the grace."""


class Node:
    """A node server over a disk of its own and Valkey, with a client."""

    def __init__(self, stack, directory, valkey, **settings):
        self.disk = directory
        sections = {"disk": {"path": str(directory)}, "valkey": {"url": valkey.url}}
        own = {"local": {"tiers": ["disk", "valkey"]}, "staging_memory": "4MiB", "timeout": 30}
        self.server = stack.enter_context(node_server("8MiB", **own, **sections, **settings))
        self.store = self.server.open()

    def has(self, keys):
        """How many samples of these objects lie anywhere in its memory and its files."""
        return count_in([*memory_files_of(self.server.pid), *files_in(self.disk)], samples_of(keys))

    def settle(self):
        eventually(lambda: not any(t.get("backlog_objects") for t in self.store.status()["tiers"].values()))

    def reboot(self):
        """Starts the server again, without what it kept beside its socket."""
        self.server.socket.with_name("node.sock.erasures").unlink(missing_ok=True)
        self.server.start()
        self.store = self.server.open()

    def reload(self, **local):
        self.server.settings["local"] |= local
        self.server.config.write_text(json.dumps(self.server.settings))
        kvpool("reload", "-c", self.server.config)

    def clear(self, *arguments, code=0):
        return kvpool("clear", *arguments, "-c", self.server.config, "--yes", "--json", code=code)


@pytest.fixture
def new_node(stack, tmp_path, valkey):
    return lambda **settings: Node(stack, tmp_path / os.urandom(4).hex(), valkey, **settings)


def erase(settings, salt):
    """As the command does, but on any thread."""
    with closing(OwnPool(Settings.of(settings))) as pool:
        return pool.run(ClearData(tenant=salt))


def spread(keys, first, *others):
    save(first.store, keys)
    first.settle()
    for node in others:
        assert all(load(node.store, keys))
        node.settle()


def test_a_tenant_leaves_running_frozen_and_stopped_nodes_and_may_then_return(new_node, valkey):
    first, running, frozen, stopped = nodes = [new_node(command=LONG_GRACE), *(new_node() for _ in range(3))]
    gone, kept, untold = (
        tenant_keys("acme") + tenant_keys("acme", 2, 2**17),
        tenant_keys("zeta"),
        make_keys(4),
    )
    spread(gone + kept + untold, *nodes)
    assert [node.has(gone) for node in nodes] == [18] * 4
    frozen.server.freeze()
    stopped.server.kill()

    report = first.clear("--tenant", "acme").json
    assert report.pop("nodes")[0].endswith(str(running.server.socket))
    assert report == {"tenant": tenant_id("acme").hex(), "removed": 6, "tiers": ["memory", "disk", "valkey"]}
    assert (first.has(gone), running.has(gone)) == (0, 0)

    stopped.reboot()
    assert (stopped.has(gone), any(load(stopped.store, gone))) == (0, False)
    frozen.server.thaw()
    frozen.server.stop()  # A stopping server writes back all that its tiers lack.
    assert count_in(values_in(valkey), samples_of(gone)) == 0
    frozen.server.start()
    assert frozen.has(gone) == 0
    for node in first, running, stopped:
        assert all(load(node.store, kept + untold))

    spread(gone, running, first, stopped)
    stopped.server.stop()
    stopped.reboot()
    assert set(stopped.store.exists(gone)) == {2}  # An erasure is carried out once.


def test_a_store_that_is_down_is_reported_and_erased_when_it_returns(new_node, valkey, tmp_path):
    first, second = new_node(), new_node()
    gone, kept, plain = tenant_keys("acme"), tenant_keys("zeta"), tenant_keys(None)
    spread(gone + kept + plain, first, second)
    with client_of(valkey) as client:
        client.save()
    valkey.kill()
    second.server.kill()

    result = first.clear("--tenant", "acme", code=1)
    assert (result.json["tiers"], list(result.json["problems"])) == (["memory", "disk"], ["valkey"])
    assert "not complete" in result.err and "acme" not in result.out + result.err
    assert first.has(gone) == 0
    first.server.kill()
    second.reboot()
    assert second.store.exists(gone + kept + plain) == bytes(8) + bytes([2] * 4)

    second.server.freeze()
    valkey.start()
    assert count_in(values_in(valkey), samples_of(gone)) == 12
    first.server.start()  # It has noted what it owes.
    assert not any(load(first.server.open(), gone))
    eventually(lambda: count_in(values_in(valkey), samples_of(gone)) == 0)
    second.server.thaw()
    eventually(lambda: second.has(gone) == 0 and all(load(second.store, kept)))


def test_erasures_at_once_hold_and_outlast_a_store_that_loses_their_record(new_node, valkey, tmp_path):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    first, second, stopped = nodes = [new_node(encryption={"key_file": str(key_file)}) for _ in range(3)]
    prompts = [tenant_keys(salt) for salt in ("one", "two", "three", "kept")]
    spread(keys := [key for each in prompts for key in each], *nodes)
    stopped.server.kill()

    pools = first.server.settings, second.server.settings, first.server.settings | {"backend": "valkey"}
    with ThreadPoolExecutor(3) as threads:
        reports = list(threads.map(erase, pools, ("one", "two", "three")))
    assert [(each["removed"], each.get("problems")) for each in reports] == [(4, None)] * 3
    for node in first, second:
        eventually(lambda node=node: node.has(keys[:12]) == 0)

    with client_of(valkey) as client:
        client.flushall()
    eventually(lambda: max(map(len, values_in(valkey)), default=0) > 8000)
    stopped.reboot()
    eventually(lambda: load(stopped.store, keys) == [False] * 12 + [True] * 4)


def test_everything_goes_and_neither_a_new_node_nor_a_new_cluster_repeats_that(new_node, valkey, start_store):
    first, second = new_node(command=LONG_GRACE), new_node()
    keys = tenant_keys("acme") + tenant_keys(None) + make_keys(4)
    spread(keys, first, second)
    report = first.clear("--all").json
    assert (report["all"], report["removed"], len(report["nodes"])) == (True, 12, 1)
    assert first.has(keys) == second.has(keys) == count_in(values_in(valkey), samples_of(keys)) == 0

    spread(keys, second, new_node(), first)

    elsewhere, _ = start_store("valkey")
    other_cluster = first.server.open(backend="valkey", **elsewhere)
    save(other_cluster, theirs := make_keys(4))
    first.server.stop()
    config_file(first.server.config.parent, **first.server.settings | elsewhere).rename(first.server.config)
    first.server.start()
    time.sleep(2.5)
    assert all(load(first.server.open(), theirs + keys))


def test_a_reload_neither_cuts_an_erasure_short_nor_brings_it_back_with_a_former_disk(new_node, valkey):
    first, second = new_node(command=LONG_GRACE), new_node()
    gone, later, kept = tenant_keys("acme"), tenant_keys("later"), tenant_keys("zeta")
    spread(gone + later + kept, first, second)
    with ThreadPoolExecutor(1) as threads:
        erasing = threads.submit(erase, first.server.settings, "acme")
        eventually(lambda: not any(second.store.exists(gone)))
        second.reload(backlog="4MiB")
        first.reload(memory="12MiB")
        report = erasing.result()
    assert (report["removed"], len(report["nodes"]), report.get("problems")) == (4, 1, None)
    assert first.has(gone) == second.has(gone) == 0

    first.reload(tiers=[])
    assert first.clear("--tenant", "later").json["tiers"] == ["memory"]
    assert first.has(later) == 12, "on the disk that is no tier now"
    first.reload(tiers=["disk"])
    assert load(first.store, later + kept) == [False] * 4 + [True] * 4
    eventually(lambda: first.has(later) == 0)


def test_a_salt_is_taken_exactly_as_given_and_one_that_finds_nothing_is_pointed_out(
    tmp_path, opened, monkeypatch
):
    monkeypatch.setattr("kvpool.erasure.direct.GRACE_POLLS", 0)
    settings = {"backend": "disk", "disk": {"path": str(tmp_path / "pool")}}
    store, file = opened(**settings), config_file(tmp_path, **settings)
    salts = ["acme", "Acme", " acme", "acme\r", "--all", "*", "007", "租户/../é", "$HOME", "x" * 5000]
    save(store, keys := [key for salt in salts for key in tenant_keys(salt, 1)])
    printed = kvpool("clear", "--tenant", tenant_id("acme").hex(), "-y", "-c", file).out
    assert "Removed 0 objects" in printed and "not the id" in printed
    for count, salt in enumerate(salts, 1):
        assert "warnings" not in kvpool("clear", "--tenant", salt, "-y", "--json", "-c", file).json
        assert load(store, keys) == [False] * count + [True] * (len(salts) - count)


def test_the_salt_must_be_one_and_not_empty(tmp_path):
    file = config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool"})
    for arguments in (
        [],
        ["--tenant", ""],
        ["--tenant", "a", "--all"],
        ["model", "--all"],
        ["--tenant", "a", "--tenant", "b"],
    ):
        assert "Nothing was cleared" in kvpool("clear", *arguments, "-y", "-c", file, code=2).err
    assert not (tmp_path / "pool").exists()
