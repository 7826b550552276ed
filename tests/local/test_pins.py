"""The server's pins, with and without a time limit, and the refill of a server that starts."""

import os
import shutil
import time

import pytest

from kvpool.errors import KVPoolError, StoreError
from kvpool.namespace import Namespace
from kvpool.namespace.registry import NamespaceRecord, read_records, write_record
from kvpool.testing import eventually, load, make_keys, save
from tests.support.node_server import node_server, settled

KIB = 1024


def pin(store, keys, name=None):
    name = name or os.urandom(6).hex()
    assert store.call("pin", {"id": name, "keys": b"".join(keys)})["not_saved"] is None
    return name


def retain(store, name, keys, seconds=600):
    return store.call("retain", {"name": name, "keys": b"".join(keys), "seconds": seconds})["objects"]


def where(store, keys):
    return list(store.call("peek", {"keys": b"".join(keys)})["found"])


def pinned(store):
    return {each["id"]: each for each in store.call("pins")["pins"]}


def flood(store, prompts=200):
    """Moves over 32 times the pool's size, after which the policy expects nothing of what lay idle."""
    for _ in range(prompts):
        keys = make_keys(4)
        save(store, keys)
        for _ in range(3):
            store.exists(keys), load(store, keys)


def recorded(store):
    namespace = Namespace({"name": os.urandom(4).hex()})
    assert write_record(store, NamespaceRecord.of(namespace))
    return namespace.id


@pytest.fixture
def store():
    """On a server of its own, whose policy has learnt nothing from another test's floods."""
    with node_server(256 * KIB, timeout=30) as server:
        yield server.open()


def test_pins_that_share_a_head_pay_for_it_once_and_outlast_a_flood(store):
    first = make_keys(10)
    second = first[:6] + make_keys(6, namespace=first[0][:12])
    save(store, first)
    names = pin(store, first), pin(store, second)  # The second's tail is not pooled yet.
    save(store, second)
    assert store.call("pins")["pinned_bytes"] == store.call("pins")["budget"] == 64 * KIB
    with pytest.raises(KVPoolError, match=r"takes 4 KiB.*68 KiB of a budget of 64 KiB.*local.pin_memory"):
        pin(store, make_keys(1))
    pin(store, first, names[0])  # Again, which needs no further room.
    flood(store)
    assert all(load(store, first)) and all(load(store, second))

    store.call("unpin", {"id": names[0]})
    flood(store)
    assert where(store, first) == [1] * 6 + [0] * 4 and all(load(store, second))


def test_a_retain_ends_by_time_or_name_and_gives_way_to_a_pin(store):
    brief, released, long = make_keys(4), make_keys(8), make_keys(12)
    assert retain(store, "released", released) == 8
    assert retain(store, "long", long[:2]) == 2
    assert retain(store, "long", long[2:], 0.01) == 6, "the head that fits, for the longer time"
    save(store, brief + released + long)
    assert store.call("release", {"name": "released"}) == {"released": True}
    assert retain(store, "brief", brief, 0.3) == 4
    eventually(lambda: store.call("pins")["retained"] == 1)
    flood(store)
    assert where(store, brief + released + long) == [0] * 12 + [1] * 8 + [0] * 4

    with pytest.raises(KVPoolError, match="refused"):
        pin(store, make_keys(17))
    assert store.call("pins")["retained"] == 1
    pin(store, make_keys(16))
    assert store.call("pins")["retained"] == 0


def test_a_pin_ends_with_a_removal_or_a_clear_and_frees_its_memory(store):
    removed, cleared, waiting, other = (make_keys(2) for _ in range(4))
    save(store, removed + cleared + other)
    kept = [pin(store, keys) for keys in (removed, cleared, waiting, other)][-1]
    store.remove(removed[1:])
    store.clear(cleared[0][:12]), store.clear(waiting[0][:12])
    settled(store, leased=8 * KIB, leases=2, used=12 * KIB)
    assert list(pinned(store)) == [kept]


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("pin", {"id": "../../../../x", "keys": bytes(48)}),
        ("pin", {"id": "0" * 12, "keys": bytes(47)}),
        ("retain", {"name": "a", "keys": bytes(48), "seconds": float("nan")}),
        ("forget", {"prompts": [{"chunk_keys": []}]}),
    ],
)
def test_a_malformed_call_is_refused(store, call, arguments):
    with pytest.raises(StoreError, match="cannot read that call"):
        store.call(call, arguments)
    assert not pinned(store)


def test_a_peek_is_no_traffic_and_a_flood_leaves_the_records(store):
    keys, namespace = make_keys(8), recorded(store)
    save(store, keys)
    before = store.status()
    for _ in range(20):
        assert where(store, keys[:1] + make_keys(1))[1] == 0
        save(store, make_keys(4))
    assert where(store, keys) == [0] * 8
    assert all(store.status()[name] == before[name] for name in ("hits", "misses"))
    assert [record.id for record in read_records(store)] == [namespace.hex()]
    store.clear(b"kvpool-table")


