"""The attention of CANN's fused operators, for CPU tensors."""

from itertools import pairwise

import torch

UNMASKED, CAUSAL, BANDED = 0, 3, 4
"""The values of `sparse_mode`."""


def attend(query, keys, values, scale, sparse_mode, pre_tokens):
    """Returns the output and the log of the sum of exponentials for one sequence, whose last tokens ask.

    Each tensor is indexed [token, head, element].
    """
    query, keys, values = (each.float().transpose(0, 1) for each in (query, keys, values))
    keys, values = (each.repeat_interleave(len(query) // len(each), 0) for each in (keys, values))
    scores = scale * query @ keys.mT
    if sparse_mode != UNMASKED:
        asking, known = scores.shape[1:]
        distance = torch.arange(known - asking, known)[:, None] - torch.arange(known)
        reach = {CAUSAL: known, BANDED: pre_tokens}[sparse_mode]
        scores.masked_fill_((distance < 0) | (distance > reach), -torch.inf)
        # Like the real kernels, it does not read what no token can see, which may be a freed page.
        values = values.masked_fill((distance > reach).all(0)[:, None], 0)
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1, keepdim=True).transpose(0, 1)


def read_pages(cache, blocks, tokens, block_size, heads):
    """Returns the first tokens of these blocks as [token, head, element], whichever a page has first."""
    pages = cache[blocks[: -(-tokens // block_size)].long()]
    if pages.dim() == 4 and pages.shape[1] != block_size:
        pages = pages.transpose(1, 2)
    return pages.flatten(0, 1).flatten(1).unflatten(1, (heads, -1))[:tokens]


def attend_batch(
    query, key_parts, value, *, value_size, query_ends, kv_lengths, heads, block_table, block_size, **mask
):
    """Attention for sequences that are packed one after another. A key is its parts side by side.

    With a `block_table` the keys and values are caches. Without one they are packed too, and `kv_lengths`
    has where each sequence's end.
    """
    output = query.new_zeros(*query.shape[:2], value_size)
    log_sums = torch.full((*query.shape[:2], 1), -torch.inf)
    kv_ends = [0, *map(int, kv_lengths)]
    for number, (start, end) in enumerate(pairwise([0, *map(int, query_ends)])):
        if block_table is None:
            *keys, values = (each[kv_ends[number] : kv_ends[number + 1]] for each in (*key_parts, value))
        else:
            where = block_table[number], kv_ends[number + 1], block_size, heads
            *keys, values = (read_pages(each, *where) for each in (*key_parts, value))
        if end > start and len(values):
            output[start:end], log_sums[start:end] = attend(
                query[start:end], torch.cat(keys, -1), values, **mask
            )
    return output, log_sums
