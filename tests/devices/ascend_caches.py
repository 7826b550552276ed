"""One layer's cache as vllm-ascend 0.35 hands it to `register_kv_caches`, but full of noise.

Each is a tuple of strided views over one int8 allocation. tests/ascend/test_cache_shapes.py holds these
builders to those of vllm-ascend. `pages` is the number of kernel blocks to a scheduler block, `tokens` the
length of a kernel block, and `padding` the unused bytes after each.
"""

from math import prod

import torch

LEAD = 4096
"""The views start this far into their allocation, as they do once it has been aligned."""


def paged(count, components, padding=0, device="cpu"):
    """`count` pages, each holding these (shape, dtype) components one after the other."""
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in components]
    stride = sum(sizes) + padding
    raw = torch.randint(-128, 128, (LEAD + count * stride,), dtype=torch.int8).to(device)
    parts = raw[LEAD:].view(count, stride).split([*sizes, padding], dim=1)
    return tuple(
        part.view(dtype).view(count, *shape) for part, (shape, dtype) in zip(parts, components, strict=False)
    )


def gqa(
    num_blocks,
    *,
    order="NHD",
    heads=8,
    dim=128,
    tokens=128,
    pages=1,
    dtype=torch.bfloat16,
    apart=False,
    **rest,
):
    """(K, V), each `[blocks, tokens, heads, dim]`, or under HND `[blocks, heads, tokens, dim]`.

    K and V alternate page by page, unless `apart` gives each its own allocation, as DCP does.
    """
    side = ({"NHD": (tokens, heads, dim), "HND": (heads, tokens, dim)}[order], dtype)
    if apart:
        return paged(num_blocks * pages, [side], **rest) + paged(num_blocks * pages, [side], **rest)
    return paged(num_blocks * pages, [side, side], **rest)


def mla(num_blocks, *, latent=512, rope=64, tokens=128, pages=1, dtype=torch.bfloat16, **rest):
    """(latent, rope), each `[blocks, tokens, 1, width]`. With `rope=0` the second is empty."""
    return paged(num_blocks * pages, [((tokens, 1, width), dtype) for width in (latent, rope)], **rest)


def indexer(num_blocks, *, quantised=False, dim=128, tokens=128, **rest):
    """A sparse indexer's (k,), or (k, scale) when quantised."""
    if quantised:
        return paged(num_blocks, [((tokens, 1, dim), torch.int8), ((tokens, 1, 1), torch.float16)], **rest)
    return paged(num_blocks, [((tokens, 1, dim), torch.bfloat16)], **rest)


def mamba(num_blocks, *, conv=(3, 1536), state=(8, 64, 128), padding=512, **rest):
    """(convolution, recurrent) states of different dtypes, in a page padded to the attention layers' size."""
    return paged(num_blocks, [(conv, torch.bfloat16), (state, torch.float32)], padding, **rest)


def by_head(kv, order):
    """A GQA cache indexed `[block, head, token, dim]`, as `canonical_layer` takes it."""
    return [tensor.transpose(1, 2) if order == "NHD" else tensor for tensor in kv]
