"""A TLS cluster and Sentinel, on real servers."""

from contextlib import ExitStack, contextmanager

import pytest
import valkey

from kvpool.errors import ConfigError, StoreError
from kvpool.store import Role
from kvpool.testing import eventually, load, make_keys, save
from tests.stores.conftest import works
from tests.support.servers import Host, Valkey, free_port
from tests.support.valkey import Certificate, Sentinel

pytestmark = pytest.mark.usefixtures("isolated")


def client_of(server, **options):
    return valkey.Valkey(server.host.address, server.port, ssl=True, ssl_cert_reqs="none", **options)


def problem(store):
    return store.info().warnings[-1]


@contextmanager
def tls_cluster(certificate):
    """Two primaries at 127.0.0.1 and 127.0.0.2, and a client of each."""
    with ExitStack() as stack:
        buses, servers = [free_port(), free_port()], []
        for number, bus in enumerate(buses, 1):
            host = Host(f"127.0.0.{number}")
            flags = "--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-announce-ip", host.address
            flags += "--cluster-node-timeout", 2000
            servers.append(stack.enter_context(Valkey(*certificate.flags, *flags, host=host, tls=True)))
        admins = [stack.enter_context(client_of(server)) for server in servers]
        for number, admin in enumerate(admins):
            admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192 * number, 8192 * number + 8191)
        admins[0].execute_command("CLUSTER", "MEET", "127.0.0.2", servers[1].port, buses[1])
        eventually(lambda: all(b"state:ok" in admin.execute_command("CLUSTER", "INFO") for admin in admins))
        yield servers, admins


@pytest.mark.slow
def test_a_tls_cluster_may_have_a_certificate_for_the_urls_host_an_announced_name_or_an_address(
    opened, tmp_path
):
    certificate = Certificate(tmp_path, "DNS:localhost,DNS:second.test,IP:127.0.0.1")
    with tls_cluster(certificate) as (servers, admins):

        def connect(host):
            url = f"valkeys://{host}:{servers[0].port}?ssl_ca_certs={certificate.path}"
            return opened(backend="valkey", valkey={"url": url})

        def assert_both_nodes_serve(store):
            before, keys = [admin.dbsize() for admin in admins], make_keys(40, 2**14)
            assert save(store, keys) == 40 and all(load(store, keys))
            assert all(admin.dbsize() > size for admin, size in zip(admins, before, strict=True))

        assert_both_nodes_serve(connect("localhost"))
        # From here on, the URL's host is in the certificate that only the first node has.
        (other := tmp_path / "other").mkdir()
        second = Certificate(other, "DNS:second.test")
        admins[1].execute_command(
            "CONFIG", "SET", "tls-cert-file", str(second.path), "tls-key-file", str(other / "key.pem")
        )
        (trusted := tmp_path / "both.pem").write_text(certificate.path.read_text() + second.path.read_text())
        certificate.path = trusted
        assert "127.0.0.2" in (said := problem(connect("localhost"))) and "announce the names" in said
        for admin, name in zip(admins, ("unlisted.test", "second.test"), strict=True):
            admin.config_set("cluster-announce-hostname", name)
        eventually(lambda: "second.test" in str(admins[0].execute_command("CLUSTER", "SLOTS")))
        assert_both_nodes_serve(connect("127.0.0.1"))


