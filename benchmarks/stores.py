"""Each remote store against its yardstick, in interleaved rounds.

Mooncake: saves and loads of a Llama-3.1-8B cache through kvpool's transfer threads, checksums on, against the
scatter-list calls of vLLM's `MooncakeStoreConnector`, with their address lists made beforehand. Both use one
storage node over loopback TCP, and the same tuning.

Valkey and disk: verified objects in host memory, against a socket that drains the same replies unparsed, and
against a sequential read of one file.
"""

import mmap
import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.figures import report, require
from kvpool.backend import name_of
from kvpool.config import Settings
from kvpool.keys import make_part
from kvpool.remote.header import HEADER_BYTES
from kvpool.store import Client, Role, open_store
from kvpool.testing import eventually, make_keys, save
from kvpool_mooncake.options import TUNING
from tests.stores.servers import Master, StorageNode, Valkey

MIB = 2**20
LAYERS, BLOCK_TOKENS, HEAD_BYTES = 32, 16, 512
OBJECT_BYTES = MIB
"""One head of 64 tokens."""


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(work, case, ours, theirs, goal):
    """The first round is a warm-up."""
    report(work, case, ours[1:], theirs[1:], goal)


def connect(**given):
    store = open_store(Client(Settings.of({"timeout": 60, **given}), Role.WORKER))
    eventually(lambda: store.exists(make_keys(1)))
    return closing(store)


def mooncake(size, rounds):
    os.environ.update(TUNING, MC_LOG_LEVEL="ERROR", GLOG_minloglevel="3")
    from mooncake.store import MooncakeDistributedStore

    with Master() as master, StorageNode(master, str(max(3 * size, 64 * MIB))):
        peer = MooncakeDistributedStore()
        require(not peer.setup("127.0.0.1", "P2PHANDSHAKE", 0, MIB, "tcp", "", master.address), "no master")
        del os.environ["MC_LOG_LEVEL"]
        with closing(peer), connect(backend="mooncake", mooncake=master.section) as store:
            _mooncake_shape(store, peer, 1, size, rounds, goal=1.1)
            _mooncake_shape(store, peer, 8, size // 4, rounds, goal=5)


def _mooncake_shape(store, peer, tp, size, rounds, goal):
    import torch

    from kvpool.device import open_device
    from kvpool.layout import Section, canonical_layer
    from kvpool.transfer import Chunks, Load, Save, Share, Transfers

    heads = 8 // tp
    page = heads * BLOCK_TOKENS * HEAD_BYTES
    blocks = size // (LAYERS * page)
    shape = LAYERS, blocks, heads, BLOCK_TOKENS, HEAD_BYTES
    original = np.random.SFC64(0).random_raw(LAYERS * blocks * page // 8).view(np.uint8).reshape(shape)
    cache = original.copy()
    layers = [canonical_layer(str(n), [torch.from_numpy(layer)], blocks) for n, layer in enumerate(cache)]
    section = Section(tuple(layers), OBJECT_BYTES // (LAYERS * BLOCK_TOKENS * HEAD_BYTES))
    share = Share(section, 0, [make_part(section.object_bytes, shard=head) for head in range(heads)])
    transfers = Transfers(store, open_device([section]), [share], store.backend.client.settings)
    order = np.random.default_rng(0).permutation(blocks)
    table = order.reshape(-1, section.blocks_per_object)
    addresses = (cache.ctypes.data + page * (order[:, None] + blocks * np.arange(LAYERS))).tolist()
    sizes = [[page] * LAYERS] * blocks
    require(not peer.register_buffer(cache.ctypes.data, cache.size), "no registration")

    def finish():
        transfers.wait_idle(60)
        require([each.ok for each in transfers.take_reports()] == [True], "a job failed")

    def our_save():
        transfers.save(Save(0, chunks)).step_computed()
        finish()

    def our_load():
        transfers.load(Load(1, chunks))
        finish()

    def peer_save():
        require(not any(peer.batch_is_exist(names)), "a key was not new")
        require(not any(peer.batch_put_from_multi_buffers(names, addresses, sizes)), "a put failed")

    def peer_load():
        require(set(peer.batch_get_into_multi_buffers(names, addresses, sizes)) == {LAYERS * page}, "a miss")

    seconds = {step: [] for step in (our_save, our_load, peer_save, peer_load)}
    for number in range(rounds + 1):
        chunks = {0: Chunks([key[:40] for key in make_keys(len(table))], table)}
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
        compare(f"Mooncake {name}, against scatter lists", case, seconds[ours], seconds[theirs], goal)


def _fill(store, size):
    """Saves objects, and returns their keys and a function that reads them as the receiving threads do."""
    keys = make_keys(size // OBJECT_BYTES // 8, OBJECT_BYTES, shards=8)
    step = store.batch_bytes // OBJECT_BYTES
    batches = [keys[start : start + step] for start in range(0, len(keys), step)]
    for batch in batches:
        save(store, batch)

    def fetch(batch):
        loan = store.acquire(batch)
        require(loan.complete, "a miss")
        store.release(loan)

    def read():
        with ThreadPoolExecutor(store.backend.client.settings.threads) as threads:
            list(threads.map(fetch, batches))

    return keys, read


def valkey(size, rounds):
    with (
        Valkey() as server,
        connect(backend="valkey", valkey={"url": server.url}) as store,
        socket.create_connection((server.host.address, server.port)) as plain,
    ):
        keys, read = _fill(store, size)
        reply_bytes = len(b"$%d\r\n\r\n" % (OBJECT_BYTES + HEADER_BYTES)) + OBJECT_BYTES + HEADER_BYTES
        buffer = memoryview(np.ones(8 * reply_bytes, np.uint8))
        requests = [f"GET {name_of(key)}\r\n".encode() for key in keys]

        def raw():
            for start in range(0, len(keys), 8):
                plain.sendall(b"".join(requests[start : start + 8]))
                require(plain.recv_into(buffer, 0, socket.MSG_WAITALL) == len(buffer), "a short reply")

        pairs = [(timed(read), timed(raw)) for _ in range(rounds + 1)]
        compare("Valkey read, against a raw socket", "1 MiB objects", *zip(*pairs, strict=True), 0.7)


def disk(size, rounds):
    with (
        tempfile.TemporaryDirectory() as directory,
        connect(backend="disk", disk={"path": directory}) as store,
    ):
        _, read = _fill(store, size)
        flat = Path(directory, "flat")
        flat.write_bytes(np.random.SFC64(0).random_raw(size // 8))
        buffer = mmap.mmap(-1, 8 * MIB)  # On a page: some processors fill others at a seventh of the speed.

        def raw():
            with flat.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

        def measure(work, cached):
            for path in filter(Path.is_file, Path(directory).rglob("*")):
                with path.open("rb", buffering=0) as file:
                    os.fsync(file.fileno())
                    while cached and file.readinto(buffer):
                        pass
                    if not cached:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return timed(work)

        for name, cached in (("from the device", False), ("from the page cache", True)):
            pairs = [(measure(read, cached), measure(raw, cached)) for _ in range(rounds + 1)]
            compare("disk read, against one file", name, *zip(*pairs, strict=True), 0.7)


def main(small: bool = False) -> None:
    size, rounds = (8 * MIB, 1) if small else (256 * MIB, 7)
    for benchmark in (valkey, disk, mooncake):
        benchmark(size, rounds)
