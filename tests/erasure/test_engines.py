"""The guide's commands, and `max_age`, on real engines."""

import json
import os
import re
import shlex
import time

import pytest
import yaml

from kvpool.keys import TABLE, tenant_id, tenant_of
from kvpool.store import get_bytes
from kvpool.testing import eventually
from kvpool_backends.valkey.forms import key_in
from tests.erasure.test_nodes import LONG_GRACE, Node
from tests.erasure.traces import client_of, count_in, files_in, memory_files_of, samples_from, values_in
from tests.ops.commands import config_file, kvpool
from tests.ops.examples import blocks, page, run_examples
from tests.support.harness import Engine, check, connector, prompt

pytestmark = pytest.mark.engine

GUIDE = page("guides/tenants.md")


def asked_by(salt, seed):
    return {"prompt_token_ids": prompt(200, seed), "cache_salt": salt}


def keys_in(valkey, salt):
    with client_of(valkey) as client:
        return [key for key in set(map(key_in, client.scan_iter())) if tenant_of(key) == tenant_id(salt)]


def test_an_erased_tenant_is_nowhere_and_stays_so_while_the_other_still_hits(stack, valkey, tmp_path):
    nodes = [Node(stack, tmp_path / name, valkey, command=LONG_GRACE) for name in ("first", "second")]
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
        """How many of the samples lie in each node's memory, on each node's disk, and in Valkey."""
        places = [memory_files_of(node.server.pid) for node in nodes] + [
            files_in(each.disk) for each in nodes
        ]
        return [count_in(contents, samples) for contents in (*places, values_in(valkey))]

    assert samples and traces() == [len(samples)] * 5
    server, (quotas, erasure) = nodes[0].server, blocks(GUIDE, "console")
    eventually(lambda: kvpool("status", "--json", "-c", server.config).json["traffic"]["requests"] == 2)
    server.settings["local"] |= yaml.safe_load(blocks(GUIDE, "yaml")[0])["local"]
    server.config.write_text(json.dumps(server.settings))
    run_examples(quotas + erasure, "-c", server.config)
    assert traces() == [0] * 5
    staging = engines[2].run(lambda _: os.getpid())
    assert list(memory_files_of(staging)) and count_in(memory_files_of(staging), samples) == 0

    for engine in engines:  # Each still has the prompt in its own prefix cache.
        check(engine.generate(gone), 0, gone)
        engine.drain()
    for node in nodes:
        node.settle()
    assert (traces(), keys_in(valkey, "acme")) == ([0] * 5, [])
    engines[0].forget()
    for engine in engines:
        check(engine.generate(kept), 192, kept)

    assert "acme" not in "".join(node.server.log.read_text() for node in nodes)
    for opt_out in "skip_save", "lmcache.skip_save":
        engines[0].generate(asked_by("acme", 4), kv_transfer_params={opt_out: True})
        engines[0].forget()
    nodes[0].settle()
    assert keys_in(valkey, "acme") == []

    engines[1].generate(new := asked_by("acme", 3))
    engines[1].drain()
    nodes[1].settle()
    check(engines[0].generate(new), 192, new)
    engines[2].forget()
    engines[2].generate(gone)
    engines[2].forget()
    check(engines[2].generate(gone), 192, gone)


def test_a_hybrid_neither_renews_an_age_nor_writes_back_what_was_cleared(tmp_path, opened):
    settings = {"backend": "disk", "disk": {"path": str(tmp_path / "pool")}, "timeout": 30}
    settings |= yaml.safe_load(blocks(GUIDE, "yaml")[1])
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
