"""Ranks on one host that share fetches, and ranks on two hosts, each with a real node server or a disk."""

import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest import mock

import pytest
import zmq

from kvpool.config import Settings
from kvpool.connector.hosts import channel
from kvpool.connector.model.monitor import ModelMonitor
from kvpool.errors import StoreError
from kvpool.keys import size_of
from kvpool.namespace.registry import read_records
from kvpool.namespace.verdicts import read_verdicts
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import eventually
from tests.rig import Engine, Setup, pool, prompt
from tests.simulation.world import simulated
from tests.support.node_server import node_server

TOKENS = prompt(400)
MLA, DENSE = Setup("mla", tp=4, layers=4, batch_tokens=512), Setup(tp=2, layers=4, batch_tokens=512)
PATIENT = {"timeout": 30, "lookup_timeout": 30, "decline_slow_hits": False, "staging_memory": "4MiB"}


@pytest.mark.parametrize("settings", [{}, {"layerwise": True}, {"switch_failure_policy": False}], ids=str)
@pytest.mark.parametrize(
    "setup",
    [replace(MLA, tp=8), replace(DENSE, tp=8), replace(MLA, tp=2, pp=2, pcp=2)],
    ids=["mla", "2 heads", "pp, pcp"],
)
def test_one_hosts_ranks_fetch_each_object_once_also_from_a_peer(world, setup, settings):
    for seed, writer in enumerate([setup, replace(setup, tp=1, pp=1, pcp=1, block_size=128)]):
        before, tokens = set(world.pool.keys), prompt(400, seed)
        world.engine(writer).generate(tokens)
        stored = sum(map(size_of, set(world.pool.keys) - before))
        reader = world.engine(setup, simulated(**settings))
        reader.generate(prompt(20, 9))
        world.pool.carried.clear()
        assert reader.generate(tokens).external == 384
        # A peer's object has two of our chunks, and the layers of all stages. Each is put together by itself.
        assert stored <= world.pool.carried["get"] <= stored * (2 * setup.pp if seed else 1)


