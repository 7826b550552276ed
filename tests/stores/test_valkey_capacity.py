"""How much of a Valkey server's memory is useful, and how the forms of an object meet release 0.1.0."""

import re
import subprocess
from pathlib import Path
from statistics import mean

import pytest
import valkey
from hypothesis import given
from hypothesis import strategies as st
from valkey.crc import key_slot

from benchmarks.valkey_full import MANUAL, PLAIN, Workload, usable_shares
from kvpool.testing import load, make_keys, save
from kvpool_backends.valkey.forms import body_length, key_in, piece_names, whole_name
from tests.support.released_kvpool import released_python
from tests.support.servers import Valkey, valkey_cluster

pytestmark = pytest.mark.usefixtures("isolated")

SIZES = (2**14, 192 * 2**10, 2**20, 5 * 2**19)


def test_the_stored_format_stays_as_it_is():
    name = whole_name(bytes(range(48)))
    prefix, end = name[:33], name[33:]
    assert piece_names(name) == (prefix + b"B44Tb" + end, prefix + b"R80t" + end)
    assert [body_length(64 + size) for size in SIZES] == [size - 16 for size in SIZES]
    assert [body_length(64 + size) for size in (1, 4096, 2**20 - 80)] == [None] * 3


@given(st.binary(min_size=48, max_size=48))
def test_all_names_of_an_object_are_plain_text_in_one_slot(key):
    whole = whole_name(key)
    for name in (whole, *piece_names(whole)):
        assert key_slot(name) == key_slot(whole) and re.fullmatch(rb"[-\w]+", name) and key_in(name) == key


@given(st.integers(1, 2**32 + 64))
def test_a_body_is_longer_than_the_rest(length):
    body = body_length(length)
    assert body is None or 0 < length - body < body


@pytest.mark.parametrize("size", [*SIZES, 72 * 2**10, 1_100_000])
def test_an_object_takes_little_more_memory_than_its_payload(opened, size):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store = opened(backend="valkey", valkey={"url": server.url})

        def used_after(count):
            for _ in range(count):
                save(store, make_keys(1, size))
            admin.client_kill_filter(_type="normal", skipme=True)  # Frees their buffers.
            return admin.info("memory")["used_memory"]

        count = min(2**24 // size, 200)
        before = used_after(1)
        assert 0.98 < (used_after(count) - before) / count / size < 1.05


def test_a_lookup_counts_as_a_use(opened):
    with Valkey() as server, valkey.Valkey(port=server.port) as admin:
        store = opened(backend="valkey", valkey={"url": server.url})
        save(store, keys := make_keys(1, 4096) + make_keys(1, 2**14))
        for name in admin.scan_iter():
            admin.restore(name, 0, admin.dump(name), replace=True, idletime=1000)
        assert all(store.exists(keys))
        assert [admin.object("idletime", name) < 100 for name in admin.scan_iter()] == [True] * 3


def test_a_server_that_samples_too_few_keys_gets_a_warning(opened):
    with Valkey("--maxmemory", "64mb", *PLAIN) as server:
        (warning,) = opened(backend="valkey", valkey={"url": server.url}).info().warnings
        assert "Set its maxmemory-samples to 64" in warning


@pytest.mark.slow
def test_most_of_a_full_server_that_is_started_as_the_manual_says_is_usable():
    assert " ".join(MANUAL) in (Path(__file__).parents[2] / "docs/guides/valkey.md").read_text()
    shares = usable_shares(Workload(2**16, chunks=8, shards=2, prompts=64), MANUAL, turn_seconds=6)
    assert mean(shares) > 0.8  # The server tells ages in whole seconds, which costs so short a run a tenth.


RELEASED_CLIENT = """
import sys
from kvpool.config import Settings
from kvpool.store import Client, Role, open_store
from kvpool.testing import load, save
url, *keys = sys.argv[1:]
theirs, shared, ours = ([bytes.fromhex(key)] for key in keys)
settings = Settings.of({"backend": "valkey", "valkey": {"url": url}, "timeout": 60})
store = open_store(Client(settings, Role.TOOL))
assert load(store, shared + ours) == [False, False]
assert save(store, theirs + shared) == 2 and all(load(store, theirs + shared))
assert store.clear(bytes(12)) == 40
store.close()
"""


@pytest.mark.slow
def test_the_first_release_and_this_one_share_a_cluster(opened):
    with valkey_cluster() as (servers, admins):
        store, keys = opened(backend="valkey", valkey={"url": servers[0].url}), make_keys(3, 2**14)
        save(store, keys[1:] + make_keys(20, 2**14, bytes(12)))
        command = [*released_python(optimised=False), "-c", RELEASED_CLIENT, servers[0].url]
        subprocess.run([*command, *(key.hex() for key in keys)], check=True, timeout=120)
        assert sum(admin.dbsize() for admin in admins) == 6
        assert all(store.exists(keys)) and all(load(store, keys))
        store.remove(keys)
        assert not any(admin.dbsize() for admin in admins)
