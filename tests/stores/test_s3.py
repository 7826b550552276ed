"""The s3 store on MinIO, and on Garage as the server that differs."""

import contextlib
import itertools
import os
import threading
import time
from collections import Counter

import pytest

from kvpool.errors import StoreBusyError, StoreError
from kvpool.keys import KEY_FORMAT, make_shard_suffix, tenant_id
from kvpool.namespace import registry
from kvpool.store import Role, get_bytes, put_bytes
from kvpool.testing import StoreConformance, eventually, load, make_keys, payload_of, save
from kvpool_backends.s3 import bucket as bucket_module
from kvpool_backends.s3 import catalog, packs
from kvpool_backends.s3.names import Pack
from tests.stores.conftest import counted, works
from tests.support.harness import Engine, check, connector, prompt
from tests.support.node_server import node_server
from tests.support.s3_servers import ENVIRONMENT, Garage, MinIO, Proxy, credentials
from tests.support.s3_traffic import (
    NAMESPACE,
    SUFFIXES,
    hit_of,
    keys_of,
    new_chunks,
    save_prompt,
    share_of,
)

pytestmark = pytest.mark.slow

MOST_REQUESTS = 40
MIB = 2**20


@pytest.fixture(scope="module", params=[MinIO, Garage])
def server(request, isolated):
    with credentials(), request.param() as server:
        yield server


on_one_server = pytest.mark.parametrize("server", [Garage], indirect=True)
"""For what does not depend on the server."""


@pytest.fixture
def section(server):
    return server.new_bucket()


@pytest.fixture
def proxy(server, section):
    """Every client that the test opens goes through it."""
    with Proxy(server) as proxy:
        section["endpoint"] = proxy.endpoint
        yield proxy


@pytest.fixture
def client(opened, section):
    def client(role=Role.WORKER, timeout=30, **s3):
        return opened(role, backend="s3", s3=section | s3, timeout=timeout, staging_memory="8MiB")

    return client


def packs_in(server, section):
    """The packs in the bucket, by their full names."""
    names = {name: Pack.parse(name.partition("kvpool1/")[2]) for name in server.sizes(section)}
    return {name: pack for name, pack in names.items() if pack}


def is_sweeping():
    return any(thread.name == "kvpool-s3-sweep" for thread in threading.enumerate())


@pytest.mark.usefixtures("server")
class TestConformance(StoreConformance):
    @pytest.fixture
    def settings(self, section):
        return {"backend": "s3", "s3": section | {"bucket": f"s3://{section['bucket']}/team/kv/"}}


def test_a_long_prompts_lookup_takes_few_requests_as_a_backend_and_as_a_tier(server, section, client):
    """Eight ranks save 128k tokens to Garage. To MinIO, which is slower, they save 16k through one client."""
    length, ranks = (
        (2048, [client() for _ in range(8)]) if isinstance(server, Garage) else (256, [client()] * 8)
    )
    chunks = new_chunks(length)
    save_prompt(ranks, chunks, decoded=16)
    written = sum((Counter(rank.status()["requests"]) for rank in set(ranks)), Counter())
    assert written["put"] < 8 * length / 2 and written["list"] < 8 * length / 4

    half = length // 2 - 9
    fork, other = new_chunks(length - half, after=chunks[:half]), new_chunks(length)
    with Proxy(server) as proxy:
        section["endpoint"] = proxy.endpoint
        for asked, first, end in (chunks, 0, length), (chunks, 77, length), (fork, 0, half), (other, 0, 0):
            proxy.requests.clear()
            assert hit_of(client(Role.LOOKUP), asked, first) == end
            assert 0 < len(proxy.requests) <= MOST_REQUESTS
        with node_server(local={"tiers": ["s3"]}, s3=section) as node:
            for asked, end in (other, 0), (chunks, length), (fork, half):
                proxy.requests.clear()
                assert hit_of(node.open(Role.LOOKUP, lookup_timeout=30), asked) == end
                assert 0 < len(proxy.requests) <= MOST_REQUESTS


@on_one_server
@pytest.mark.parametrize("writers, readers", [(4, 1), (1, 4)])
def test_a_new_rank_of_another_size_finds_its_heads_from_any_chunk(client, writers, readers):
    save_prompt([client() for _ in range(writers)], chunks := new_chunks(48), decoded=8)
    for first in range(0, 48, 5):
        keys = keys_of(chunks[first : first + 3], share_of(first % readers, readers))
        assert all(load(client(), keys))
        assert all(client(Role.LOOKUP).exists(keys[-1:]))


