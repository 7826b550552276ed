"""The Valkey store against real servers: access, expiry, clusters and faults."""

import subprocess

import pytest
import valkey

from kvpool.backend import hide_secrets, name_of
from kvpool.errors import ConfigError, StoreError
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import counted, works
from tests.support.servers import Valkey, valkey_cluster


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
    rights = "on >pass ~kvpool1-* +exists +get +getex +set +unlink +scan +info +cluster|slots"
    with Valkey("--user", "pool", *rights.split(), "--user", "default", "off") as server:
        store, keys = connect(f"valkey://pool:pass@{server.address}", expiry="1h"), make_keys(3)
        assert save(store, keys) == 3 and all(load(store, keys))
        assert store.clear(keys[0][:12]) == 3 and store.status()["used"]


def test_tls_works_with_a_trusted_certificate_only(connect, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *more], check=True, capture_output=True)
    flags = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    with Valkey(*flags, tls=True) as server:
        assert works(connect(f"{server.url}?ssl_ca_certs={certificate}"), 2**20)
        assert "certificate verify failed" in connect(server.url).info().warnings[0]
        assert works(connect(f"{server.url}?ssl_cert_reqs=none"))
        misnamed = connect(f"valkeys://localhost:{server.port}?ssl_ca_certs={certificate}")
        assert "mismatch" in "".join(misnamed.info().warnings)


def test_a_unix_socket_works(connect):
    with Valkey("--unixsocket", "socket") as server:
        assert works(connect(f"unix://{server.directory}/socket"))


def test_a_read_renews_the_expiry(connect):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url, expiry="1h"), make_keys(1)
        save(store, keys)
        assert 3000 < admin.ttl(name_of(keys[0])) <= 3600
        admin.expire(name_of(keys[0]), 600)
        assert load(store, keys) == [True] and admin.ttl(name_of(keys[0])) > 3000


def test_values_of_another_length_or_type_are_misses_and_are_replaced(connect):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store, keys = connect(server.url), make_keys(4)
        admin.set(name_of(keys[0]), b"short")
        admin.set(name_of(keys[1]), bytes(200_000))
        admin.lpush(name_of(keys[2]), b"a list")
        save(store, keys)
        assert load(store, keys) == [False, False, False, True]
        assert save(store, keys) == 3 and all(load(store, keys))


def test_a_full_server_refuses_saves_and_still_gives_hits(connect):
    with Valkey("--maxmemory", "8mb") as server:
        store, keys = connect(server.url), make_keys(2, 2**19)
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
        (node,) = connect(server.url).backend._nodes
        with pytest.raises(InterruptedError), node.connection() as connection:
            connection.send([(b"BLPOP", b"nothing", b"1")])
            raise InterruptedError
        assert node.ask(b"PING") == b"PONG"


@pytest.mark.slow
def test_a_cluster_spreads_objects_and_is_followed_when_slots_move(connect):
    with valkey_cluster() as (servers, admins):
        store, keys = connect(servers[0].url), make_keys(64)
        save(store, keys)
        assert all(admin.dbsize() for admin in admins) and "a cluster of 2" in store.info().description
        name = next(iter(admins[0].keys()))
        slot = admins[0].execute_command("CLUSTER", "KEYSLOT", name)
        source, target = (admin.execute_command("CLUSTER", "MYID") for admin in admins)
        admins[1].execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source)
        admins[0].execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target)
        moved = admins[0].execute_command("CLUSTER", "GETKEYSINSLOT", slot, 64)
        admins[0].migrate("127.0.0.1", servers[1].port, moved, 0, 30_000)
        assert load(store, keys).count(False) == len(moved)
        for admin in reversed(admins):
            admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target)
        eventually(lambda: all(load(store, keys)))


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
