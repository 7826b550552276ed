"""Encryption at rest: what is stored, wrong and rotated keys, and key files as people make them."""

import base64
import itertools
import os
from contextlib import closing
from pathlib import Path

import pytest

from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.eviction.probes import make_probe_namespace
from kvpool.keys import AFTER_NAMESPACE, CHUNK, NAMESPACE, PARENT, TABLE, TENANT, size_of
from kvpool.remote import masked_keys
from kvpool.remote.header import HEADER_BYTES
from kvpool.store import Role, StoreContext, check_store, open_store
from kvpool.testing import StoreConformance, eventually, load, make_keys, payload_of, save
from kvpool.tools.doctor import run_checks
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger
from tests.stores.conftest import counted
from tests.stores.memory import Memory
from tests.stores.test_adapter import DAMAGE
from tests.support.node_server import kvpool, node_server

OLD, NEW = (bytes(range(start, start + 32)) for start in (200, 224))
WRONG_KEY = "encrypted with a key that is not in encryption.key_file"


@pytest.fixture
def key_file(tmp_path):
    numbers = itertools.count()

    def write(*secrets, data=None):
        path = tmp_path / f"key-{next(numbers)}"
        path.write_bytes("".join(f"{each.hex()}\n" for each in secrets).encode() if data is None else data)
        return {"encryption": {"key_file": str(path)}}

    return write


@pytest.fixture
def client(adapted, key_file, monkeypatch):
    """Opens clients of one store, whose values are `client.values`."""
    monkeypatch.setattr(masked_keys, "log", RateLimitedLogger(masked_keys.__name__))

    def client(*secrets, data=None):
        backend = Memory(**key_file(*secrets, data=data) if secrets or data else {})
        backend.values = client.values
        return adapted(backend)

    client.values = {}
    return client


def objects(values):
    return {key: value for key, value in values.items() if key[NAMESPACE] != TABLE}


def test_nothing_stored_is_plain_text_and_equal_payloads_are_stored_unlike(client):
    store, keys = (
        client(NEW),
        [key for size in (1, 31, 4096, 31, 2**18 + 5, 31) for key in make_keys(1, size)],
    )
    save(store, keys)
    first = objects(client.values)
    store.remove(keys)
    save(store, keys)
    assert all(load(client(NEW), keys))
    stored = b"".join(client.values.values())
    for key in keys[1:]:
        assert not any(payload_of(key)[at : at + 12] in stored for at in range(0, size_of(key) - 12, 997))
    assert [len(value) for value in first.values()] == [HEADER_BYTES + size_of(key) for key in keys]
    assert all(first[key][-16:] != value[-16:] for key, value in objects(client.values).items())
    assert NEW not in stored


def test_masked_keys_keep_their_namespace_their_tenant_and_their_tree(client):
    save(client(NEW), keys := make_keys(3))
    masked = list(objects(client.values))
    assert not set(masked) & set(keys)
    assert [(key[NAMESPACE], key[TENANT]) for key in masked] == [
        (key[NAMESPACE], key[TENANT]) for key in keys
    ]
    assert [key[PARENT] for key in masked] == [bytes(8), *(key[CHUNK][:8] for key in masked[:-1])]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_changed_or_misplaced_object_is_a_miss(client, damage):
    store, keys = client(NEW), make_keys(3)
    save(store, keys)
    first, second, _ = objects(client.values)
    client.values[second] = damage(client.values[second], client.values[first])
    assert load(store, keys) == [True, False, True]
    assert counted(store.backend.client.stats, "checksum_rejections") == 1
    assert save(store, keys) == 1 and all(load(store, keys))


def test_a_wrong_key_or_none_misses_harms_nothing_and_a_wrong_one_is_reported_once(client, caplog):
    right, keys = client(OLD), make_keys(4)
    save(right, keys)
    assert not any(client(OLD).exists(make_keys(1))) and WRONG_KEY not in caplog.text
    for other in (wrong := client(NEW)), client():
        for _ in range(3):
            assert not any(other.exists(keys)) and not any(load(other, keys))
        assert save(other, keys) == 4 and all(load(other, keys))
    assert caplog.text.count(WRONG_KEY) == 1 and WRONG_KEY in wrong.info().warnings[0]
    assert all(load(right, keys)) and len(objects(client.values)) == 12


def test_a_key_is_rotated_without_a_miss(client, caplog):
    save(before := client(OLD), early := make_keys(4))
    prepared, rotated = client(OLD, NEW), client(NEW, OLD)
    assert save(rotated, early) == 0
    save(rotated, late := make_keys(4))
    assert all(load(prepared, early + late)) and all(load(rotated, early + late))
    assert load(before, early + late) == [True] * 4 + [False] * 4
    assert load(client(NEW), early + late) == [False] * 4 + [True] * 4
    assert not any(client(NEW).exists(early)) and WRONG_KEY not in caplog.text
    rotated.remove(early + late)
    assert not objects(client.values)


def test_a_prompt_of_two_keys_is_found_in_a_store_that_stops_at_the_first_gap(client):
    keys, rotated = make_keys(6), client(NEW, OLD)
    save(client(OLD), keys[:2] + keys[4:])
    save(rotated, keys[2:4])
    rotated.backend.exists = lambda asked: list(
        itertools.accumulate(map(client.values.__contains__, asked), min)
    )
    assert all(rotated.exists(keys))


