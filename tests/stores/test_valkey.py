"""The Valkey store against real servers: access, expiry, clusters and faults."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import valkey

from benchmarks.valkey_full import RELEASED_RIGHTS
from kvpool.backend import GetResult, hide_secrets, name_of
from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import make_chunk_key, make_shard_suffix, tenant_id
from kvpool.store import StoreContext
from kvpool.testing import eventually, load, make_keys, save
from kvpool_backends.valkey import ValkeyBackend
from kvpool_backends.valkey.forms import key_in, piece_names, whole_name
from tests.stores.conftest import counted, works
from tests.support.servers import Valkey, valkey_cluster
from tests.support.valkey import Certificate

MANUAL = Path(__file__).parents[2] / "docs/guides/valkey.md"
EVICTING = ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru", "--maxmemory-samples", 64)
NAMESPACE = bytes(range(12))
WHOLE, SPLIT = 4096, 2**14
"""An object's size for each form."""

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.fixture
def connect(opened):
    return lambda url, timeout=30, **more: opened(
        backend="valkey", valkey={"url": url, **more}, timeout=timeout
    )


def test_a_password_comes_from_the_url_or_its_own_key_and_is_never_shown(connect):
    with Valkey("--requirepass", "s3/c@ret") as server:
        store = connect(f"redis://:s3%2Fc%40ret@{server.address}/2")
        assert works(store) and "s3" not in repr(store.info())
        assert works(connect(server.url, password="s3/c@ret"))
        refused = connect(f"valkey://:hunter2@{server.address}").info()
        assert "invalid username-password" in refused.warnings[0] and "hunter2" not in repr(refused)


def test_a_user_with_the_rights_that_the_manual_lists_can_do_everything(connect):
    (rights,) = re.findall(r"ACL SETUSER pool (.*)", MANUAL.read_text())
    with Valkey(*EVICTING, "--user", "pool", *rights.split(), "--user", "default", "off") as server:
        store = connect(f"valkey://pool:PASSWORD@{server.address}/1", expiry="1h")
        keys = make_keys(3, SPLIT, NAMESPACE) + make_keys(3, WHOLE, NAMESPACE)
        assert save(store, keys) == 6 and all(store.exists(keys)) and all(load(store, keys))
        assert store.clear(NAMESPACE) == 6 and store.status()["used"] and not store.info().warnings


@pytest.mark.parametrize(
    ("expiry", "lacking"),
    [(None, "+mget +mset +touch."), ("1h", "+exec +multi +touch.")],
)
def test_the_rights_of_the_first_release_work_and_the_lacking_ones_are_named(connect, expiry, lacking):
    with Valkey(*EVICTING, "--user", "pool", "on", ">pass", *RELEASED_RIGHTS.split()) as server:
        store, keys = connect(f"valkey://pool:pass@{server.address}", expiry=expiry), make_keys(3, SPLIT)
        save(unlimited := connect(server.url), keys[:1])
        assert not any(store.exists(keys))
        assert save(store, keys) == 3 and all(load(store, keys)) and all(load(unlimited, keys))
        (warning,) = store.info().warnings
        assert warning.endswith(lacking) and store.clear(keys[0][:12])
        assert not any(unlimited.exists(keys))
        (warning,) = connect(f"valkey://pool:pass@{server.address}/1").info().warnings
        assert "'select' command" in warning


def test_a_user_who_may_only_read_gets_hits(connect):
    with Valkey("--user", "reader", "on", ">pass", "~*", "+@read") as server:
        save(connect(server.url), keys := make_keys(2, SPLIT))
        assert all(load(connect(f"valkey://reader:pass@{server.address}"), keys))


def test_tls_works_with_a_trusted_certificate_only(connect, tmp_path):
    certificate = Certificate(tmp_path, "IP:127.0.0.1")
    with Valkey(*certificate.flags, tls=True) as server:
        assert works(connect(f"{server.url}?ssl_ca_certs={certificate.path}"), 2**20)
        assert "certificate verify failed" in connect(server.url).info().warnings[0]
        assert works(connect(f"{server.url}?ssl_cert_reqs=none"))
        misnamed = connect(f"valkeys://localhost:{server.port}?ssl_ca_certs={certificate.path}")
        assert "mismatch" in "".join(misnamed.info().warnings)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("size", [2**20 + 2**18, 6 * 2**20])