@on_one_server
def test_replicas_that_take_turns_are_found_in_few_requests(client, proxy):
    chunks, suffix = new_chunks(96), SUFFIXES[:1]
    for rank in range(4):
        store = client()
        for at in range(0, 96, 16):
            save(store, keys_of(chunks[at + rank : at + 16 : 4], suffix))
    reader = client(Role.LOOKUP)
    proxy.requests.clear()
    assert all(reader.exists(keys_of(chunks, suffix))) and len(proxy.requests) <= 3 * 4


@on_one_server
def test_prompts_whose_batches_overtake_each_other_have_a_folder_each(client, proxy):
    writer, prompts = client(), [new_chunks(12) for _ in range(3)]
    leases = [writer.reserve(keys_of(each[at : at + 2])) for at in range(0, 12, 2) for each in prompts]
    for lease in reversed(leases):
        writer.commit(lease)
    for each in prompts:
        reader = client(Role.LOOKUP)
        proxy.requests.clear()
        assert hit_of(reader, each) == 12 and len(proxy.requests) == 2


@on_one_server
def test_a_conversation_that_moves_between_engines_stays_in_one_folder(client, proxy):
    engines, chunks = [client() for _ in range(3)], []
    for engine in engines * 4:
        assert all(load(engine, keys_of(chunks)))
        chunks = new_chunks(3, after=chunks[:-1])  # Each turn drops the end of the last answer.
        save(engine, keys_of(chunks))
    reader = client(Role.LOOKUP)
    proxy.requests.clear()
    assert hit_of(reader, chunks) == len(chunks) and len(proxy.requests) == 2


@on_one_server
def test_a_lookup_reads_no_more_for_all_that_shares_its_system_prompt(server, section, client, proxy):
    writer, system = client(), new_chunks(4)
    prompts = [new_chunks(2, after=system) for _ in range(40)]
    for each in prompts:
        save(writer, keys_of(each))
    assert max(Counter(pack.folder for pack in packs_in(server, section).values()).values()) == 2
    reader = client(Role.LOOKUP)
    proxy.requests.clear()
    assert hit_of(reader, prompts[-1]) == 6 and len(proxy.requests) == 4


@on_one_server
def test_a_running_client_sees_each_write_at_once_and_a_removal_soon(client, monkeypatch):
    ranks, scheduler, chunks = [client(), client()], client(Role.LOOKUP), new_chunks(24)
    for end in range(1, 25):
        assert hit_of(scheduler, chunks) == end - 1
        save_prompt(ranks, chunks[end - 1 : end])
    client().remove(keys_of(chunks[20:21], SUFFIXES[5:6]))
    monkeypatch.setattr(packs, "TRUST_SECONDS", 0)
    assert hit_of(scheduler, chunks) == 20
    assert save(ranks[1], keys_of(chunks, share_of(1, 2))) == 1
    assert hit_of(scheduler, chunks) == hit_of(client(), chunks, first=20) == 24


@on_one_server
def test_the_few_states_of_a_hybrid_are_found_with_its_attention(client, proxy):
    state = make_shard_suffix(500, section=1, key_format=KEY_FORMAT)
    writer, chunks = client(), new_chunks(64)
    save(writer, states := keys_of(chunks[7::8], [state]))
    save(writer, keys_of(chunks))
    reader, keys = client(Role.LOOKUP), keys_of(chunks, [*SUFFIXES, state])
    proxy.requests.clear()
    assert list(map(bool, reader.exists(keys))) == [key[40:] != state or key in states for key in keys]
    assert len(proxy.requests) <= 8


@on_one_server
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_state_that_another_engine_adds_to_a_prompt_is_found(client, ranks):
    """That engine had no state to resume from, so it has loaded nothing, and the attention is there."""
    states = [make_shard_suffix(500, section=1, shard=rank, key_format=KEY_FORMAT) for rank in range(ranks)]
    save_prompt([client() for _ in range(ranks)], chunks := new_chunks(24))
    for state in states:
        save(client(), keys_of(chunks[19:20], [state]))
    keys = keys_of(chunks, [*SUFFIXES, *states])
    expected = [key[40:] not in states or key[:40] == chunks[19] for key in keys]
    assert list(map(bool, client(Role.LOOKUP).exists(keys))) == expected


