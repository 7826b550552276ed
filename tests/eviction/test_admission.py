"""What a real node server and a real disk keep of a loop that is too large, and what always gets in."""

import os
import sys
import time
from contextlib import closing

import pytest

from kvpool.config import Settings
from kvpool.keys import TABLE, make_chunk_key, make_shard_suffix
from kvpool.server.admission import MIN_IDLE_SECONDS
from kvpool.store import DECLINED, Role, StoreContext, open_store, put_bytes
from kvpool.testing import eventually, make_keys
from kvpool.tools.simulate.replay import behind_engine, replay, replay_lru
from tests.support.engine_traffic import EngineTraffic
from tests.support.node_server import node_server, settled
from tests.support.traces import BLOCK, generate

CHUNKS, SIZE, DISK_SIZE = 200, 64, 2**15
WITHOUT_PERIODIC_AUDITS = [
    *(sys.executable, "-P", "-c"),
    "from kvpool import cli; from kvpool.server import writeback; writeback._AUDIT_SECONDS = 1e6; cli.main()",
]


class Loop:
    """Prompts of 10 chunks that take three times the pool, and come in turn."""

    def __init__(self, store, size=SIZE):
        self.store, self.prompts = store, [make_keys(10, size) for _ in range(3 * CHUNKS // 10)]

    def ask(self, keys):
        """Loads what there is and saves the rest. Returns the chunks that hit."""
        hit = self.cached(keys)
        if hit:
            self.store.release(self.store.acquire(keys[:hit]))
        if keys[hit:]:
            self.store.commit(lease := self.store.reserve(keys[hit:]))
            self.was_declined = DECLINED in lease.offsets
            assert lease.complete
        return hit

    def cached(self, keys):
        return (bytes(self.store.exists(keys)) + b"\0").index(0)

    def run(self, rounds):
        """Returns the hit rate of the last round."""
        return [sum(map(self.ask, self.prompts)) for _ in range(rounds)][-1] / (3 * CHUNKS)

    def declined_prompt(self):
        for keys in 5 * self.prompts:
            if self.ask(keys) < len(keys) and self.was_declined:
                return keys
        pytest.fail("Nothing was declined.")


@pytest.fixture
def loop():
    with node_server(f"{CHUNKS * SIZE}B") as server:
        loop = Loop(server.open())
        assert loop.run(12) > 0.2
        yield loop
        assert "WARNING" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("engine_blocks", [0, 80])
def test_a_node_server_hits_as_simulate_says_with_batches_ranks_and_concurrent_requests(engine_blocks):
    trace = behind_engine(generate("agents", 20_000), engine_blocks * BLOCK)
    with node_server(CHUNKS * EngineTraffic.CHUNK_BYTES) as server:
        rate = (traffic := EngineTraffic(server.open())).play(trace)
        status = server.status()
    assert rate == pytest.approx(replay(trace, CHUNKS * BLOCK), abs=0.04)
    assert rate > replay_lru(trace, CHUNKS * BLOCK) + 0.1
    assert status["declined"] == traffic.declined > 0 == status["refused"]


@pytest.mark.slow
def test_new_prompts_records_pins_and_any_prompt_after_a_pause_get_in(loop):
    record = make_chunk_key(TABLE, b"record") + make_shard_suffix(SIZE)
    loop.ask([record])
    for keys in [make_keys(20, SIZE) for _ in range(3)]:
        assert [loop.ask(keys), loop.ask(keys)] == [0, 20]
    assert loop.cached([record])

    pinned = loop.declined_prompt()
    loop.store.call("retain", {"name": "a", "keys": b"".join(pinned), "seconds": 60})
    loop.ask(pinned)
    assert loop.cached(pinned) == 10

    again = loop.declined_prompt()
    time.sleep(2 * MIN_IDLE_SECONDS)
    loop.ask(again)
    assert loop.ask(again) == 10


@pytest.mark.parametrize("call", ["expect_handover", "expect_retain"])
def test_an_announced_save_is_admitted_and_waits_for_its_reader_as_long_as_under_lru(loop, call):
    keys = loop.declined_prompt()
    loop.store.call(call)
    loop.ask(keys)
    for other in [each for each in loop.prompts if each is not keys][: CHUNKS // 10 - 2]:
        loop.ask(other)
    assert loop.cached(keys) == 10


@pytest.mark.slow
def test_every_save_reaches_a_tier(tmp_path):
    with node_server(CHUNKS * 2 * SIZE, local={"tiers": ["disk"]}, disk={"path": tmp_path}) as server:
        loop = Loop(server.open())
        for _ in range(4):
            for number, keys in enumerate(loop.prompts):
                loop.ask(keys)
                if number % 10 == 0:  # A disk that is a whole memory behind loses writes under any policy.
                    settled(loop.store)
            loop.prompts[:5] = [make_keys(10, SIZE) for _ in range(5)]
        settled(loop.store)
        assert all(loop.cached(keys) == 10 for keys in loop.prompts[5:])
        status = server.status()
    assert status["declined"] == 0


@pytest.mark.slow
def test_a_full_disk_keeps_a_part_of_the_loop_and_every_handover_also_as_a_tier(tmp_path):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    disk = {"path": tmp_path / "pool", "capacity": CHUNKS * DISK_SIZE}
    shared = {"disk": disk, "encryption": {"key_file": str(key_file)}}
    settings = Settings.of({"backend": "disk", "timeout": 30, **shared})
    with (
        closing(open_store(StoreContext(settings, Role.WORKER))) as worker,
        closing(open_store(StoreContext(settings, Role.LOOKUP))) as scheduler,
        node_server(command=WITHOUT_PERIODIC_AUDITS, local={"tiers": ["disk"]}, **shared) as server,
    ):
        direct, node = Loop(worker, DISK_SIZE), Loop(server.open(), DISK_SIZE)
        assert direct.run(10) > 0.15

        def hand_over(save):
            absent = [keys for keys in direct.prompts if direct.cached(keys) < 10]
            for keys in (handovers := absent[:6]):
                save(keys)
            for keys in absent[6:10]:
                direct.ask(keys)
            assert [direct.cached(keys) for keys in handovers] == [10] * 6
            return handovers

        def save_through_the_node(keys):
            node.ask(keys)
            eventually(lambda: not node.store.status()["tiers"]["disk"]["backlog_objects"])

        node.store.expect_handover()
        in_memory = hand_over(save_through_the_node)[0]

        worker.remove(in_memory)
        assert node.cached(in_memory) == 10  # So a prefill instance saves none of it.
        node.store.expect_handover()
        eventually(lambda: direct.cached(in_memory) == 10)

        assert direct.run(3) > 0.15
        scheduler.expect_handover()
        assert put_bytes(scheduler, make_chunk_key(TABLE, b"trial") + make_shard_suffix(SIZE), bytes(SIZE))
        hand_over(direct.ask)
