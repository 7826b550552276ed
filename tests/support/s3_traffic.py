"""Saves prompts in the order and the batches in which engines do, with values too small to take any time."""

import os
from concurrent.futures import ThreadPoolExecutor

from kvpool.keys import KEY_FORMAT, PREFIX_BYTES, make_chunk_keys, make_shard_suffix, tenant_id
from kvpool.testing import save
from kvpool.transfer.prefix import GroupRequirement, look_up

HEADS = 8
VALUE_BYTES = 64
NAMESPACE = b"llama-8b-kv!"
SUFFIXES = [make_shard_suffix(VALUE_BYTES, shard=head, key_format=KEY_FORMAT) for head in range(HEADS)]
STEP_CHUNKS = 128
"""A step of 8,192 tokens."""
BATCH_VALUES = 16
"""Llama-8B's values have 1 MiB, so 16 fill a pack."""


def new_chunks(count, after=(), salt=None, namespace=NAMESPACE):
    """Returns the chunk keys of a prompt that starts with `after`."""
    ids = [key[12:32] for key in after] + [os.urandom(PREFIX_BYTES) + tenant_id(salt) for _ in range(count)]
    return make_chunk_keys(namespace, ids)


def keys_of(chunks, suffixes=SUFFIXES):
    return [chunk + suffix for chunk in chunks for suffix in suffixes]


def share_of(rank, ranks):
    return SUFFIXES[rank * HEADS // ranks : (rank + 1) * HEADS // ranks]


def save_prompt(ranks, chunks, decoded=0):
    """Each rank saves its heads, step by step on two threads. The last `decoded` chunks come one by one."""
    prefill = len(chunks) - decoded
    steps = [chunks[at : min(at + STEP_CHUNKS, prefill)] for at in range(0, prefill, STEP_CHUNKS)]
    steps += [[chunk] for chunk in chunks[prefill:]]

    def save_share(rank, step):
        keys = keys_of(step, share_of(rank, len(ranks)))
        batches = [keys[at : at + BATCH_VALUES] for at in range(0, len(keys), BATCH_VALUES)]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda batch: save(ranks[rank], batch), batches))

    with ThreadPoolExecutor(len(ranks)) as threads:
        for step in steps:
            list(threads.map(save_share, range(len(ranks)), [step] * len(ranks)))


def hit_of(store, chunks, first=0):
    """Returns where the hit ends, by the scheduler's own lookup, if the engine has `first` chunks itself."""
    head = [chunks[0], chunks[first - 1]][:first]
    found = look_up(store, {0: GroupRequirement(SUFFIXES)}, first, chunks[first:], head)
    return found.longest(first, len(chunks))
