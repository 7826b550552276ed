"""Ranks with real threads, a real device and a real store, whose calls a test can watch, stall or fail."""

import os
import threading
from collections import defaultdict

import numpy as np
import torch

from kvpool.config import Settings
from kvpool.device import open_device
from kvpool.keys import make_chunk_keys, make_shard_suffix
from kvpool.layout import Section, canonical_layer
from kvpool.store import Lease
from kvpool.transfer import ChunkBlocks, SectionShare, TransferWorker

BLOCKS, LAYERS, TOKENS, WIDTH, PER_CHUNK = 64, 3, 4, 32, 2
NAMES = [f"layer{number}" for number in range(LAYERS)]
PATIENCE = 60


class Watched:
    """Passes calls on to `target`, after running `before[method]` on their arguments."""

    def __init__(self, target, **attributes):
        self.__dict__.update(attributes, target=target, before={}, calls=defaultdict(list), leases=[])

    def __getattr__(self, name):
        found = getattr(self.target, name)
        if not callable(found):
            return found

        def call(*arguments):
            self.calls[name].append(arguments)
            if name in self.before:
                self.before[name](*arguments)
            result = found(*arguments)
            if isinstance(result, Lease):
                self.leases.append(result)
            return result

        return call


class Gate:
    """Stops whoever calls it until it is opened."""

    def __init__(self):
        self.reached, self._open = threading.Semaphore(0), threading.Event()

    def __call__(self, *_):
        self.reached.release()
        assert self._open.wait(PATIENCE)

    def wait_for(self, callers=1):
        for _ in range(callers):
            assert self.reached.acquire(timeout=PATIENCE)

    def open(self):
        self._open.set()


class Rank:
    """`cache` is `[layer, block, head, token, content]`, random, and token-major in memory."""

    def __init__(self, store, heads=range(2), replica=0, replicas=1, batch_chunks=2, check=None, **settings):
        shape = (LAYERS, BLOCKS, TOKENS, len(heads), WIDTH)
        self.cache = torch.randint(0, 256, shape, dtype=torch.uint8).transpose(2, 3)
        layers = (
            canonical_layer(name, [cache], BLOCKS) for name, cache in zip(NAMES, self.cache, strict=True)
        )
        section = Section(tuple(layers), PER_CHUNK)
        parts = [make_shard_suffix(section.object_bytes, shard=head) for head in heads]
        self.share = SectionShare(section, 0, parts, replica, replicas, check and check(section))
        self.store = Watched(store, batch_bytes=batch_chunks * self.share.chunk_bytes)
        self.device = Watched(open_device([section]))
        self.transfers = TransferWorker(self.store, self.device, [self.share], Settings.of(settings))

    def reports(self):
        assert self.transfers.wait_idle(PATIENCE)
        return [(report.job, report.ok) for report in self.transfers.take_results()]

    def leases_out(self):
        back = [lease for method in ("commit", "release") for (lease,) in self.store.calls[method]]
        return set(self.store.leases) - set(back)

    def keys_asked(self, method):
        return [key for (keys,) in self.store.calls[method] for key in keys]


def new_chunk_keys(count):
    return make_chunk_keys(os.urandom(12), [os.urandom(20) for _ in range(count)])


def placed(chunk_keys, seed):
    """The chunks in scattered blocks."""
    blocks = np.random.default_rng(seed).permutation(BLOCKS)[: len(chunk_keys) * PER_CHUNK]
    return {0: ChunkBlocks(chunk_keys, blocks.reshape(-1, PER_CHUNK))}


def pages(rank, chunks):
    return rank.cache[:, chunks[0].blocks.ravel()]
