"""The commands on prompts, over records and objects that the tests write."""

import io
import json
import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import TABLE, tenant_id
from kvpool.namespace import Namespace
from kvpool.namespace.namespace import SharingTerms, layout_facts
from kvpool.namespace.registry import NamespaceRecord, write_record
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually, save
from kvpool.tools.prompts import lookup, operations
from kvpool.tools.prompts.files import parse_prompt
from tests.ops.commands import WITHOUT_TORCH, config_file, kvpool
from tests.support.node_server import node_server
from tests.support.servers import Valkey, private_network


def ids(length):
    return random.choices(range(1000), k=length)


class Model:
    """Writes as an engine with two heads would."""

    def __init__(self, store, name="org/tiny", chunk=64, plain=None, **facts):
        self.layout = StoredLayout(2, chunk, (StoredSection(0, 0, (0,), 2, chunk, 16 * chunk, None),))
        facts = {"tag": "", "layers": "1", "weights": name} | facts | layout_facts(self.layout)
        sharing = SharingTerms.of(facts, self.layout)
        self.store, self.namespace = store, Namespace(facts, name, sharing, plain_model=plain)
        assert write_record(store, NamespaceRecord.of(self.namespace))

    def keys(self, tokens, salt=""):
        chain = ChunkChain(self.namespace.id, self.layout.chunk_tokens, PromptContext(salt))
        suffixes = self.layout.suffixes(self.layout.sections[0])
        return [key + suffix for key in chain.extend(np.array(tokens)) for suffix in suffixes]

    def save(self, *prompts, salt=""):
        for tokens in prompts:
            save(self.store, self.keys(tokens, salt))

    def chunks(self, tokens):
        """Which of the prompt's chunks the pool has any object of."""
        found = self.store.exists(self.keys(tokens))
        return "".join("x" if any(found[at : at + 2]) else "." for at in range(0, len(found), 2))


class Pool:
    def __init__(self, store, config, directory):
        self.store, self.config, self.file = store, config, directory / "prompt.json"

    def __call__(self, command, prompt, *options, code=0):
        self.file.write_bytes(prompt if isinstance(prompt, bytes) else json.dumps(prompt).encode())
        return kvpool(command, self.file, "-c", self.config, *options, code=code)

    def json(self, command, prompt, *options, code=0):
        return self(command, prompt, "--json", *options, code=code).json

    def pins(self):
        return kvpool("pin", "--list", "--json", "-c", self.config).json["pins"]


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    disk = {"path": tmp_path_factory.mktemp("disk")}
    with node_server("256KiB", local={"tiers": "disk"}, disk=disk, timeout=30, lookup_timeout=30) as server:
        yield server


@pytest.fixture
def pool(tiered, tmp_path):
    pool = Pool(tiered.open(), tiered.config, tmp_path)
    yield pool
    for pin in pool.pins():
        kvpool("unpin", "--id", pin["id"], "-c", pool.config)
    pool.store.clear(TABLE)
    assert "Traceback" not in tiered.log.read_text()


def flood(model, salt=""):
    for tokens in [ids(64 * 32) for _ in range(8)]:
        model.save(tokens, salt=salt)
        eventually(lambda: not model.store.status()["tiers"]["disk"]["backlog_objects"])
        for _ in range(3):
            model.store.exists(model.keys(tokens, salt))
            model.store.release(model.store.acquire(model.keys(tokens, salt)))


def test_a_lookup_gives_an_engines_hit_by_tier_and_counts_nowhere_and_a_prefetch_brings_it(pool):
    model, tokens = Model(pool.store), ids(256)
    model.save(tokens, salt="a")
    flood(model, "a")
    before = pool.store.status()
    found = pool.json("lookup", tokens, "--tenant", "a")
    assert (found["tokens"], found["prefix_tokens"], found["pooled"]) == (192, 256, True)
    assert found["tokens_by_tier"] == {"memory": 0, "disk": 192}
    assert [pool.json("lookup", tokens, *other)["tokens"] for other in ([], ["--tenant", "b"])] == [0, 0]
    assert pool.json("lookup", tokens[:130] + ids(200), "--tenant", "a")["tokens"] == 128
    assert all(pool.store.status()[name] == before[name] for name in ("hits", "misses", "evicted"))
    assert pool.json("prefetch", tokens, "--tenant", "a")["tokens_by_tier"] == {"memory": 192, "disk": 0}
    assert pool.store.exists(model.keys(tokens, "a")) == b"\1" * 8


def test_the_commands_need_neither_torch_nor_vllm(pool):
    Model(pool.store).save(tokens := ids(100))
    command = [*WITHOUT_TORCH, "lookup", "-", "--json", "-c", pool.config]
    result = subprocess.run(command, input=json.dumps(tokens), capture_output=True, text=True)
    assert result.returncode == 0 and json.loads(result.stdout)["tokens"] == 64, result.stderr