def test_a_value_over_the_servers_limit_is_refused_by_name_and_hits_go_on(connect, tmp_path, tls, size):
    certificate = Certificate(tmp_path, "IP:127.0.0.1")
    with Valkey("--proto-max-bulk-len", "1mb", *certificate.flags * tls, tls=tls) as server:
        store, keys = connect(server.url + f"?ssl_ca_certs={certificate.path}" * tls), make_keys(2)
        save(store, keys)
        for _ in range(4):
            with pytest.raises(StoreError, match="MiB is over the server's proto-max-bulk-len"):
                save(store, make_keys(1, size))
        assert store.supervisor.up and all(load(store, keys))


def test_a_unix_socket_works(connect):
    with Valkey("--unixsocket", "socket") as server:
        assert works(connect(f"unix://{server.directory}/socket"))


@pytest.mark.parametrize("size", [WHOLE, SPLIT])
def test_a_read_renews_the_expiry(connect, size):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url, expiry="1h"), make_keys(1, size)
        save(store, keys)
        names = admin.keys()
        assert names and all(3000 < admin.ttl(name) <= 3600 and admin.expire(name, 600) for name in names)
        assert load(store, keys) == [True] and all(admin.ttl(name) > 3000 for name in names)


@pytest.mark.parametrize("size", [WHOLE, SPLIT])
def test_values_of_another_length_or_type_are_misses_and_are_replaced(connect, size):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url), make_keys(4, size)
        admin.set(name_of(keys[0]), b"short")
        admin.set(name_of(keys[1]), bytes(200_000))
        admin.lpush(name_of(keys[2]), b"a list")
        save(store, keys)
        assert load(store, keys) == [False, False, False, True]
        assert not admin.exists(*map(name_of, keys[:3]))
        assert save(store, keys) == 3 and all(load(store, keys))


@pytest.mark.parametrize("expiry", [None, "1h"])
def test_a_split_object_with_a_damaged_or_evicted_piece_is_a_miss_and_is_replaced(connect, expiry):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url, expiry=expiry), make_keys(6, SPLIT)
        save(store, keys)
        bodies, rests = zip(*(piece_names(whole_name(key)) for key in keys), strict=True)
        admin.delete(bodies[0], rests[1], bodies[2])
        assert list(store.exists(keys[:2])) == [0, 0] and load(store, keys[:2]) == [False, False]
        assert counted(store.stats, "checksum_rejections") == 0
        admin.lpush(bodies[2], b"a list")
        admin.set(rests[3], bytes(admin.strlen(rests[3])))
        admin.append(bodies[4], b"x")
        assert load(store, keys) == [False] * 5 + [True] and not admin.exists(*bodies[2:5], *rests[2:5])
        assert save(store, keys) == 5 and all(load(store, keys))


@pytest.mark.parametrize("expiry", [None, "1h"])
def test_clients_that_write_other_bytes_under_one_key_never_mix_their_pieces(connect, expiry):
    with Valkey() as server, ThreadPoolExecutor(4) as threads:
        backend, keys = connect(server.url, expiry=expiry).backend, make_keys(1, 2**17)

        def write_and_read(number):
            value, buffer = memoryview(bytes([number]) * (64 + 2**17)), bytearray(64 + 2**17)
            assert backend.put(keys, [value]) == [True]
            assert backend.get(keys, [memoryview(buffer)]) == [GetResult.FILLED]
            return buffer[0] == buffer[-1]

        assert all(threads.map(write_and_read, range(256)))


def test_clearing_a_tenant_removes_its_objects_of_both_forms_in_every_namespace_and_no_others(connect):
    tenant, other = tenant_id("a"), tenant_id("b")

    def keys_of(chunk_end, key_format=2):
        chunk_keys = [
            make_chunk_key(os.urandom(12), os.urandom(20 - len(chunk_end)) + chunk_end) for _ in "12"
        ]
        suffixes = [make_shard_suffix(size, key_format=key_format) for size in (WHOLE, SPLIT)]
        return [chunk_key + suffix for chunk_key in chunk_keys for suffix in suffixes]

    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, erased = connect(server.url), keys_of(tenant)
        kept = keys_of(other) + keys_of(tenant + other) + keys_of(tenant, key_format=1)
        save(store, erased + kept)
        admin.set(foreign := f"other-{name_of(erased[0])}", b"x")
        assert store.clear_tenant(tenant) == len(erased)
        assert not any(store.exists(erased)) and all(load(store, kept)) and admin.exists(foreign)


