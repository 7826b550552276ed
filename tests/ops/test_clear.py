"""`kvpool clear`, on memory over disk."""

import os
import pty
import subprocess

import pytest

from kvpool.namespace import Namespace
from kvpool.namespace.registry import NamespaceRecord, read_records, remove_record, write_record
from kvpool.testing import eventually, load, make_keys, save
from tests.ops.commands import kvpool
from tests.support.node_server import KVPOOL, node_server

SPACES = {tag: Namespace({"tag": tag}, "llama") for tag in ("old", "new [b]$(x)")}
OLD, NEW = (make_keys(5, namespace=space.id) for space in SPACES.values())


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    disk = {"path": str(tmp_path_factory.mktemp("disk"))}
    with node_server(local={"tiers": ["disk"]}, disk=disk, timeout=30) as server:
        yield server, server.open(), server.open(backend="disk")


@pytest.fixture
def pool(running):
    """The settings' file, and a function that tells which of some keys each tier has."""
    server, memory, disk = running
    for space in SPACES.values():
        write_record(memory, NamespaceRecord.of(space))
    save(memory, OLD + NEW)
    eventually(lambda: all(disk.exists(OLD + NEW)))
    return server.config, lambda keys: sum(load(memory, keys) + load(disk, keys))


@pytest.mark.parametrize("name", ["old", SPACES["old"].id.hex()[:6].upper()], ids=["tag", "digits"])
def test_one_namespace_leaves_every_tier_and_the_others_stay(pool, running, name):
    file, copies = pool
    report = kvpool("clear", name, "-c", file, "--yes", "--json").json
    assert report == {"namespace": SPACES["old"].id.hex(), "removed": 5, "tiers": ["memory", "disk"]}
    assert (copies(OLD), copies(NEW)) == (0, 10)
    assert [record.facts["tag"] for record in read_records(running[1])] == ["new [b]$(x)"]


def test_a_whole_id_needs_no_record(pool, running):
    (file, copies), whole = pool, SPACES["old"].id.hex()
    remove_record(running[1], whole)
    assert "Removed 5 objects" in kvpool("clear", whole, "-c", file, "-y").out
    assert (copies(OLD), copies(NEW)) == (0, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old"], "no terminal to ask on"),
        (["llama", "-y"], "2 namespaces match"),
        (["olde", "-y"], "No namespace matches"),
        (["", "-y"], "No namespace matches"),
        (["*", "-y"], "No namespace matches"),
    ],
    ids=str,
)
def test_nothing_goes_unless_it_is_named_and_agreed_to(pool, arguments, message):
    file, copies = pool
    assert message in kvpool("clear", *arguments, "-c", file, code=2).err
    assert copies(OLD + NEW) == 20


@pytest.mark.parametrize(("answer", "code", "left"), [(b"\n", 1, 10), (b"Yes\n", 0, 0)])
def test_on_a_terminal_it_asks_first_and_shows_progress(pool, answer, code, left):
    file, copies = pool
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal:
        command = [*KVPOOL, "clear", "new [b]$(x)", "-c", file]
        env = {name: value for name, value in os.environ.items() if not name.startswith("TTY_")}
        process = subprocess.Popen(command, stdin=theirs, stderr=theirs, env=env | {"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        while b"[y/N]" not in shown:
            shown += terminal.read(4096)
        assert copies(NEW) == 10
        terminal.write(answer)
        assert process.wait(120) == code
    assert b"Reading the pool's records" in shown
    assert b"(llama, tag new [b]$(x))" in shown
    assert (copies(OLD), copies(NEW)) == (10, left)
