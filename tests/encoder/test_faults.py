"""Stores that lose an entry, die or hang under a real engine."""

from contextlib import closing

import pytest

from kvpool.config import Settings
from kvpool.namespace.registry import read_records
from kvpool.store import StoreContext, open_store
from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import ROW_BYTES, about, image
from tests.support.harness import connector, wait_until
from tests.support.node_server import node_server
from tests.support.servers import Master, Network, StorageNode, Valkey

pytestmark = pytest.mark.engine

PROMPT = about(image(1))


@pytest.fixture(params=["local", "valkey"])
def store(request):
    """A server, and the settings that reach it."""
    if request.param == "local":
        with node_server() as server:
            yield server, server.settings
    else:
        with Valkey() as server:
            yield server, {"backend": "valkey", "valkey": {"url": server.url}, "staging_memory": "1MiB"}


def looked_up(engine):
    """Leaves a request whose lookup has found its encoding, and whose load has not begun."""
    engine.drain()
    engine.reset()
    engine.publish(about(image(2)))  # Lookups wait until a step has checked the weights.
    engine.take_encoded()
    engine.enqueue([PROMPT], max_tokens=4)
    engine.look_up_until(lambda states: "available" in states)


def outcome(engine):
    assert engine.finish()[0].tokens == engine.expected(PROMPT)
    return engine.take_encoded(), engine.count("misses", reason="failed")


def test_an_entry_that_goes_after_its_lookup_is_encoded_again(store):
    server, settings = store
    with Instance(ec_connector("ec_both", **settings)) as engine:
        engine.check(PROMPT, encoded=1)
        looked_up(engine)
        with closing(open_store(StoreContext(Settings.of(settings | {"timeout": 30})))) as client:
            [record] = wait_until(lambda: read_records(client), "the namespace's record")
            assert client.clear(bytes.fromhex(record.id)) > 0
        assert outcome(engine) == (1, 1)

        looked_up(engine)  # It was saved again.
        server.kill()
        assert outcome(engine) == (1, 2)
        engine.check(about(image(3)), encoded=1)
        engine.drain()
        assert engine.count("failures", kind="load") == 2
        assert engine.count("failures", kind="save") > 0
        assert (engine.states(), engine.held_bytes()) == (set(), [0])


def test_what_is_held_outlives_the_store():
    with node_server() as server, Instance(ec_connector("ec_both", **server.settings)) as engine:
        engine.check(PROMPT, encoded=1)
        looked_up(engine)
        wait_until(lambda: engine.step() or "ready" in engine.states(), "the hold")
        server.kill()
        assert outcome(engine) == (0, 0)


def test_a_store_that_hangs_costs_only_the_deadlines():
    with node_server() as server, Instance(ec_connector("ec_both", **server.settings)) as writer:
        writer.publish(PROMPT)
        hasty = {"timeout": 600, "hold_timeout": 0.2, "lookup_timeout": 2}
        with Instance(ec_connector("ec_consumer", 600, **server.settings | hasty)) as consumer:
            consumer.enqueue([PROMPT], max_tokens=4)
            consumer.look_up_until(lambda states: "available" in states)
            server.freeze()
            assert outcome(consumer) == (1, 0)
            consumer.check(about(image(2)), encoded=1)
            assert consumer.count("misses", reason="expired") == 2
            server.thaw()
            consumer.drain()
            assert (consumer.states(), consumer.held_bytes()) == (set(), [0])


def test_saves_that_wait_for_a_stalled_store_stay_within_the_budget():
    with node_server() as server:
        settings = server.settings | {"timeout": 600, "resident_memory": 40 * ROW_BYTES}
        with Instance(ec_connector("ec_producer", **settings)) as producer:
            producer.publish(PROMPT)
            server.freeze()
            producer.generate_all([about(image(seed)) for seed in (2, 3, 4)], max_tokens=1)
            server.thaw()
            producer.drain()
            assert (producer.count("saves"), producer.count("failures", kind="save")) == (1 + 2, 1)
            producer.publish(about(image(4)))
            assert producer.count("saves") == 4


def test_both_connectors_of_one_engine_use_mooncake():
    long = about(image(1), before="w9 " * 70)
    with (
        Network() as network,
        Master(host=(host := network.add_host())) as master,
        StorageNode(master, host=host),
    ):
        settings = {"backend": "mooncake", "mooncake": master.section, "staging_memory": "8MiB"}
        both = {"kv_transfer_config": connector(**settings), "enable_prefix_caching": True}
        with Instance(ec_connector("ec_both", **settings), netns=host.netns, **both) as engine:
            engine.check(long, encoded=1)
            engine.forget()
            engine.reset()
            output = engine.generate(long, max_tokens=4)
            assert (output.pooled, engine.take_encoded(), output.tokens) == (64, 0, engine.expected(long))