class TwoHosts(ExitStack):
    """The first half of an engine's ranks lies on the scheduler's host, and the second on the other."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def engine(self, setup, code="", ranks_here=None, **more):
        here = setup.ranks // 2 if ranks_here is None else ranks_here
        hosts = [self.settings[rank >= here] for rank in range(setup.ranks)]
        with mock.patch.object(ModelMonitor, "attention_code", frozenset({code})):
            return self.enter_context(Engine(setup, pool(**self.settings[0] | PATIENT | more), hosts=hosts))

    def store(self, host):
        settings = Settings.of(self.settings[host] | PATIENT)
        return self.enter_context(closing(open_store(StoreContext(settings, Role.TOOL))))


@pytest.fixture(autouse=True)
def _listen_on_loopback(monkeypatch):
    monkeypatch.setattr(channel, "get_ip", lambda: "127.0.0.1")


@pytest.fixture(scope="module")
def servers():
    with node_server() as own, node_server() as other:
        yield own, other


@pytest.fixture
def hosts(servers, request):
    with TwoHosts([each.settings | {"namespace": request.node.name} for each in servers]) as hosts:
        yield hosts


def hit(engine, tokens=TOKENS):
    external = engine.generate(tokens).external
    engine.forget()
    return external


def namespace(engine):
    return engine.connector.scheduler.namespace.id


def used(store, engine):
    return store.status()["namespaces"].get(namespace(engine).hex(), {}).get("objects", 0)


@pytest.mark.parametrize(
    ("setup", "objects"),
    [(DENSE, 6), (replace(DENSE, tp=1, pp=2), 12), (MLA, 6), (replace(DENSE, family="window", tp=4), None)],
    ids=["tp", "pp", "mla", "window"],
)
def test_each_host_holds_its_ranks_bytes_and_one_that_loses_them_gets_them_again(hosts, setup, objects):
    engine, stores = hosts.engine(setup), [hosts.store(0), hosts.store(1)]
    assert hit(engine) == 0
    held = [used(store, engine) for store in stores]
    assert held == [objects or held[0]] * 2
    assert hit(hosts.engine(setup, switch_failure_policy=False)) == 384
    for store in stores:
        store.clear(namespace(engine))
        assert [hit(engine), hit(engine)] == [0, 384]
        assert [used(store, engine) for store in stores] == held
    assert not engine.loads_failed


def test_a_prefix_that_stays_in_the_engine_is_saved_again_for_the_host_that_lost_it(hosts):
    engine = hosts.engine(MLA)
    engine.generate(TOKENS)
    hosts.store(1).clear(namespace(engine))
    eventually(lambda: engine.generate(TOKENS).local and used(hosts.store(1), engine) == 6)
    assert hit(hosts.engine(MLA)) == 384


def test_every_hosts_pool_hears_of_a_handover(hosts):
    engine = hosts.engine(MLA)
    places = {hosts.store(host).info().place for host in (0, 1)}
    with mock.patch.object(type(hosts.store(0)), "expect_handover", autospec=True) as expect:
        engine.generate(TOKENS, params={"do_remote_decode": True})
        eventually(lambda: {call.args[0].info().place for call in expect.call_args_list} == places)


def test_a_decode_instance_waits_only_if_it_reaches_the_prefill_instances_memory(hosts):
    def engine(role, host):
        settings = hosts.settings[host] | PATIENT | {"handover_timeout": 3000}
        return hosts.enter_context(Engine(Setup(), pool(role, **settings)))

    prefill, near, far = engine("kv_producer", 0), engine("kv_consumer", 0), engine("kv_consumer", 1)
    eventually(lambda: "kvpool_only_at" in prefill.generate(prompt(20, 1)).params)
    params = prefill.generate(TOKENS).params
    assert [each.generate(TOKENS, params=params).external for each in (near, far)] == [384, 0]


def test_a_decode_instance_learns_its_node_servers_new_place_and_no_step_waits_for_that(hosts):
    decode = hosts.enter_context(Engine(Setup(), pool("kv_consumer", **hosts.settings[0] | PATIENT)))
    store, may_answer = decode.connector.scheduler.store, threading.Event()
    moved = replace(store.info(), place="new")
    with mock.patch.object(store.own, "info", lambda: may_answer.wait(60) and moved):
        assert decode.generate(TOKENS, params={"kvpool_tokens": 384, "kvpool_only_at": "new"}).external == 0
        assert not store.reaches("new")
        may_answer.set()
        eventually(lambda: store.reaches("new"))


def test_a_scheduler_whose_host_has_no_rank_finds_their_hits(hosts):
    engine = hosts.engine(MLA, ranks_here=0)
    assert [hit(engine), hit(engine)] == [0, 384]
    assert used(hosts.store(0), engine) == 0


def test_peers_are_read_and_compared_on_both_hosts_and_each_host_has_the_records(hosts):
    hit(first := hosts.engine(DENSE))
    assert hit(hosts.engine(replace(DENSE, block_size=128))) == 384
    other_code = hosts.engine(DENSE, code="other")
    assert hit(other_code) == 0 and other_code.counters["comparisons", "match"] == 1
    hit(first, fresh := prompt(400, 1))
    assert hit(other_code, fresh) == 384
    pair = next(peer.pair for peer in other_code.connector.scheduler.loads.directory.peers)
    for store in hosts.store(0), hosts.store(1):
        eventually(lambda store=store: read_verdicts(store, pair))
        eventually(lambda store=store: namespace(first).hex() in {each.id for each in read_records(store)})


def test_a_peer_of_which_one_host_lacks_its_part_gives_no_hit(hosts):
    hit(peer := hosts.engine(replace(MLA, block_size=128)))
    hosts.store(1).clear(namespace(peer))
    reader = hosts.engine(MLA)
    assert hit(reader) == 0 and not reader.loads_failed


def test_each_host_may_have_a_disk_of_its_own(tmp_path):
    with TwoHosts([{"backend": "disk", "disk": {"path": tmp_path / name}} for name in "ab"]) as hosts:
        first = hosts.engine(MLA)
        assert [hit(first), hit(hosts.engine(MLA))] == [0, 384]
        hosts.store(1).clear(namespace(first))
        assert [hit(first), hit(first)] == [0, 384]


@pytest.mark.slow
def test_a_frozen_or_dead_server_costs_a_recompute_and_a_restarted_one_serves_from_its_tier(
    servers, tmp_path
):
    with (
        node_server(local={"tiers": ["disk"], "refill": False}, disk={"path": tmp_path}) as other,
        TwoHosts([servers[0].settings, other.settings]) as hosts,
    ):
        patient, hasty = hosts.engine(MLA), hosts.engine(MLA, timeout=0.5, lookup_timeout=0.2)
        assert [hit(patient), hit(patient)] == [0, 384]
        other.freeze()
        assert [hit(hasty), hit(hasty)] == [0, 0]
        other.thaw()
        eventually(lambda: hit(hasty) == 384)
        other.stop()
        assert hit(patient) == 0
        other.start()
        eventually(lambda: hit(patient) == 384)
        assert patient.counters["hit_tokens", "disk"] == 384


def test_a_host_that_cannot_connect_costs_one_wait_and_is_used_once_it_can(hosts):
    hit(hosts.engine(MLA))
    engine = hosts.engine(MLA, timeout=0.2, lookup_timeout=30)
    with mock.patch.object(zmq.Socket, "send_multipart"):
        assert hit(engine) == 0
        others = engine.connector.scheduler.store._others
        others._timeout = 3600
        with pytest.raises(StoreError, match="VLLM_HOST_IP"):
            others.ask(others.hosts[0], channel.HostCall.EXISTS)
    eventually(lambda: hit(engine) == 384)


def test_a_client_without_the_key_or_a_hosts_name_is_told_nothing_and_changes_nothing(hosts):
    hit(engine := hosts.engine(MLA))
    [invitation], heard = engine.connector.scheduler.store.invitations.values(), []
    assert invitation.name.decode() not in repr(invitation) + invitation.anon_repr()
    for wrong in replace(invitation, key=zmq.curve_keypair()[0]), replace(invitation, name=b"guessed"):
        hosts.callback(channel.connect(wrong, heard.append).close)
    time.sleep(0.2)
    assert hit(engine) == 384 and not heard


def test_an_engine_on_one_host_listens_on_no_port(hosts):
    with mock.patch.object(zmq, "Context", side_effect=AssertionError):
        engine = hosts.engine(MLA, ranks_here=4)
        assert [hit(engine), hit(engine)] == [0, 384]
