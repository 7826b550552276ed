"""The guide's commands, and `max_age`, on real engines."""

import os
import re
import shlex
import time
from pathlib import Path

import pytest

from kvpool.keys import TABLE, tenant_id, tenant_of
from kvpool.store import get_bytes
from kvpool_backends.valkey.forms import key_in
from tests.erasure.test_nodes import Node
from tests.erasure.traces import client_of, count_in, files_in, memory_files_of, samples_from, values_in
from tests.ops.commands import config_file, kvpool
from tests.support.harness import Engine, check, connector, prompt

pytestmark = pytest.mark.engine

GUIDE = (Path(__file__).parents[2] / "docs/guides/tenants.md").read_text()


def asked_by(salt, seed):
    return {"prompt_token_ids": prompt(200, seed), "cache_salt": salt}


def keys_in(valkey, salt):
    with client_of(valkey) as client:
        return [key for key in set(map(key_in, client.scan_iter())) if tenant_of(key) == tenant_id(salt)]


def test_an_erased_tenant_is_nowhere_and_stays_so_while_the_other_still_hits(stack, valkey, tmp_path):
    nodes = [Node(stack, tmp_path / name, valkey) for name in ("first", "second")]
    direct = {"backend": "valkey", "valkey": {"url": valkey.url}, "timeout": 30}
    small = {"staging_memory": "4MiB", "hold_memory": "4MiB", "lookup_timeout": 30}
    pools = [*(node.server.settings for node in nodes), direct]
    engines = [stack.enter_context(Engine(kv_transfer_config=connector(**each | small))) for each in pools]
    gone, kept = asked_by("acme", 1), asked_by("zeta", 2)
    engines[0].generate_all([gone, kept])
    engines[0].drain()
    nodes[0].settle()
    for engine in engines[1:]:
        check(engine.generate(gone), 192, gone)
    nodes[1].settle()
    samples = samples_from(get_bytes(nodes[0].store, keys_in(valkey, "acme")).values())

    def traces():
        of_nodes = [[*memory_files_of(node.server.pid), *files_in(node.disk)] for node in nodes]
        return [count_in(contents, samples) for contents in (*of_nodes, values_in(valkey))]

    assert samples and traces() == [len(samples)] * 3
    command, shown = re.search(r"\$ kvpool (clear --tenant .*)\n((?:.*\n)+?)```", GUIDE).groups()
    printed = kvpool(*shlex.split(command), "-c", nodes[0].server.config).out
    assert re.sub(r"[\d,]+ objects|node \S+ has", "", printed) == re.sub(
        r"[\d,]+ objects|node \S+ has", "", shown
    )
    assert traces() == [0, 0, 0]
    staging = engines[2].run(lambda _: os.getpid())
    assert list(memory_files_of(staging)) and count_in(memory_files_of(staging), samples) == 0

    for engine in engines:  # Each still has the prompt in its own prefix cache.
        check(engine.generate(gone), 0, gone)
        engine.drain()
    for node in nodes:
        node.settle()
    assert (traces(), keys_in(valkey, "acme")) == ([0, 0, 0], [])
    for engine in engines[1:]:
        check(engine.generate(kept), 192, kept)

    engines[1].generate(new := asked_by("acme", 3))
    engines[1].drain()
    nodes[1].settle()
    check(engines[0].generate(new), 192, new)
    engines[2].forget()
    engines[2].generate(gone)
    engines[2].forget()
    check(engines[2].generate(gone), 192, gone)


def test_a_hybrid_neither_renews_an_age_nor_writes_back_what_was_cleared(tmp_path, opened):
    settings = {"backend": "disk", "disk": {"path": str(tmp_path / "pool")}, "max_age": "1h", "timeout": 30}
    store, tokens = opened(**settings), prompt(200)

    def objects():
        engine.drain()
        return sum(
            each["objects"] for name, each in store.status()["namespaces"].items() if name != TABLE.hex()
        )

    with Engine("window", kv_transfer_config=connector(**settings, lookup_timeout=30)) as engine:
        engine.generate(tokens)
        assert (saved := objects())
        store.backend.remove_older(time.time())
        engine.generate(tokens)  # A hit in its own cache, of unknown age.
        assert objects() == 0
        engine.generate(tokens)  # It has forgotten that prefix, and computes it.
        assert objects() == saved
        engine.forget()
        check(engine.generate(tokens), 192, tokens, "window")

    settings.pop("max_age")
    with Engine("window", kv_transfer_config=connector(**settings, lookup_timeout=30)) as engine:
        check(engine.generate(tokens), 192, tokens, "window")
        (command,) = re.findall(r"^kvpool (clear --all.*?)\s+#", GUIDE, re.M)
        kvpool(*shlex.split(command), "--yes", "-c", config_file(tmp_path, **settings))
        check(engine.generate(tokens), 0, tokens, "window")
        assert objects() == 0
