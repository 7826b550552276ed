"""Round trips on caches shaped like the engines', for any device, simulated or real."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from kvpool.layout import Section, canonical_layer, opaque_layer
from tests.devices import ascend_caches as ascend
from tests.devices.reference import copy_of

BLOCKS = 5
ASCEND = {
    "gqa-nhd": partial(ascend.gqa, heads=2),
    "gqa-hnd": partial(ascend.gqa, heads=2, order="HND"),
    "gqa-apart": partial(ascend.gqa, heads=2, apart=True),
    "gqa-padded-kernel-blocks": partial(ascend.gqa, heads=1, pages=3, padding=1024),
    "mla": ascend.mla,
    "mla-without-rope": partial(ascend.mla, rope=0),
    "indexer": ascend.indexer,
    "indexer-quantised": partial(ascend.indexer, quantised=True),
    "mamba": ascend.mamba,
}
GQA = [
    {"order": "NHD"},
    {"order": "HND"},
    {"order": "NHD", "apart": True},
    {"order": "HND", "tokens": 64, "pages": 2, "padding": 256},
]


def raw(tensor):
    """The bytes of each block, in index order. Noise read as floats holds NaNs, which equal nothing."""
    return tensor.cpu().contiguous().view(torch.uint8).reshape(BLOCKS, -1).clone()


def move(open_device, source, blocks, target, other_blocks):
    """Saves blocks of one section, and loads them into another."""
    copy = copy_of(source, blocks)
    with open_device(source) as device:
        device.gather(copy, device.fence())
    with open_device(target) as device:
        device.scatter(replace(copy, section=target, blocks=np.array(other_blocks)[:, None]), device.fence())


def check_opaque(open_device, kind, device="cpu"):
    caches = [ASCEND[kind](BLOCKS, device=device) for _ in range(2)]
    section = Section(tuple(opaque_layer("layer", cache, BLOCKS) for cache in caches), 1)
    tensors = [tensor for cache in caches for tensor in cache if tensor.numel()]
    before = [raw(tensor) for tensor in tensors]
    move(open_device, section, [3, 1], section, [0, 4])
    for tensor, old in zip(tensors, before, strict=True):
        assert torch.equal(raw(tensor), old[[3, 1, 2, 3, 1]])


def check_across_engines(open_ascend, open_cuda, options, ascend_device="cpu", cuda_device="cpu"):
    """GQA goes from vllm-ascend's tuples into vLLM's token-major packed pages, and back into other blocks."""
    heads, tokens, dim = 4, 128, 32
    theirs = [
        ascend.by_head(
            ascend.gqa(BLOCKS, heads=heads, dim=dim, device=ascend_device, **options), options["order"]
        )
        for _ in range(2)
    ]
    packed = torch.zeros(2, BLOCKS, tokens, heads, 2 * dim, dtype=torch.bfloat16, device=cuda_device)
    on_ascend = Section(tuple(canonical_layer("layer", kv, BLOCKS) for kv in theirs), 1)
    on_cuda = Section(tuple(canonical_layer("layer", [layer.transpose(1, 2)], BLOCKS) for layer in packed), 1)
    before = [[raw(side.transpose(1, 2)) for side in kv] for kv in theirs]

    def open_device(section):
        return (open_ascend if section is on_ascend else open_cuda)(section)

    move(open_device, on_ascend, [3, 1], on_cuda, [2, 4])
    move(open_device, on_cuda, [2, 4], on_ascend, [0, 4])
    for layer, kv, old in zip(packed, theirs, before, strict=True):
        for cuda_side, ascend_side, old_side in zip(layer.split(dim, dim=-1), kv, old, strict=True):
            assert torch.equal(raw(cuda_side)[[2, 4]], old_side[[3, 1]])
            assert not raw(cuda_side)[[0, 1, 3]].any()
            assert torch.equal(raw(ascend_side.transpose(1, 2)), old_side[[3, 1, 2, 3, 1]])
