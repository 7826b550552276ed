"""KV events, as a router receives them from a real engine with two ranks."""

import itertools
import time

import msgspec
import pytest
import zmq

from tests.engine.test_weight_updates import reload_weights
from tests.support.harness import Engine, check, connector, prompt, wait_until
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine


class Router:
    def __init__(self, engine, subscriber):
        self.engine, self._subscriber, self._seeds = engine, subscriber, itertools.count(1000)
        self.events = []

    def sync(self):
        """Receives all that the engine has published: a prompt of one block marks the end."""
        mark = prompt(17, next(self._seeds))
        self.engine.generate(mark, max_tokens=1)
        while self._subscriber.poll(2000):
            batch = msgspec.msgpack.decode(self._subscriber.recv_multipart()[-1])[1]
            self.events += batch
            if any(event.get("token_ids") == mark[:16] for event in batch):
                return True
        return False

    def blocks(self, medium):
        """By hash, the parent, tokens and extra keys of each block that the medium is said to hold."""
        wait_until(self.sync, "the engine's events")
        held = {}
        for event in self.events:
            if event["type"] == "AllBlocksCleared":
                held.clear()
            hashes = event["block_hashes"] if event.get("medium") == medium else []
            for index, own in enumerate(hashes):
                if event["type"] == "BlockRemoved":
                    held.pop(own, None)
                    continue
                parent, size = [event["parent_block_hash"], *hashes][index], event["block_size"]
                tokens = event["token_ids"][index * size : (index + 1) * size]
                held[own] = parent, tokens, event["extra_keys"][index], event["group_idx"]
        return held

    def of(self, tokens, medium):
        starts = [tokens[at : at + 16] for at in range(0, len(tokens), 16)]
        return {own: block for own, block in self.blocks(medium).items() if block[1] in starts}


@pytest.fixture(scope="module")
def router():
    with node_server("4MiB") as node, zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        endpoint = f"ipc://{node.socket.parent}/events"
        subscriber.subscribe("")
        subscriber.connect(endpoint)
        with Engine(
            kv_transfer_config=connector(byte_format="canonical", job_timeout=300, **node.settings),
            kv_events_config={"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint},
            tensor_parallel_size=2,
        ) as engine:
            router = Router(engine, subscriber)
            wait_until(router.sync, "the subscription")
            yield router


def gate_a_commit(worker, gate):
    """The second rank's next commit waits for a file, and fails if that is not empty."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    from kvpool.errors import StoreError

    store = get_kv_transfer_group().worker.store

    def commit(lease):
        del store.commit
        while not gate.exists():
            time.sleep(0.01)
        if gate.read_text():
            store.release(lease)
            raise StoreError(gate.read_text())
        store.commit(lease)

    if worker.rank == 1:
        store.commit = commit


@pytest.mark.parametrize("fault", ["", "refused"], ids=["commits", "fails"])
def test_blocks_are_announced_as_vllm_names_them_once_every_rank_has_committed(router, tmp_path, fault):
    engine, tokens, gate = router.engine, prompt(140, seed=fault), tmp_path / "gate"
    salted = {"prompt_token_ids": tokens, "cache_salt": "tenant"}
    engine.call("collective_rpc", gate_a_commit, args=(gate,))
    before = engine.metric("vllm:kvpool_bytes", direction="save")
    engine.generate(salted, max_tokens=1)
    wait_until(lambda: router.sync() and engine.metric("vllm:kvpool_bytes", direction="save") > before)
    assert router.of(tokens, "CPU") == {}

    (tmp_path / "draft").write_text(fault)
    (tmp_path / "draft").rename(gate)
    engine.drain()
    own = router.of(tokens, "GPU")
    assert len(own) == 8
    assert router.of(tokens, "CPU") == ({} if fault else own)
    engine.forget()
    check(engine.generate(salted), 0 if fault else 128, tokens)


def test_what_the_pool_evicts_is_withdrawn_and_the_rest_still_hits(router):
    engine, prompts = router.engine, [prompt(513, seed) for seed in range(6)]  # 6 MiB.
    for tokens in prompts:
        engine.generate(tokens, max_tokens=1)
        engine.forget()
    hits = []
    for tokens in prompts:
        hits.append(engine.generate(tokens, max_tokens=1, kv_transfer_params={"skip_save": True}).pooled)
        engine.forget()
    assert 0 < sum(hits) < 6 * 512
    wait_until(lambda: [16 * len(router.of(tokens, "CPU")) for tokens in prompts] == hits, "the removals", 60)


def test_a_save_that_ends_after_a_weight_update_is_not_announced(router, tmp_path):
    engine, tokens, gate = router.engine, prompt(129, seed=8), tmp_path / "gate"
    engine.call("collective_rpc", gate_a_commit, args=(gate,))
    engine.generate(tokens, max_tokens=1)
    saved = engine.metric("vllm:kvpool_saved_tokens")
    reload_weights(engine, seed=1)
    assert router.blocks("CPU") == {}
    gate.touch()
    engine.drain()
    assert router.of(tokens, "CPU") == {}
    assert engine.metric("vllm:kvpool_saved_tokens") == saved + 128
