"""Format 2's chunk ids, the translation between layouts, and the distance between two objects."""

import hashlib
import itertools
import struct

import numpy as np
import pytest
import torch

from kvpool.keys import CHUNK, NO_TENANT, PARENT, make_shard_suffix, size_of, tenant_id, tenant_of
from kvpool.layout import Section, canonical_layer
from kvpool.namespace.verdicts import ComparedPair, PromptKind
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext, PromptItem
from kvpool.sharing.stored_layout import StoredLayout, StoredSection, chunk_tokens_for
from kvpool.sharing.translation import LayoutTranslation
from kvpool.transfer.distance import FARTHEST, ValueRange, distance

TOKENS = np.arange(100, 166)
IMAGE = PromptItem("cat", "image", 20, 10)


def keys(tokens=TOKENS, **context):
    return ChunkChain(bytes(12), 16, PromptContext(**context)).extend(tokens)


def shared(one, other):
    """How many chunks two prompts share. None after the first that differs may be equal."""
    same = [a[CHUNK] == b[CHUNK] for a, b in zip(one, other, strict=True)]
    assert same == sorted(same, reverse=True)
    return sum(same)


def test_the_ids_of_plain_text_are_the_starts_of_sglangs_page_keys():
    page, parent = b"", bytes(8)
    for number, key in enumerate(found := keys()):
        page = hashlib.sha256(page + struct.pack("<16I", *TOKENS[16 * number :][:16])).digest()
        assert (key[CHUNK], key[PARENT]) == (page[:14] + NO_TENANT, parent)
        parent = page[:8]
    assert len(found) == 4


@pytest.mark.parametrize(
    ("change", "chunks"),
    [
        ({"salt": "a"}, 0),
        ({"adapter": "a"}, 0),
        ({"media": []}, 1),
        *(({"media": [IMAGE._replace(**each)]}, 1) for each in ({"name": "dog"}, {"modality": "video"})),
        *(({"media": [IMAGE._replace(**each)]}, 1) for each in ({"offset": 21}, {"length": 9})),
        ({"media": [IMAGE, IMAGE._replace(offset=48)]}, 3),
        ({"embeddings": lambda start, end: "x" * (end > 40)}, 2),
        ({"embeddings": lambda start, end: ""}, 4),
    ],
)
def test_whatever_decides_kv_changes_the_ids_from_its_chunk_on(change, chunks):
    assert shared(keys(media=[IMAGE]), keys(**{"media": [IMAGE]} | change)) == chunks


def test_a_salt_and_an_adapter_cannot_pass_for_each_other():
    contexts = [{"salt": "ab"}, {"adapter": "ab"}, {"salt": "a", "adapter": "b"}, {"salt": 'a","adapter":"b'}]
    assert len({keys(**each)[0][CHUNK][:14] for each in contexts}) == 4


def test_a_chunk_covers_the_tokens_and_media_that_a_drafter_reads_ahead():
    other = TOKENS.copy()
    other[33] += 1
    assert [shared(keys(lookahead=n), keys(other, lookahead=n)) for n in (1, 2)] == [2, 1]
    assert shared(keys(lookahead=1), keys(lookahead=1, media=[IMAGE._replace(offset=32)])) == 1
    assert [len(keys(lookahead=n)) for n in (2, 3)] == [4, 3]


def test_a_chain_that_grows_token_by_token_is_the_same():
    context = {"salt": "s", "media": [IMAGE], "lookahead": 2}
    chain = ChunkChain(bytes(12), 16, PromptContext(**context))
    for end in range(len(TOKENS) + 1):
        chain.extend(TOKENS[chain.next_token : end])
    assert chain.keys == keys(**context)


@pytest.mark.parametrize("salt", ["", "tenant", "x" * 10000, "\ud800 ü"], ids=len)
def test_a_key_tells_its_tenant_and_one_of_format_1_tells_none(salt):
    for key in keys(salt=salt):
        assert tenant_of(key + make_shard_suffix(8, section=3, key_format=2)) == tenant_id(salt)
        assert tenant_of(key + make_shard_suffix(8, section=3)) is None
    assert (tenant_id(salt) == NO_TENANT) == (not salt)


@pytest.mark.parametrize(
    ("layers", "token_bytes", "tokens"),
    [
        (80, 80 * 512, 64),
        (32, 32 * 512, 64),
        (36, 18 * 256, 256),
        (24, 12 * 256, 512),
        (8, 8, 512),
        (4, 8, 64),
    ],
)
def test_chunks_grow_until_objects_have_a_mebibyte(layers, token_bytes, tokens):
    assert chunk_tokens_for(layers, token_bytes, 64) == tokens


