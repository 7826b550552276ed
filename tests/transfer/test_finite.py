"""The scan for NaN and infinity, and what saves and loads do with what it finds."""

import numpy as np
import pytest
import torch

from kvpool.transfer import LoadJob, PrefetchJob, SaveJob
from kvpool.transfer.finite import NON_FINITE_BITS, FiniteCheck, FloatRange, is_finite
from kvpool_native._copy import find_non_finite
from tests.support.node_server import node_server
from tests.transfer.ranks import LAYERS, Rank, new_chunk_keys, pages, placed


@pytest.mark.parametrize("dtype", [each for each in NON_FINITE_BITS if each.itemsize < 4], ids=str)
def test_every_bit_pattern_is_judged_as_torch_does(dtype):
    unsigned = {1: np.uint8, 2: np.uint16}[dtype.itemsize]
    data = np.arange(256**dtype.itemsize).astype(unsigned).view(np.uint8)
    span = 0, dtype.itemsize, dtype.itemsize, *NON_FINITE_BITS[dtype]
    found = find_non_finite(data, np.arange(0, len(data), dtype.itemsize), [span])
    assert found == (~torch.from_numpy(data).view(dtype).float().isfinite()).nonzero()[:, 0].tolist() != []


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("place", [0, 63, 64, 999])
def test_one_value_is_found_wherever_it_lies(value, place):
    tensor = torch.full((1000,), torch.finfo(torch.float32).max)
    assert is_finite(tensor)
    tensor[place] = float(value)
    assert not is_finite(tensor)


@pytest.mark.parametrize(
    ("offset", "span"),
    [
        (1, (0, 64, 2)),
        (0, (2, 64, 2)),
        (0, (-2, 4, 2)),
        (0, (0, 3, 2)),
        (0, (0, 6, 3)),
        (2**62, (2**62, 2, 2)),
    ],
)
def test_a_span_outside_the_arena_is_refused(offset, span):
    with pytest.raises(ValueError):
        find_non_finite(np.zeros(64, np.uint8), np.array([offset]), [(*span, 1, 1)])


@pytest.fixture
def rank():
    with node_server() as server:
        made = []

        def make(checked=True, **options):
            def last_layer(section):
                size = section.layers[-1].block_bytes * section.blocks_per_object
                return FiniteCheck(section, [FloatRange(LAYERS - 1, 0, size, torch.float16)])

            made.append(Rank(server.open(), check=last_layer if checked else None, **options))
            made[-1].cache &= 0x3F
            return made[-1]

        yield make
        for each in made:
            each.transfers.close()
            assert not each.leases_out()
            each.store.close()


def spoil(rank, chunks, row):
    rank.cache[-1, chunks[0].blocks[row, -1], -1, -1, -2:] = 0xFF


def stored(rank, chunk_keys):
    return [
        all(rank.store.exists([chunk_key + part for part in rank.share.suffixes])) for chunk_key in chunk_keys
    ]


@pytest.mark.parametrize("device_scans", [True, False])
@pytest.mark.parametrize("bad", [[0], [7], [2, 3, 5], range(8)], ids=str)
def test_a_save_leaves_out_the_bad_chunks_and_stores_the_others(rank, bad, device_scans, monkeypatch):
    writer, reader, chunk_keys = rank(batch_chunks=4), rank(checked=False), new_chunk_keys(8)
    if device_scans:
        monkeypatch.delattr(FiniteCheck, "bad_chunks")
    else:
        monkeypatch.setattr(FiniteCheck, "request", lambda check: None)
    chunks = placed(chunk_keys, 0)
    for row in bad:
        spoil(writer, chunks, row)
    writer.transfers.save(SaveJob(0, chunks)).step_computed()
    assert writer.transfers.wait_idle(60)
    (report,) = writer.transfers.take_results()
    assert (report.ok, report.not_finite) == (True, {chunk_keys[row] for row in bad})
    assert stored(writer, chunk_keys) == [row not in bad for row in range(8)]
    if good := [row for row in range(8) if row not in bad]:
        source = {0: type(chunks[0])([chunk_keys[row] for row in good], chunks[0].blocks[good])}
        reader.transfers.load(LoadJob(0, target := placed(source[0].chunk_keys, 1)))
        assert reader.reports() == [(0, True)]
        assert torch.equal(pages(reader, target), pages(writer, source))


@pytest.mark.parametrize("held", [False, True])
def test_a_load_fails_on_a_bad_chunk_that_was_stored_unchecked_and_removes_it(rank, held):
    writer, reader, chunk_keys = rank(checked=False), rank(), new_chunk_keys(4)
    spoil(writer, chunks := placed(chunk_keys, 0), 1)
    writer.transfers.save(SaveJob(0, chunks)).step_computed()
    assert writer.reports() == [(0, True)]
    reader.transfers.prefetch(PrefetchJob(0, {0: chunk_keys})) if held else reader.transfers.load(
        LoadJob(0, chunks)
    )
    assert reader.reports() == [(0, False)]
    assert stored(reader, chunk_keys) == [True, False, True, True]
    assert reader.cache.max() <= 0x3F
