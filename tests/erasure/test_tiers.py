"""Erasure together with encryption, `max_age`, pins and a reload, over each shared store but Valkey."""

import json
import os

import pytest

from kvpool.testing import eventually, load
from tests.erasure.traces import count_in, memory_files_of, samples_of
from tests.ops.commands import kvpool
from tests.ops.test_prompts import Model, Pool, ids
from tests.support.node_server import node_server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["disk", "mooncake", "s3"])
def test_a_pinned_tenant_leaves_both_nodes_and_no_restart_refills_it(kind, start_store, stack, tmp_path):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    shared = start_store(kind)[0] | {"encryption": {"key_file": str(key_file)}, "max_age": "30d"}
    shared |= {"staging_memory": "4MiB", "timeout": 30, "lookup_timeout": 30}
    first, second = (
        stack.enter_context(node_server("8MiB", local={"tiers": [kind], "state_dir": str(state)}, **shared))
        for state in (tmp_path / "first", tmp_path / "second")
    )
    model, tokens, direct = Model(first.open()), ids(200), first.open(backend=kind)
    gone, kept = model.keys(tokens, "acme"), model.keys(tokens, "zeta")
    for salt in "acme", "zeta":
        model.save(tokens, salt=salt)
    eventually(lambda: all(direct.exists(gone + kept)))
    pool = Pool(None, second.config, tmp_path)
    for salt in "acme", "zeta":
        assert pool.json("pin", tokens, "--tenant", salt)["tokens_by_tier"]["memory"] == 192

    def traces():
        return [count_in(memory_files_of(node.pid), samples_of(gone)) for node in (first, second)]

    assert traces() == [18, 18]
    second.stop()
    first.settings["local"]["memory"] = "12MiB"
    first.config.write_text(json.dumps(first.settings))
    kvpool("reload", "-c", first.config)
    report = kvpool("clear", "--tenant", "acme", "--yes", "--json", "-c", first.config).json
    assert (report["removed"], report["tiers"]) == (6, ["memory", kind])

    second.start()
    eventually(lambda: [pin["bytes_in_memory"] for pin in pool.pins()] == [6 * 1024])
    assert traces() == [0, 0]
    # A pin that has ended leaves an empty file.
    eventually(lambda: sum(bool(file.read_bytes()) for file in (tmp_path / "second").glob("*.pin")) == 1)
    for store in first.open(), second.open(), first.open(backend=kind):
        assert load(store, gone + kept) == [False] * 6 + [True] * 6