def test_a_node_server_has_32_calls_in_flight():
    with Valkey() as server, valkey.Valkey(port=server.port) as admin, ThreadPoolExecutor(32) as threads:
        settings = Settings.of({"backend": "valkey", "valkey": {"url": server.url}, "timeout": 30})
        backend = ValkeyBackend(StoreContext(settings, node_memory=object()))
        assert backend.concurrency == 32 and ValkeyBackend(StoreContext(settings)).concurrency == 8
        backend.connect()
        keys = make_keys(32, SPLIT)
        values, buffers = [os.urandom(64 + SPLIT) for _ in keys], [bytearray(64 + SPLIT) for _ in keys]
        admin.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
        puts = [threads.submit(backend.put, [k], [memoryview(v)]) for k, v in zip(keys, values, strict=True)]
        eventually(lambda: admin.info("clients")["blocked_clients"] == 32)
        admin.execute_command("CLIENT", "UNPAUSE")
        assert [put.result() for put in puts] == [[True]] * 32
        list(threads.map(lambda key, buffer: backend.get([key], [memoryview(buffer)]), keys, buffers))
        backend.disconnect()
        assert buffers == values


@pytest.mark.parametrize("expiry", [None, "1h"])
def test_a_full_server_refuses_saves_and_still_gives_hits(connect, expiry):
    with Valkey("--maxmemory", "8mb") as server:
        store, keys = connect(server.url, expiry=expiry), make_keys(2, 2**19)
        assert "will not evict" in store.info().warnings[0]
        save(store, keys)
        with pytest.raises(StoreError, match="may be full"):
            for _ in range(20):
                save(store, make_keys(2, 2**19))
        assert counted(store.stats, "store_errors") == 1 and all(load(store, keys))


def test_a_server_that_is_late_killed_or_frozen_is_found_again(connect):
    with Valkey(start=False) as server:
        store = connect(server.url, timeout=0.5)
        for recover, fault in ((server.start, server.kill), (server.start, server.freeze)):
            recover()
            eventually(lambda: works(store))
            fault()
            with pytest.raises(StoreError):
                load(store, make_keys(4))
        eventually(lambda: store.staging.free_bytes == store.staging.size)
        server.resume()
        eventually(lambda: works(store))


def test_a_connection_that_the_server_closed_while_idle_costs_no_miss(connect):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url), make_keys(4)
        save(store, keys)
        assert admin.client_kill_filter(_type="normal", skipme=True) > 0
        assert all(load(store, keys))


def test_a_connection_with_an_unread_reply_is_not_used_again(connect):
    with Valkey() as server:
        (node,) = connect(server.url).backend._topology.nodes
        with pytest.raises(InterruptedError), node.connection() as connection:
            connection.send([(b"BLPOP", b"nothing", b"1")])
            raise InterruptedError
        assert node.ask(b"PING") == b"PONG"


@pytest.mark.slow
def test_a_cluster_spreads_objects_and_is_followed_when_slots_move(connect):
    with valkey_cluster() as (servers, admins):
        store, keys = connect(servers[0].url, expiry="1h"), make_keys(32, WHOLE, NAMESPACE)
        keys += make_keys(32, SPLIT, NAMESPACE)
        save(store, keys)
        assert all(admin.dbsize() for admin in admins) and "a cluster of 2" in store.info().description
        name = next(name for name in admins[0].scan_iter() if name.endswith(WHOLE.to_bytes(4).hex().encode()))
        slot = admins[0].execute_command("CLUSTER", "KEYSLOT", name)
        source, target = (admin.execute_command("CLUSTER", "MYID") for admin in admins)
        admins[1].execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source)
        admins[0].execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target)
        moved = admins[0].execute_command("CLUSTER", "GETKEYSINSLOT", slot, 64)
        admins[0].migrate("127.0.0.1", servers[1].port, moved, 0, 30_000)
        assert load(store, keys).count(False) == len(set(map(key_in, moved)))
        for admin in reversed(admins):
            admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target)
        eventually(lambda: all(load(store, keys)))
        assert all(store.exists(keys)) and store.clear(NAMESPACE) == 64


@pytest.mark.parametrize(
    "url",
    [
        "h:1",
        "http://h",
        "valkey://",
        "valkey://h:x",
        "valkey://:hunter/2@h",
        "valkey://:hunter#2@h",
        "valkey://127.0.0.1?password=x&hunter=2",
        "unix://",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(connect, url):
    with pytest.raises(ConfigError, match=r"valkey\.url") as error:
        connect(url)
    assert "hunter" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("valkey://user:a@b/c@host:1/0", "valkey://user:***@host:1/0"),
        ("valkey://user:mypassword=1@host", "valkey://user:***@host"),
        ("valkeys://host?ssl_password=a@b", "valkeys://host?ssl_password=***"),
        ("valkey://secret@host", "valkey://***@host"),
        ("unix:///run/v?password=secret", "unix:///run/v?password=***"),
        ("valkey://host:1", "valkey://host:1"),
    ],
)
def test_secrets_are_hidden(url, shown):
    assert hide_secrets(url) == shown
