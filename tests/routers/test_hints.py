"""vLLM's hints to retain and release, from vLLM's scheduler to a real node server."""

import itertools
import json
from contextlib import contextmanager
from unittest import mock

import msgspec
import pytest
from vllm.v1.kv_hints import KvHintsEnvelope

from kvpool.testing import eventually, make_keys, save
from tests.rig import Engine, Setup, pool, prompt
from tests.support.node_server import node_server

pytestmark = pytest.mark.slow

SEEDS = itertools.count()


def hints(*actions, version="0.1"):
    listed = [
        {"action_id": str(number), "action_type": kind, "action_version": "1", "payload": payload}
        for number, (kind, payload) in enumerate(actions)
    ]
    return {"protocol_version": version, "message_id": "m", "actions": listed}


def retain(lease="chat", **more):
    return "cpu.retain", {"lease_id": lease, **more}


RELEASE = "cpu.release", {"lease_id": "chat"}


class Node:
    """An engine with its node server."""

    def __init__(self, engine, server):
        self.engine, self._scheduler = engine, engine.connector.scheduler
        self._server, self._store = server, server.open()

    def send(self, envelope=None, max_tokens=1, **options):
        """Returns a new prompt, followed by its answer."""
        if envelope:
            options["kv_hints"] = msgspec.convert(envelope, KvHintsEnvelope)
        result = self.engine.generate(tokens := prompt(100, f"hints {next(SEEDS)}"), max_tokens, **options)
        assert result.finish == "length"
        self._scheduler._hints._last_call.result(30)
        self.engine.forget()
        return tokens + result.tokens

    def hits(self, *prompts, **options):
        """The hit of each, once a prompt that came after them has expired."""
        later = self.send()
        self._expire_all()
        results = [
            self.engine.generate(each, params={"skip_save": 1}, **options) for each in (*prompts, later)
        ]
        self.engine.forget()
        assert results.pop().external == 0
        return [each.external for each in results]

    def has_leases(self, count):
        eventually(lambda: self._store.call("pins")["retained"] == count)

    def _expire_all(self):
        """Drops whatever nothing keeps. At no other time does anything expire, however slow a request is."""
        save(self._store, newest := make_keys(1))
        self._set_expiry(0.01)
        eventually(lambda: not any(self._store.call("peek", {"keys": newest[0]})["found"]))
        self._set_expiry(0)

    def _set_expiry(self, seconds):
        settings = self._server.settings | {"local": self._server.settings["local"] | {"expiry": seconds}}
        self._store.call("reload", {"path": str(self._server.config), "content": settings})


@contextmanager
def node_with(setup):
    with (
        node_server("64MiB") as server,
        Engine(setup, pool(chunk_tokens=16, timeout=30, lookup_timeout=30, **server.settings)) as engine,
    ):
        yield Node(engine, server)


def test_a_lease_keeps_its_prompts_and_answers_until_it_is_released_or_over():
    with node_with(Setup(tp=2)) as node:
        kept = [node.send(hints(retain()), max_tokens=40), node.send(hints(retain(ttl_s=0.001)))]
        over_http = [
            node.send(params={"kv_hints": hints(retain("object"))}),
            node.send(params={"kv_hints": json.dumps(hints(retain("text", ttl_s=1e300)))}),
        ]
        limited = node.send(hints(retain("limited")), params={"max_offload_tokens": 32})
        not_kept = [
            node.send(hints(retain("brief", ttl_s=0.2))),
            node.send(hints(retain("undone"), ("cpu.release", {"lease_id": "undone"}))),
            node.send(hints(retain("other"), version="0.2")),
            node.send(
                hints(("gpu.retain", {"lease_id": "x"}), retain(""), retain(7), retain("\ud800", ttl_s=-1))
            ),
            node.send(
                hints(retain("a", ttl_s=True), retain("b", ttl_s="9"), retain("c", ttl_s=float("nan")))
            ),
        ]
        node.send(hints(RELEASE), cache_salt="another tenant")
        node.has_leases(4)
        assert node.hits(*kept, *over_http, limited, *not_kept) == [128, 96, 96, 96, 32, 0, 0, 0, 0, 0]

        node.send(hints(RELEASE))
        assert node.hits(*kept, over_http[0]) == [0, 0, 96]


def test_a_retain_is_announced_to_memory_alone_and_warming_to_the_tiers_too():
    with node_with(Setup()) as node:
        store = node.engine.connector.scheduler.store.own

        def announcements():
            return [each.args[0] for each in call.call_args_list if each.args[0].startswith("expect_")]

        with mock.patch.object(store, "call", wraps=store.call) as call:
            node.send(hints(retain()))
            assert eventually(announcements) == ["expect_retain"]
            node.send(params={"kvpool_warming": True})
            eventually(lambda: announcements() == ["expect_retain", "expect_handover"])


@pytest.mark.parametrize(
    "setup",
    [Setup("window"), Setup("mamba"), Setup("mamba", block_size=64, match_unit=16, state_checkpoints=True)],
    ids=["window", "mamba", "tail"],
)
def test_a_hybrids_lease_keeps_what_a_hit_on_its_prompt_needs(setup):
    with node_with(setup) as node:
        assert node.hits(node.send(hints(retain()))) == [96]