def test_token_ids_are_read_as_people_save_them(pool, monkeypatch):
    tokens = ids(100)
    Model(pool.store).save(tokens, salt="s")
    text = json.dumps(tokens, indent=1)
    saved = ["\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n", f" {text}\n", f"[{text}]"]
    bodies = [{"prompt": tokens, "model": "org/tiny"}, {"prompt": [tokens]}, {"count": 100, "tokens": tokens}]
    for prompt in *map(str.encode, saved), *bodies:
        assert pool.json("lookup", prompt, "--tenant", "s")["tokens"] == 64
    assert pool.json("lookup", {"prompt": tokens, "cache_salt": "s"})["tokens"] == 64
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert kvpool("lookup", "-", "--tenant", "s", "-c", pool.config).out.startswith("64 of 100 tokens")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (b" \n", [], "is empty"),
        (b"[]", [], "this one has 0"),
        (b"[1, 2,]", [], "not valid JSON"),
        (b'{"messages": [{"role": "user"', [], "not valid JSON"),
        (b"1 2 3", [], "as a list"),
        (b"[" * 10**5, [], "Pass --engine"),
        ("[1, 2]".encode("utf-16"), [], "not text in UTF-8"),
        *[([1, bad], [], "Item 2 of the prompt") for bad in (-1, 2**32, 1.5, True, None, "2")],
        ([[1], [2]], [], "one prompt"),
        (b"Some text", [], "gives text"),
        ([{"role": "user", "content": "a"}], [], "gives chat messages"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], [], "has media"),
        ({"prompt": [1], "model": "an-adapter"}, [], "LoRA adapter"),
        ({"prompt": [1], "cache_salt": "secret"}, ["--tenant", "other"], "differs from --tenant"),
        ([1], ["--tenant", ""], "--tenant is empty"),
        ([1], ["--engine", "http://localhost:port"], "--engine takes an address"),
    ],
    ids=range(21),
)
def test_bad_input_gets_its_cause(pool, prompt, options, cause):
    Model(pool.store)
    error = pool("forget", prompt, *options, code=2).err
    assert cause in error and "secret" not in error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.csv", "1,2\n3,4"),
        ("users.json", '[{"name": "Ada", "role": "admin"}]'),
        ("german.json", '{"messages": {"hello": "Hallo"}}'),
        ("channel.json", '{"messages": [{"user": "Ada", "text": "Hello"}]}'),
        ("theme.json", '{"tokens": ["red", "blue"], "prompt": {"colour": "red"}}'),
    ],
)
def test_an_ordinary_file_that_resembles_a_request_is_text(name, text):
    assert parse_prompt(text, Path(name)).body["prompt"] == text


def test_the_model_is_chosen_by_name_and_its_namespaces_by_use(pool, tiered):
    assert "No engine has recorded" in pool("pin", [1], code=1).err
    assert "No engine has recorded" in pool("lookup", [1]).err
    empty = pool.json("lookup", [1])
    tokens, old, other = ids(300), Model(pool.store), Model(pool.store, "other")
    old.save(tokens), other.save(tokens[:100])
    assert empty["tokens"] == 0 and empty.keys() == pool.json("lookup", [1], "--model", "other").keys()
    assert "Choose one with --model" in pool("lookup", tokens, code=2).err
    names = "org/tiny", "Tiny", "other", other.namespace.id.hex()[:8]
    assert [pool.json("lookup", tokens, "--model", name)["tokens"] for name in names] == [256, 256, 64, 64]

    tiered.close_clients()  # The engine is redeployed with other weights.
    pool.store = tiered.open()
    new, peer = Model(pool.store, weights="new"), Model(pool.store, weights="new", chunk=128)
    new.save(tokens[:64]), Model(tiered.open(), "private", private="dummy weights (1)")
    found = eventually(
        lambda: (each := pool.json("lookup", tokens, "--model", "tiny"))["tokens"] == 64 and each
    )
    assert sorted(each["tokens"] for each in found["namespaces"]) == [0, 64, 256]
    peer.save(tokens)
    assert pool.json("lookup", tokens, "--model", new.namespace.id.hex())["tokens"] == 256, "from its peer"
    pool("forget", tokens, "--model", new.namespace.id.hex())
    assert (new.chunks(tokens), peer.chunks(tokens)) == ("....", "..")
    assert "because of dummy weights" in pool("lookup", tokens, "--model", "private", code=1).err


def test_a_python_caller_gets_the_namespace_with_the_tag_of_its_settings(pool, tiered):
    tokens, _, tagged = ids(100), Model(pool.store), Model(pool.store, tag="canary")
    assert lookup(tiered.open(namespace="canary"), tokens)["namespace"] == tagged.namespace.id.hex()


