"""Mooncake without an engine: kvpool's transfer threads, checksums on, against the peer's scatter-list calls.

The peer's address lists are made beforehand. Both use one storage node over TCP, with the same tuning.
"""

import os
from contextlib import closing
from typing import Any

import numpy as np
import torch

from benchmarks.figures import report, require
from benchmarks.stores import MIB, OBJECT_BYTES, connect, timed
from kvpool.keys import make_shard_suffix
from kvpool.layout import Section, canonical_layer
from kvpool.store import Store, capabilities_of
from kvpool.testing import make_keys
from kvpool.transfer import ChunkBlocks, LoadJob, SaveJob, SectionShare, TransferWorker
from kvpool_backends.mooncake.options import TUNING
from tests.support.servers import Master, StorageNode

LAYERS, BLOCK_TOKENS, HEAD_BYTES = 32, 16, 512


def main(small: bool = False) -> None:
    size, rounds = (8 * MIB, 1) if small else (256 * MIB, 7)
    os.environ.update(TUNING, MC_LOG_LEVEL="ERROR", GLOG_minloglevel="3")
    from mooncake.store import MooncakeDistributedStore

    with Master() as master, StorageNode(master, str(max(3 * size, 64 * MIB))):
        peer = MooncakeDistributedStore()
        require(not peer.setup("127.0.0.1", "P2PHANDSHAKE", 0, MIB, "tcp", "", master.address), "no master")
        del os.environ["MC_LOG_LEVEL"]
        with closing(peer), connect(backend="mooncake", mooncake=master.section) as store:
            _shape(store, peer, 1, size, rounds, goal=1)
            _shape(store, peer, 8, size // 4, rounds, goal=4)


def _shape(store: Store, peer: Any, tp: int, size: int, rounds: int, goal: float) -> None:
    heads = 8 // tp
    page = heads * BLOCK_TOKENS * HEAD_BYTES
    blocks = size // (LAYERS * page)
    shape = LAYERS, blocks, heads, BLOCK_TOKENS, HEAD_BYTES
    original = np.random.SFC64(0).random_raw(LAYERS * blocks * page // 8).view(np.uint8).reshape(shape)
    cache = original.copy()
    layers = [canonical_layer(str(n), [torch.from_numpy(layer)], blocks) for n, layer in enumerate(cache)]
    section = Section(tuple(layers), OBJECT_BYTES // (LAYERS * BLOCK_TOKENS * HEAD_BYTES))
    share = SectionShare(
        section, 0, [make_shard_suffix(section.object_bytes, shard=head) for head in range(heads)]
    )
    settings = store.backend.client.settings
    transfers = TransferWorker.open(store, [share], settings, direct=capabilities_of(settings).direct)
    order = np.random.default_rng(0).permutation(blocks)
    table = order.reshape(-1, section.blocks_per_object)
    addresses = (cache.ctypes.data + page * (order[:, None] + blocks * np.arange(LAYERS))).tolist()
    sizes = [[page] * LAYERS] * blocks
    require(not peer.register_buffer(cache.ctypes.data, cache.size), "no registration")

    def finish() -> None:
        transfers.wait_idle(60)
        require([each.ok for each in transfers.take_results()] == [True], "a job failed")

    def our_save() -> None:
        transfers.save(SaveJob(0, chunks)).step_computed()
        finish()

    def our_load() -> None:
        transfers.load(LoadJob(1, chunks))
        finish()

    def peer_save() -> None:
        require(not any(peer.batch_is_exist(names)), "a key was not new")
        require(not any(peer.batch_put_from_multi_buffers(names, addresses, sizes)), "a put failed")

    def peer_load() -> None:
        require(set(peer.batch_get_into_multi_buffers(names, addresses, sizes)) == {LAYERS * page}, "a miss")

    seconds = {step: [] for step in (our_save, our_load, peer_save, peer_load)}
    for number in range(rounds + 1):
        chunks = {0: ChunkBlocks([key[:40] for key in make_keys(len(table))], table)}
        names = [os.urandom(32).hex() for _ in range(blocks)]
        for saving, loading in [(our_save, our_load), (peer_save, peer_load)][:: 1 if number % 2 else -1]:
            seconds[saving].append(timed(saving))
            cache.fill(0)
            seconds[loading].append(timed(loading))
            require(np.array_equal(cache.view(np.int64), original.view(np.int64)), "a wrong byte")
        peer.remove_all(True)
    peer.unregister_buffer(cache.ctypes.data)
    for name, ours, theirs in (("save", our_save, peer_save), ("load", our_load, peer_load)):
        case = f"TP {tp}, {page // 1024} KiB pages"
        report(f"{name}, against scatter lists", case, seconds[ours][1:], seconds[theirs][1:], goal)
