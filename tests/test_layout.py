"""Tensors become regions, and regions say where each byte goes in an object."""

import ctypes
from itertools import permutations

import numpy as np
import pytest
import torch

from kvpool.device import Copy
from kvpool.errors import UnsupportedError
from kvpool.layout import SKIP, Section, canonical_layer, opaque_layer
from kvpool_backends.cpu import CpuDevice
from tests.devices import ascend_caches as ascend
from tests.devices.reference import arena_of, copy_of


def noise(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def objects(layers, blocks, blocks_per_object=1):
    """The stored bytes, `[chunk, shard, byte]`."""
    section = Section(tuple(layers), blocks_per_object)
    copy = copy_of(section, blocks)
    CpuDevice([section]).gather(copy)
    return copy.arena.memory[copy.offsets[..., None] + np.arange(section.object_bytes)]


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


@pytest.mark.parametrize("order", list(permutations(range(4))), ids=lambda o: "".join("LBHN"[i] for i in o))
def test_a_canonical_object_is_one_head_layer_by_layer_and_token_by_token_in_any_memory_order(order):
    values = noise(3, 6, 2, 4, 8)  # layer, block, head, token, content
    cache = values.permute(*order, 4).contiguous().permute(*np.argsort(order), 4)
    stored = objects([canonical_layer("layer", [layer], 6) for layer in cache], [5, 2], blocks_per_object=2)
    assert np.array_equal(stored[0], as_bytes(values[:, [5, 2]].permute(2, 0, 1, 3, 4)).reshape(2, -1))


def test_separate_k_and_v_of_different_widths_give_the_same_object_as_packed_ones():
    k, v = noise(4, 2, 4, 12), noise(4, 2, 4, 8)
    apart, packed = canonical_layer("a", [k, v], 4), canonical_layer("a", [torch.cat([k, v], -1)], 4)
    assert np.array_equal(objects([apart], [3, 1]), objects([packed], [3, 1]))


def test_kernel_blocks_give_the_same_object_as_whole_ones():
    whole = noise(3, 2, 16, 8)
    split = whole.unflatten(2, (4, 4)).transpose(1, 2).reshape(12, 2, 4, 8)
    assert np.array_equal(*(objects([canonical_layer("a", [t], 3)], [2, 0]) for t in (whole, split)))


def test_a_heads_object_is_the_same_at_any_tensor_parallel_size():
    cache = noise(3, 4, 4, 8)
    rank = canonical_layer("a", [cache[:, 2:].clone()], 3)
    assert np.array_equal(objects([rank], [1]), objects([canonical_layer("a", [cache], 3)], [1])[:, 2:])


def test_an_opaque_object_is_the_page_in_memory_order_as_one_run():
    memory = noise(3, 4, 2, 8)
    layer = opaque_layer("a", [memory.transpose(1, 2)], 3)
    assert [region.view.shape for region in layer.regions] == [(3, 1, 1, 1, 128)]
    assert np.array_equal(objects([layer], [2])[0, 0], as_bytes(memory[2]).ravel())


def test_an_opaque_object_has_every_kernel_block_and_none_of_the_padding():
    k, v = ascend.gqa(3, heads=2, dim=8, tokens=4, pages=4, padding=64)
    wanted = np.concatenate([as_bytes(side[8:12]).ravel() for side in (k, v)])
    assert np.array_equal(objects([opaque_layer("a", [k, v], 3)], [2])[0, 0], wanted)


def test_an_opaque_page_may_be_spread_over_the_allocation():
    memory = noise(2, 3, 4, 8)  # head, block, token, content
    stored = objects([opaque_layer("a", [memory.transpose(0, 1)], 3)], [1])
    assert np.array_equal(stored[0, 0], as_bytes(memory[:, 1]).ravel())


def test_an_empty_tensor_beside_others_is_left_out():
    assert opaque_layer("a", ascend.mla(2, rope=0), 2).block_bytes == 128 * 512 * 2


def test_pieces_are_the_bytes_of_the_opaque_object_in_order():
    layers = [
        opaque_layer("a", ascend.gqa(4, heads=2, dim=8, tokens=4, pages=2, padding=64), 4) for _ in range(2)
    ]
    addresses, sizes = Section(tuple(layers), 2).pieces(np.array([[3, 1], [SKIP, 0]]))
    joined = b"".join(map(ctypes.string_at, addresses[0].tolist(), sizes.tolist()))
    assert joined == objects(layers, [3, 1], blocks_per_object=2).tobytes()
    assert (addresses[1] == 0).tolist() == ([True] * 4 + [False] * 4) * 2


@pytest.mark.parametrize(
    ("build", "tensors", "message"),
    [
        (canonical_layer, [noise(4, 2, 8)], "not indexed by block, head and token"),
        (canonical_layer, [noise(4, 2, 4, 8), noise(4, 4, 2, 8)], "not indexed by block, head and token"),
        (canonical_layer, [noise(4, 2, 8, 4).transpose(2, 3)], "not contiguous"),
        (canonical_layer, [noise(6, 2, 4, 8)], "no multiple of the 4 blocks"),
        (opaque_layer, [noise(2, 4, 8)], "no multiple of the 4 blocks"),
        (opaque_layer, [noise(4, 3, 3, 3, 3)[:, :2, :2, :2, :2]], "split in more ways"),
        (opaque_layer, [noise(4, 0)], "is empty"),
    ],
)
def test_a_cache_of_unknown_shape_is_refused_by_name(build, tensors, message):
    with pytest.raises(UnsupportedError, match=f"layer attn.7 .*{message}"):
        build("attn.7", tensors, 4)


@pytest.mark.parametrize(
    ("blocks", "offsets", "layers", "message"),
    [
        ([[0]], [[0]], range(1), "needs 2 blocks"),
        ([[0, 1]], [[0, 64]], range(1), "need 1 objects"),
        ([[0, 4]], [[0]], range(1), "outside the cache"),
        ([[0, -2]], [[0]], range(1), "outside the cache"),
        ([[0, 1]], [[64]], range(1), "past the end"),
        ([[0, 1]], [[0]], range(2), "not within"),
    ],
)
def test_a_copy_out_of_bounds_cannot_be_made(blocks, offsets, layers, message):
    section = Section((opaque_layer("a", [noise(4, 32)], 4),), 2)
    with pytest.raises(ValueError, match=message):
        Copy(section, np.array(blocks), arena_of(128), np.array(offsets), layers)