def test_vllm_and_sglang_on_one_checkpoint_are_one_model(pool):
    tokens, plain = ids(200), os.urandom(16).hex()
    models = [Model(pool.store, plain=plain), Model(pool.store, "/sglang/tiny", 16, plain, engine="SGLang")]
    for model in models:
        model.save(tokens)
    assert [each["tokens"] for each in pool.json("lookup", tokens)["namespaces"]] == [192, 192]
    pool("forget", tokens, "--model", "org/tiny")
    assert not any("x" in model.chunks(tokens) for model in models)


def test_a_pin_waits_for_its_prompt_is_listed_without_its_salt_and_has_a_budget(pool):
    model, tokens = Model(pool.store), ids(64 * 20 + 5)
    assert "as soon as an engine computes it" in pool("pin", tokens, "--tenant", "secret").out
    assert "budget of 64 KiB" in pool("pin", ids(64 * 13), code=1).err
    assert "too short to pin" in pool("pin", ids(63), code=2).err
    model.save(tokens, salt="secret")
    flood(model, "secret")
    assert pool.json("lookup", tokens, "--tenant", "secret")["tokens_by_tier"]["memory"] == 1280
    [pin] = pool.pins()
    assert (pin["tenant"], pin["bytes_in_memory"]) == (tenant_id("secret").hex(), 40 * 1024)
    listed = kvpool("pin", "--list", "-c", pool.config).out
    assert pin["id"] in listed and "prompt.json" in listed and "secret" not in listed
    assert pin["id"] in kvpool("pin", "--list", "--tenant", "secret", "-c", pool.config).out
    assert pin["id"] not in kvpool("pin", "--list", "--tenant", "other", "-c", pool.config).out
    assert "was not pinned" in pool("unpin", tokens).out
    assert pool.json("unpin", tokens, "--tenant", "secret")["was_pinned"] and not pool.pins()


def test_clearing_everything_ends_the_pins_and_prompts_can_still_be_named(pool):
    model, tokens = Model(pool.store), ids(140)
    model.save(tokens)
    pool("pin", tokens)
    kvpool("clear", "--all", "--yes", "-c", pool.config)
    assert not pool.pins() and pool("lookup", tokens).out == "0 of 140 tokens are pooled for org/tiny.\n"
    pool("pin", tokens)
    model.save(tokens)
    assert pool.pins()[0]["bytes_in_memory"] == 4096


def check_forget(pool, push_down=lambda model: None):
    model, system = Model(pool.store), ids(140)
    first, second = system + ids(200), system + ids(200)
    answered = first + ids(200)
    model.save(answered, second, system + ids(100))
    model.save(first, salt="another tenant")
    push_down(model)

    assert "pass --keep 0" in pool("forget", system + ids(10), code=1).err
    report = pool.json("forget", first)
    assert (report["tokens_before"], report["tokens"], report["continuation_tokens"]) == (320, 128, 192)
    assert (model.chunks(answered), model.chunks(second)) == ("xx......", "xxxxx")
    assert pool.json("lookup", first, "--tenant", "another tenant")["tokens"] == 320
    assert not report["unlisted_tiers"]
    pool("forget", first, "--keep", 100)
    assert model.chunks(second) == "x...."
    pool("forget", second)
    assert model.chunks(second) == "....."


def test_forget_spares_a_shared_head_and_leaves_no_tail_on_any_tier(pool):
    check_forget(pool, flood)


@pytest.mark.parametrize("kind", ["disk", "encrypted disk", "valkey"])
def test_without_a_node_server_forget_works_and_a_pin_says_why_not(kind, tmp_path):
    with private_network(), Valkey() as valkey:
        (key := tmp_path / "key").write_text(os.urandom(32).hex())
        settings = {"backend": "disk", "disk": {"path": str(tmp_path / "disk")}, "staging_memory": "8MiB"}
        settings |= {"encryption": {"key_file": str(key)}} if "encrypted" in kind else {}
        settings |= {"backend": kind, "valkey": {"url": valkey.url}} if kind == "valkey" else {}
        with closing(open_store(StoreContext(Settings.of(settings | {"timeout": 30}), Role.WORKER))) as store:
            pool = Pool(store, config_file(tmp_path, **settings), tmp_path)
            check_forget(pool)
            for command in "pin", "unpin", "prefetch":
                assert "Only a node server" in pool(command, ids(100), code=1).err


def test_a_forget_that_fails_says_that_it_has_ended_the_pin(pool, monkeypatch):
    Model(pool.store).save(tokens := ids(200))
    pool("pin", tokens)
    monkeypatch.setattr(operations, "_remove_chunks", Mock(side_effect=StoreError("A tier is down")))
    assert "A tier is down. The prompt is no longer pinned." in pool("forget", tokens, code=1).err
    assert not pool.pins()


def test_forget_ends_the_prompts_pin_and_spares_anothers(pool):
    model, system = Model(pool.store), ids(140)
    model.save(asked := system + ids(200))
    kept = pool.json("pin", system)["id"]
    pool("pin", asked)
    assert "no longer pinned" in pool("forget", asked).out
    assert model.chunks(asked) == "xx..." and [pin["id"] for pin in pool.pins()] == [kept]