@on_one_server
def test_a_client_that_remembers_little_still_finds_everything(client, proxy, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_ENTRIES", 8)
    monkeypatch.setattr(catalog, "KEEP_SECONDS", 0)
    store, prompts = client(), [make_keys(10) for _ in range(3)]
    for keys in prompts:
        save(store, keys)
    for keys in prompts:
        proxy.requests.clear()
        assert all(load(store, keys)) and len(proxy.requests) == 3  # A link, a folder and a pack.


def test_records_can_be_replaced_and_are_never_stale(client):
    first, second, key = client(Role.LOOKUP), client(Role.LOOKUP), registry.KEYS[3]
    for value in bytes(registry.RECORD_BYTES), b"x" * registry.RECORD_BYTES:
        first.remove([key])
        assert not any(second.exists([key])) and put_bytes(first, key, value)
        assert get_bytes(second, registry.KEYS[:20]) == {key: value}
    assert second.clear(registry.TABLE) == 1


def test_a_removal_deletes_every_copy_and_keeps_the_rest_with_its_age(server, section, client, monkeypatch):
    keys, racers = make_keys(3, shards=2), [client(), client()]
    leases = [racer.reserve(keys) for racer in racers]
    with monkeypatch.context() as patch:
        patch.setattr(packs.time, "time", lambda: 1_700_000_000)
        for racer, lease in zip(racers, leases, strict=True):
            for index, key in enumerate(keys):
                lease.view(index).data[:] = payload_of(key)
            racer.commit(lease)
    assert len(packs_in(server, section)) == 2
    client().remove([keys[3]])
    for store in *racers, client():
        assert load(store, keys) == [key != keys[3] for key in keys]
    left = packs_in(server, section)
    assert {pack.written for pack in left.values()} == {1_700_000_000}
    assert not any(payload_of(keys[3]) in bytes(server.client(section).get(name).bytes()) for name in left)


@pytest.mark.parametrize("damage, survivors", [("flipped", 3), ("truncated", 0)])
def test_a_damaged_pack_is_a_miss_and_is_saved_again(server, section, client, damage, survivors):
    save(client(), keys := make_keys(4))
    (name,), raw = packs_in(server, section), server.client(section)
    data = bytes(raw.get(name).bytes())
    raw.put(name, data[:-1] + bytes([data[-1] ^ 1]) if damage == "flipped" else data[:100])
    reader = client()
    assert sum(load(reader, keys)) == survivors and counted(reader.stats, "checksum_rejections")
    assert save(reader, keys) == 4 - survivors and all(load(client(), keys))


def test_clearing_deletes_the_bytes_and_nothing_of_anybody_else(server, section, client):
    store, neighbour = client(), client(bucket=f"{section['bucket']}/other")
    alice = [keys_of(new_chunks(3, salt="alice", namespace=each)) for each in (NAMESPACE, os.urandom(12))]
    bob = keys_of(new_chunks(3, salt="bob"))
    for keys in *alice, bob:
        save(store, keys)
    save(neighbour, alice[0])
    scope = f"{NAMESPACE.hex()}/{tenant_id('alice').hex()}"
    foreign = {"photo.jpg", f"kvpool1/packs/{scope}/notes.txt", f"kvpool1/links/{scope}/notes.txt"}
    for name in foreign:
        server.client(section).put(name, b"mine")

    def left():
        return {name for name in server.sizes(section) if not name.startswith(("other/", "kvpool1/usage"))}

    assert client(Role.TOOL).clear_tenant(tenant_id("alice")) == 48
    assert all(tenant_id("bob").hex() in name for name in left() - foreign)
    assert not any(load(store, alice[0])) and all(load(store, bob))
    assert store.clear(NAMESPACE) == 24 and left() == foreign
    assert all(load(neighbour, alice[0]))
    assert save(store, bob) == 24 and all(load(client(), bob[8:]))


def test_clients_together_keep_to_the_capacity_and_keep_what_is_read(server, section, client, monkeypatch):
    monkeypatch.setattr(catalog, "USE_SECONDS", 0)
    server.client(section).put("kvpool1/packs/foreign", bytes(5 * MIB))
    first = client(capacity="4MiB")
    save(first, hot := make_keys(2, 2**16))
    save(first, cold := make_keys(2, 2**16))
    eventually(lambda: "used" in first.status())
    second = client()  # It is told no capacity, and takes the pool's.
    for writer in [first, second] * 12:
        save(writer, latest := make_keys(2, 2**17))
        assert all(load(second, hot))
    eventually(lambda: 3 * MIB < sum(pack.size for pack in packs_in(server, section).values()) <= 4 * MIB)
    assert second.info().capacity == 4 * MIB
    assert [all(load(client(), keys)) for keys in (hot, latest, cold)] == [True, True, False]
    eventually(lambda: not any(cold[0][:12].hex() in name for name in server.sizes(section)))
    assert "kvpool1/packs/foreign" in server.sizes(section)


@on_one_server
def test_a_command_with_a_smaller_capacity_evicts_nothing(client, proxy, opened, section):
    owner = client(capacity="1GiB")
    save(owner, keys := make_keys(8, 2**18))
    eventually(lambda: "used" in owner.status())
    proxy.requests.clear()
    assert works(client(Role.TOOL, capacity="1MiB"), 2**18)
    eventually(lambda: not is_sweeping())
    assert not any("usage" in line or "delete" in line for line in proxy.requests)
    commands_server = opened(client={"may_shrink": False}, backend="s3", s3=section | {"capacity": "1MiB"})
    assert works(commands_server, 2**18)
    eventually(lambda: not is_sweeping())
    assert commands_server.info().capacity == 2**30
    assert all(load(client(), keys))


def test_throttling_fails_calls_and_keeps_the_client(server, client, proxy, monkeypatch):
    store, status = client(timeout=3), 503 if isinstance(server, MinIO) else 429
    turns = itertools.count()
    proxy.refuse = lambda line: next(turns) in (0, 1, 4, 8) and (status, "SlowDown")
    save(store, keys := make_keys(4))
    assert all(load(store, keys)) and not counted(store.stats, "store_errors")

    monkeypatch.setattr(bucket_module, "FIRST_PAUSE", 1.0)
    proxy.refuse = lambda line: line.startswith("PUT") and (status, "SlowDown")
    proxy.requests.clear()
    for _ in range(10):
        with pytest.raises(StoreBusyError, match="throttles"):
            save(store, make_keys(1))
        assert store.supervisor.up and all(load(store, keys))
    assert sum(line.startswith("PUT") for line in proxy.requests) <= 15  # Without a pause they would be 50.
    assert not any("nothing" in line for line in proxy.requests), "It has connected anew."

    proxy.refuse = lambda line: (status, "SlowDown")
    assert client(timeout=3).supervisor.up
    proxy.refuse = lambda line: None
    eventually(lambda: works(store))


@on_one_server
def test_a_save_that_failed_half_way_is_found_after_its_repeat(client, proxy):
    store, keys = client(), make_keys(6)
    for failing in "/links/", "/packs/":
        proxy.refuse = lambda line, part=failing: line.startswith("PUT") and part in line and (403, "No")
        with pytest.raises(StoreError, match="may not write to the bucket"):
            save(store, keys)
        assert not any(store.exists(keys)) and not any(client().exists(keys))
    proxy.refuse = lambda line: None
    assert save(store, keys) == 6 and all(load(client(), keys[4:]))


def test_a_full_server_refuses_saves_and_goes_on_with_hits(server, section, client):
    store = client()
    save(store, keys := make_keys(4))
    server.fill(section)
    with pytest.raises(StoreError, match=r"refused 2 of 2 objects\. The bucket .* is full"):
        save(store, make_keys(2, 2**16))
    assert store.supervisor.up and all(load(store, keys)) and all(load(client(), keys))


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_a_server_that_stops_costs_one_timeout_and_is_found_again(server, client, fault):
    store = client(timeout=1)
    eventually(lambda: works(store))
    save(client(), keys := make_keys(4, 2**16))
    stop, go_on = (server.freeze, server.resume) if fault == "frozen" else (server.kill, server.start)
    with contextlib.ExitStack() as stack:
        stop()
        stack.callback(go_on)
        started = time.monotonic()
        for _ in range(20):
            with pytest.raises(StoreError):
                load(store, keys)
        assert time.monotonic() - started < 10 and not store.supervisor.up
    eventually(lambda: all(load(store, keys)) and works(store))


def test_a_wrong_bucket_key_or_region_is_named(server, client):
    def problem(**s3):
        (warning,) = client(Role.TOOL, **s3).info().warnings
        assert "2" * 64 not in warning and "5" * 64 not in warning
        return warning

    assert "the bucket nonesuch does not exist" in problem(bucket="s3://nonesuch/kv")
    assert f"not in the region us-west-2; set s3.region to {server.region}" in problem(region="us-west-2")
    assert "Connection refused" in problem(endpoint="http://127.0.0.1:1")
    for wrong in {"AWS_ACCESS_KEY_ID": "GK" + "4" * 24}, {"AWS_SECRET_ACCESS_KEY": "5" * 64}:
        with credentials(ENVIRONMENT | wrong):
            assert "rejects the credentials" in problem()


@pytest.mark.engine
def test_an_engine_hits_after_a_restart_directly_and_through_a_new_node_server(server, section):
    """On one server the first engine saves through a node server, and on the other the second loads so."""
    tokens = prompt(300)

    def generate(through_a_node, cached):
        with contextlib.ExitStack() as stack:
            settings = {"backend": "s3", "s3": section, "staging_memory": "16MiB", "hold_memory": "16MiB"}
            if through_a_node:
                node = stack.enter_context(node_server(local={"tiers": ["s3"]}, s3=section, timeout=30))
                stack.callback(node.stop)
                settings = node.settings
            with Engine(kv_transfer_config=connector(**settings), env=ENVIRONMENT) as engine:
                check(engine.generate(tokens), cached, tokens)
                engine.drain()
                assert "Traceback" not in engine.log

    generate(isinstance(server, MinIO), 0)
    generate(isinstance(server, Garage), 256)