@pytest.mark.slow
def test_pins_and_then_the_hottest_come_back_after_a_kill_a_reboot_and_a_smaller_budget(tmp_path):
    with node_server("1MiB", local={"tiers": "disk"}, disk={"path": tmp_path}, timeout=30) as server:
        store = server.open()
        namespace = recorded(store)
        prompt, cold, hot = (make_keys(count, namespace=namespace) for count in (20, 150, 40))
        name, gone = pin(store, prompt), pin(store, cold[:2])
        store.call("unpin", {"id": gone})
        for keys in prompt, cold, hot, (unrecorded := make_keys(4)):
            save(store, keys)

        def restart(end, edit=("", "")):
            end()
            server.config.write_text(server.config.read_text().replace(*edit))
            server.start()
            assert list(eventually(lambda: pinned(store))) == [name]

        restart(server.stop, edit=("1MiB", "400KiB"))
        eventually(lambda: "refilled" in server.log.read_text())
        assert where(store, prompt + hot) == [1] * 60 and where(store, unrecorded) == [2] * 4
        found = where(store, cold)
        assert found == sorted(found) and 25 < found.count(1) < 40, "its head, as far as there is room"
        assert store.status()["evicted"] == 0
        save(store, make_keys(8))
        assert where(store, hot) == [1] * 40, "what was hottest is evicted last"

        def reboot():
            server.kill()
            shutil.rmtree(f"{server.socket}.state")

        restart(reboot)
        eventually(lambda: where(store, prompt + hot) == [1] * 60)
        flood(store)
        assert where(store, prompt) == [1] * 20 and all(load(store, prompt))

        restart(server.kill, edit=("400KiB", "200KiB"))
        assert pinned(store)[name]["over_budget"] and store.call("pins")["pinned_bytes"] == 0
        assert "Traceback" not in server.log.read_text()


def test_an_ended_pin_stays_so_when_its_disk_comes_back_and_a_reload_names_those_over_the_budget(tmp_path):
    with node_server("1MiB", local={"tiers": "disk"}, disk={"path": str(tmp_path)}, timeout=30) as server:
        store = server.open()
        kept, ended, again = (pin(store, make_keys(12)) for _ in range(3))

        def reload(**local):
            settings = server.settings | {"local": server.settings["local"] | local}
            report = store.call("reload", {"path": str(server.config), "content": settings})
            eventually(lambda: pinned(store))
            return report

        reload(tiers=[])
        for name in ended, again:
            store.call("unpin", {"id": name})
        pin(store, make_keys(12), again)
        [warning] = reload(memory="256KiB")["warnings"]
        assert "no room for 1 of them" in warning
        assert {name: each["over_budget"] for name, each in pinned(store).items()} == {
            kept: False,
            again: True,
        }
        assert {path.stem for path in tmp_path.glob("node-*/*.pin")} == {kept, again}


@pytest.mark.parametrize("has_home", [True, False])
def test_a_pin_that_ended_while_its_disk_was_out_stays_so_after_a_reboot(tmp_path, has_home):
    env = {} if has_home else {"XDG_STATE_HOME": os.devnull}
    with node_server(
        "1MiB", env=env, local={"tiers": "disk"}, disk={"path": str(tmp_path)}, timeout=30
    ) as server:
        store, prompts = server.open(), [make_keys(2) for _ in range(4)]
        kept, unpinned, _, again = (pin(store, keys) for keys in prompts)
        if has_home:
            settings = server.settings | {"local": server.settings["local"] | {"tiers": []}}
            store.call("reload", {"path": str(server.config), "content": settings})
            eventually(lambda: pinned(store))
        store.clear(prompts[2][0][:12])
        for name in unpinned, again:
            assert store.call("unpin", {"id": name})["not_saved"] is None
        pin(store, prompts[3], again)

        server.kill()
        shutil.rmtree(f"{server.socket}.state")
        server.start()
        assert eventually(lambda: pinned(store)).keys() == {kept, again}
        assert {path.stem for path in tmp_path.glob("node-*/*.pin")} == {kept, again}


def test_a_refill_waits_for_loads_and_a_pin_is_written_again_to_a_tier_that_lost_it(start_node, tmp_path):
    node = start_node(disk={"path": tmp_path})
    prompt, wanted = node.stored(16), node.stored(1)
    node.fetches.shut()
    loading = node.threads.submit(load, node.client, wanted)
    node.fetches.holds(1)
    pin(node.client, prompt)
    fetching = node.threads.submit(node.client.call, "prefetch", {"keys": b"".join(prompt)})
    node.has_queued(2)
    time.sleep(0.1)
    assert node.fetches.keys == wanted
    node.fetches.open()
    assert loading.result(60) == [True] and fetching.result(60) == {"problem": None}
    assert where(node.client, prompt) == [1] * 16

    for _ in range(2):  # Past the audits of the fetch.
        node.skip(6)
    node.tier.remove(prompt)
    save(node.client, make_keys(1))
    eventually(lambda: node.skip(6) or all(node.tier.exists(prompt)))


@pytest.mark.slow
def test_a_pin_holds_through_a_reload_that_shrinks_the_pool_and_ends_at_max_age():
    with node_server("1MiB", timeout=30) as server:
        store, prompt = server.open(), make_keys(12)
        name = pin(store, prompt)
        save(store, prompt)
        flood(store, 80)

        def reload(**changes):
            settings = server.settings | {"local": server.settings["local"] | {"memory": "256KiB"}} | changes
            store.call("reload", {"path": str(server.config), "content": settings})
            eventually(lambda: pinned(store) is not None)

        reload()
        flood(store)
        assert all(load(store, prompt)) and pinned(store)[name]["bytes_in_memory"] == 48 * KIB
        reload(max_age=1)
        settled(store, used=0)
        eventually(lambda: not pinned(store))