KV = np.random.default_rng(0).integers(256, size=(6, 2, 192, 4), dtype=np.uint8)
"""By layer, head and token."""
SPLITS = [[(0, 1, 2, 3, 4, 5)], [(0, 1), (2, 3, 4, 5)], [(0, 1, 2), (3, 4, 5)], [(0, 2, 4), (1, 3, 5)]]


def layout(split, chunk, tokens=None):
    span = min(tokens or chunk, chunk)
    sections = (
        StoredSection(stage, 0, layers, 2, span, 4 * span, tokens) for stage, layers in enumerate(split)
    )
    return StoredLayout(2, chunk, tuple(sections))


def objects(stored):
    size = stored.chunk_tokens
    return {
        bytes([chunk]) + stored.suffix(each, head): KV[
            list(each.layers), head, end - each.tokens : end
        ].ravel()
        for chunk, end in enumerate(range(size, 193, size))
        for each in stored.sections
        for head in range(2)
    }


@pytest.mark.parametrize("window", [None, 16, 32])
@pytest.mark.parametrize(("our_chunk", "their_chunk"), list(itertools.product([16, 48, 64], repeat=2)))
def test_an_object_is_put_together_from_any_layout_that_has_its_tokens(our_chunk, their_chunk, window):
    for our_split, their_split in itertools.product(SPLITS, repeat=2):
        ours, theirs = layout(our_split, our_chunk, window), layout(their_split, their_chunk, window)
        translation, stored = LayoutTranslation.between(ours, theirs), objects(theirs)
        assert translation.copies == (ours != theirs)
        for key, expected in objects(ours).items():
            end, span = (key[0] + 1) * our_chunk, ours.sections[0].tokens
            is_there = all(
                -(token + 1) % their_chunk < theirs.sections[0].tokens for token in range(end - span, end)
            )
            pieces = translation.pieces(key[1:], key[0], [bytes([chunk]) for chunk in range(12)])
            assert bool(pieces) == is_there
            found = np.zeros(size_of(key), np.uint8)
            for piece in pieces:
                piece.copy(stored[piece.key], found)
            assert np.array_equal(found, expected) == is_there


def test_a_layout_with_other_layers_heads_or_widths_cannot_be_read():
    ours = layout(SPLITS[0], 16)
    others = [StoredSection(0, 0, (0, 1, 2, 3, 4), 2, 16, 64, None)]
    others += [StoredSection(0, 0, SPLITS[0][0], heads, 16, size, None) for heads, size in ((1, 64), (2, 32))]
    assert [LayoutTranslation.between(ours, StoredLayout(2, 16, (each,))) for each in others] == [None] * 3


def distance_after(change):
    values = torch.randn(3, 64, 32, generator=torch.manual_seed(0))
    values[:, :, :16] *= 1000  # K can be far larger than V.
    section = Section((canonical_layer("", [torch.empty(1, 1, 64, 32)], 1),) * 3, 1)
    change(changed := values.clone())
    pair = (each.view(-1).view(torch.uint8).numpy() for each in (values, changed))
    return distance(section, [ValueRange(0, 64 * 128, torch.float32, (16, 16))], *pair)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda each: None, 0),
        (lambda each: each.mul_(0.99), 0.01),
        (lambda each: each[2, :, 16:].zero_(), 1),
        (lambda each: each.neg_(), 2),
        (lambda each: each.mul_(1e30), 1),
        (lambda each: each[0, 0, 0].fill_(float("nan")), FARTHEST),
    ],
)
def test_the_distance_is_that_of_the_worst_half_of_the_worst_layer(change, expected):
    assert distance_after(change) == pytest.approx(expected, abs=1e-4)


def test_a_verdict_covers_simpler_prompts_and_a_mismatch_covers_richer_ones():
    pair, kinds = ComparedPair("f", frozenset("ab")), [PromptKind(number) for number in range(4)]
    text, adapter, media, _ = kinds

    def trust(*verdicts):
        return [pair.is_match(kind, {pair.key(*each) for each in verdicts}) for kind in kinds]

    assert trust() == [None] * 4
    assert trust((text, True)) == [True, None, None, None]
    assert trust((media, True), (adapter, False)) == [True, False, True, False]
    assert trust((media, True), (text, False)) == [False] * 4