SPELLINGS = {
    "no line end": NEW.hex().encode(),
    "upper case, from Windows": b"\xef\xbb\xbf" + NEW.hex().upper().encode() + b"\r\n",
    "comments": b"# since May\n\n  " + NEW.hex().encode() + b"  # ours\n",
    "base64": base64.b64encode(NEW) + b"\n",
    "base64 for URLs": base64.urlsafe_b64encode(NEW),
    "raw": NEW,
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_a_key_reads_the_same_however_it_is_written(client, data):
    save(client(NEW), keys := make_keys(1))
    assert load(client(data=data), keys) == [True]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "has no key"),
        (b"correct horse battery staple 123", "line 1 is not a key of 32 bytes"),
        (f"{NEW.hex()}\n{OLD.hex()[:-2]}".encode(), "line 2 is not a key"),
        (NEW.hex().encode("utf-16"), "saved as UTF-8"),
        (b"\n".join(bytes([n] * 32).hex().encode() for n in range(5)), "has 5 keys"),
        (bytes(2**17), "larger than the limit"),
    ],
    ids=["empty", "password", "short", "UTF-16", "too many", "huge"],
)
def test_a_bad_key_file_is_refused_at_the_start_without_showing_it(key_file, tmp_path, data, cause):
    settings = Settings.of({"backend": "disk", "disk": {"path": tmp_path}} | key_file(data=data))
    for start in check_store, lambda settings: open_store(StoreContext(settings)):
        with pytest.raises(ConfigError, match=cause) as refusal:
            start(settings)
        assert "horse" not in str(refusal.value) and NEW.hex()[:8] not in str(refusal.value)


def test_a_missing_file_or_an_empty_path_does_not_turn_encryption_off(tmp_path):
    with pytest.raises(ConfigError, match="key_file: it must be the path"):
        Settings.of({"encryption": {"key_file": ""}})
    given = {"local": {"tiers": ["disk"]}, "disk": {"path": tmp_path}, "encryption": {"key_file": "/no/key"}}
    with pytest.raises(ConfigError, match="/no/key cannot be read"):
        check_store(Settings.of(given))


def test_a_store_that_cannot_encrypt_is_refused(key_file, monkeypatch):
    direct = {
        "backend": "mooncake",
        "mooncake": {"master_server_address": "127.0.0.1:1", "transfer": "direct"},
    }
    with pytest.raises(ConfigError, match="would write plain text"):
        check_store(Settings.of(direct | key_file(NEW)))
    monkeypatch.setattr(plugins.load("stores", "local"), "can_encrypt", False)
    with pytest.raises(ConfigError, match="would write plain text"):
        open_store(StoreContext(Settings.of(key_file(NEW)), start_server=False))


@pytest.mark.slow
def test_a_node_server_encrypts_its_disk_and_a_plain_server_is_refused(key_file, tmp_path):
    disk = {"local": {"tiers": ["disk"]}, "disk": {"path": str(tmp_path / "disk")}}
    with node_server("4MiB", **disk, **key_file(NEW)) as server:
        store, keys = server.open(), make_keys(8, 2**17)
        save(store, keys)
        server.stop()
        stored = b"".join(path.read_bytes() for path in Path(tmp_path, "disk").rglob("*") if path.is_file())
        assert len(stored) > 2**20 and not any(payload_of(key)[:16] in stored for key in keys)
        server.start()
        assert eventually(lambda: store.exists(keys)) == b"\2" * 8 and all(load(store, keys))
        assert NEW.hex() not in kvpool("status", "--json", "-c", server.config).stdout
    with node_server("4MiB", **disk) as server, pytest.raises(ConfigError, match="writes plain text to disk"):
        server.open(Role.WORKER, **key_file(NEW))


@pytest.mark.slow
def test_a_node_servers_wrong_key_reaches_its_clients_and_outlasts_a_commands_trial(key_file, tmp_path):
    disk = {"disk": {"path": str(tmp_path / "disk")}}
    with closing(
        open_store(StoreContext(Settings.of({"backend": "disk"} | disk | key_file(OLD)), Role.WORKER))
    ) as store:
        save(store, make_keys(1))
    with node_server("4MiB", local={"tiers": ["disk"]}, **disk, **key_file(NEW)) as server:
        save(server.open(Role.TOOL), [make_probe_namespace() + make_keys(1)[0][AFTER_NAMESPACE]])
        server.close_clients()
        server.stop()
        server.start()
        assert [WRONG_KEY in warning for warning in server.open().info().warnings] == [True]
        assert server.log.read_text().count(WRONG_KEY) == 2  # Once for each start.
        checks = [each for each in run_checks(server.config, "cpu") if WRONG_KEY in each.detail]
        assert [each.status for each in checks] == ["warning"]


class TestEncryptedDisk(StoreConformance):
    @pytest.fixture
    def settings(self, tmp_path, key_file):
        return {"backend": "disk", "disk": {"path": tmp_path / "disk"}} | key_file(os.urandom(32), OLD)


@pytest.mark.engine
def test_an_engine_hits_after_a_restart_and_computes_with_a_wrong_key(key_file, tmp_path):
    from tests.support.harness import Engine, check, connector, prompt, saved

    disk, tokens = {"backend": "disk", "disk": {"path": str(tmp_path / "disk")}}, prompt(200)
    with Engine("llama", kv_transfer_config=connector(**disk, **key_file(OLD))) as engine:
        saved(engine, tokens)
    for secrets, hit, warnings in ((NEW, OLD), 192, 0), ((os.urandom(32),), 0, 1):
        with Engine("llama", kv_transfer_config=connector(**disk, **key_file(*secrets))) as engine:
            check(engine.generate(tokens), hit, tokens, "llama")
            assert engine.log.count(WRONG_KEY) == warnings