@pytest.mark.slow
def test_sentinel_with_passwords_and_tls_is_followed_through_failovers(opened, tmp_path):
    certificate = Certificate(tmp_path, "DNS:localhost")
    flags = (*certificate.flags, "--requirepass", "data", "--masterauth", "data")
    flags += ("--repl-diskless-sync-delay", 0)
    with ExitStack() as stack:
        first = stack.enter_context(Valkey(*flags, tls=True))
        second = stack.enter_context(Valkey(*flags, "--replicaof", "127.0.0.1", first.port, tls=True))
        admins = [stack.enter_context(client_of(server, password="data")) for server in (first, second)]
        eventually(lambda: admins[1].info("replication")["master_link_status"] == "up")
        lines = [
            f"monitor KV 127.0.0.1 {first.port} 1",
            "auth-pass KV data",
            "down-after-milliseconds KV 1000",
        ]
        sentinel = stack.enter_context(
            Sentinel(lines, *certificate.flags, "--requirepass", "watch", tls=True)
        )
        watcher = stack.enter_context(client_of(sentinel, password="watch"))

        def connect(role=Role.WORKER, port=sentinel.port, **section):
            url = f"valkeys://:data@localhost:{port}/2?ssl_ca_certs={certificate.path}"
            section = {"primary": "KV", "password": "watch"} | section
            return opened(role, backend="valkey", valkey={"url": url, "sentinel": section})

        assert "watches no 'kv'" in problem(connect(primary="kv"))
        assert "invalid username-password" in (said := problem(connect(password="hunter2")))
        assert "hunter2" not in said
        store = connect(port=free_port(), others=f"localhost:{sentinel.port}")  # The first is down.
        scheduler, keys = connect(Role.LOOKUP), make_keys(8, 2**14)
        assert save(store, keys) == 8 and all(scheduler.exists(keys))
        eventually(lambda: admins[1].info("keyspace").get("db2", {}).get("keys") == 16)

        eventually(
            lambda: [each for each in watcher.sentinel_slaves("KV") if each["role-reported"] == "slave"]
        )
        first.kill()
        with pytest.raises(StoreError):
            load(store, keys)
        assert eventually(lambda: all(load(store, keys)) and all(scheduler.exists(keys))) and works(store)
        assert admins[1].info("replication")["role"] == "master"


def test_a_client_that_only_looks_up_leaves_a_primary_that_has_become_a_replica(opened):
    with Valkey() as old, Valkey() as new, Sentinel([f"monitor kv 127.0.0.1 {old.port} 1"]) as sentinel:
        save(opened(backend="valkey", valkey={"url": new.url}), keys := make_keys(2))
        section = {"url": sentinel.url, "sentinel": {"primary": "kv"}}
        scheduler = opened(Role.LOOKUP, backend="valkey", valkey=section)
        assert not any(scheduler.exists(keys))
        with valkey.Valkey(port=sentinel.port) as watcher, valkey.Valkey(port=old.port) as admin:
            watcher.sentinel_remove("kv")
            watcher.sentinel_monitor("kv", "127.0.0.1", new.port, 1)
            admin.execute_command("REPLICAOF", "127.0.0.1", free_port())
            admin.client_kill_filter(_type="normal", skipme=True)
        assert eventually(lambda: all(scheduler.exists(keys)), 10)


@pytest.mark.parametrize("flags", [(), ("--requirepass", "data")], ids=["no password", "the primary's"])
def test_a_sentinel_needs_no_password_of_its_own(opened, flags):
    with Valkey("--requirepass", "data") as primary:
        lines = [f"monitor kv 127.0.0.1 {primary.port} 1", "auth-pass kv data"]
        with Sentinel(lines, *flags) as sentinel:
            section = {"url": sentinel.url, "password": "data"}
            assert works(opened(backend="valkey", valkey=section | {"sentinel": {"primary": "kv"}}))
            forgotten = section if flags else {"url": sentinel.url}
            assert "set valkey.sentinel.primary" in problem(opened(backend="valkey", valkey=forgotten))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"url": "redis-sentinel://:hunter2@h:26379"}, "set valkey.sentinel.primary"),
        ({"url": "valkey://h", "sentinel": {"others": ["h:1"]}}, "sentinel.primary: .*required"),
        ({"url": "valkey://h", "sentinel": {"primary": "a", "others": ["valkey://:hunter2@h"]}}, "host:port"),
        ({"url": "unix:///s", "sentinel": {"primary": "a"}}, "not a socket"),
    ],
)
def test_bad_sentinel_settings_name_the_remedy(opened, section, message):
    with pytest.raises(ConfigError, match=message) as error:
        opened(backend="valkey", valkey=section)
    assert "hunter2" not in str(error.value)
