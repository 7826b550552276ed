"""Holds the caches that other tests build for Ascend to vllm-ascend's own view builders."""

import pytest

from tests.ascend.engines import on_the_device

pytestmark = pytest.mark.engine


def geometry(cache):
    """A stride says nothing about a dimension of one."""
    return [
        (t.dtype, t.shape, t.storage_offset(), [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in cache
    ]


def geometries(_):
    """Returns pairs: our cache's geometry, and that of vllm-ascend's."""
    import torch
    from vllm_ascend.worker.v2 import attn_utils

    from tests.devices import ascend_caches as ours

    def two_pages(size):
        return torch.empty(ours.LEAD + 2 * size, dtype=torch.int8)[ours.LEAD :]

    pairs, half = [], torch.bfloat16
    for order, page in ("NHD", (128, 8, 128)), ("HND", (8, 128, 128)):
        for pages, padding in (1, 0), (3, 1024):
            size = pages * (524288 + padding)
            theirs = attn_utils._reshape_combined_attention_kv_cache(
                two_pages(size), (2, 2 * pages, *page), half, size, pages
            )
            pairs.append((ours.gqa(2, order=order, pages=pages, padding=padding), theirs))
    shapes = (2, 128, 1, 512), (2, 128, 1, 64)
    pairs.append(
        (ours.mla(2), attn_utils._reshape_combined_mla_kv_cache(two_pages(147456), *shapes, half, 147456))
    )
    for cache, shapes, dtypes, size in [
        (ours.mamba(2), [(2, 3, 1536), (2, 8, 64, 128)], [half, torch.float32], 271872),
        (ours.indexer(2), [(2, 128, 1, 128)], [half], 32768),
        (
            ours.indexer(2, quantised=True),
            [(2, 128, 1, 128), (2, 128, 1, 1)],
            [torch.int8, torch.float16],
            16640,
        ),
    ]:
        pairs.append((cache, attn_utils.create_cache_component_views(two_pages(size), shapes, dtypes, size)))
    return [(geometry(cache), geometry(theirs)) for cache, theirs in pairs]


def test_our_caches_are_shaped_like_those_of_the_release_that_they_copy():
    ours, theirs = zip(*on_the_device("0.35.0rc1", geometries), strict=True)
    assert len(ours) == 8 and ours == theirs
