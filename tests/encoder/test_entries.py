"""Encodings in real stores, without an engine."""

import hashlib
from contextlib import closing

import pytest
import torch

from kvpool.config import Settings
from kvpool.connector.encoder import storage
from kvpool.connector.encoder.storage import PIECE_BYTES, EncodingManifest, encoding_chunk_key, manifest_key
from kvpool.errors import StoreError
from kvpool.store import StoreContext, open_store
from tests.support.node_server import node_server

NAMESPACE = b"n" * 12


@pytest.fixture(scope="module", params=["local", "disk"])
def store(request, tmp_path_factory):
    if request.param == "local":
        with node_server() as server:
            yield server.open()
        return
    disk = {"path": str(tmp_path_factory.mktemp("pool")), "capacity": "64MiB"}
    settings = Settings.of({"backend": "disk", "disk": disk, "staging_memory": "1MiB", "timeout": 30})
    with closing(open_store(StoreContext(settings))) as store:
        yield store


@pytest.fixture
def chunk_key(request):
    return encoding_chunk_key(NAMESPACE, request.node.name, "image", 0)


def noise(shape, dtype=torch.float32, seed=0):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, size, dtype=torch.uint8, generator=generator).view(dtype)


def described(tensor):
    return tensor.dtype, tensor.shape, hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()


def put(store, chunk_key, tensor):
    return sum(storage.write(store, chunk_key, tensor))


def get(store, chunk_key, manifest):
    tensor = storage.empty(manifest)
    assert sum(storage.read(store, chunk_key, manifest, tensor)) == tensor.nbytes
    return tensor


def overwrite(store, key, data):
    store.remove([key])
    lease = store.reserve([key])
    lease.view(0).data[:] = data
    store.commit(lease)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), torch.uint8),
        ((3, 5, 7), torch.float8_e4m3fn),
        ((4, PIECE_BYTES // 8), torch.float16),
        ((PIECE_BYTES + 1, 1), torch.int8),
        ((1000, 1537), torch.bfloat16),  # Three times the disk client's staging memory.
        ((2, 3), torch.float64),
    ],
    ids=str,
)
def test_any_size_and_dtype_comes_back_and_is_stored_once(store, chunk_key, shape, dtype):
    tensor = noise(shape, dtype)
    assert storage.find(store, chunk_key, len(tensor)) is None
    assert [put(store, chunk_key, tensor), put(store, chunk_key, tensor)] == [tensor.nbytes, 0]
    assert described(get(store, chunk_key, storage.find(store, chunk_key, len(tensor)))) == described(tensor)
    assert storage.find(store, chunk_key, len(tensor) + 1) is None


def test_each_part_of_an_items_identity_changes_its_key():
    base = {"namespace": NAMESPACE, "identifier": "1111beef", "modality": "image", "rows": 16, "salt": b""}
    changes = [{}, {"namespace": b"m" * 12}, {"modality": "video"}, {"rows": 17}, {"salt": b"adapter"}]
    changes += [{"identifier": text} for text in ("2222beef", "", "\ud800", "x" * 5000, "x" * 5001)]
    chunk_keys = {encoding_chunk_key(**base | change) for change in changes}
    assert (len(chunk_keys), {len(chunk_key) for chunk_key in chunk_keys}) == (len(changes), {40})


def test_two_producers_whose_results_differ_never_mix(store, chunk_key):
    one, other = (noise((3, PIECE_BYTES // 4), seed=seed) for seed in (1, 2))
    slow = storage.write(store, chunk_key, one)
    next(slow)
    put(store, chunk_key, other)
    list(slow)
    assert described(get(store, chunk_key, storage.find(store, chunk_key, 3))) == described(other)


def test_an_entry_that_lost_a_piece_misses_until_any_producer_saves_it_again(store, chunk_key):
    one, other = (noise((3, PIECE_BYTES // 4), seed=seed) for seed in (1, 2))
    put(store, chunk_key, one)
    manifest = storage.find(store, chunk_key, 3)
    store.remove(manifest.piece_keys(chunk_key)[1:2])
    assert storage.find(store, chunk_key, 3) is None
    with pytest.raises(StoreError, match="evicted"):
        get(store, chunk_key, manifest)
    put(store, chunk_key, other)
    assert described(get(store, chunk_key, storage.find(store, chunk_key, 3))) == described(other)


def test_a_piece_with_other_bytes_is_refused_and_removed(store, chunk_key):
    tensor = noise((4, 8))
    put(store, chunk_key, tensor)
    manifest = storage.find(store, chunk_key, 4)
    overwrite(store, manifest.piece_keys(chunk_key)[0], bytes(tensor.nbytes))
    with pytest.raises(StoreError, match="digest"):
        get(store, chunk_key, manifest)
    assert storage.find(store, chunk_key, 4) is None
    assert put(store, chunk_key, tensor) == tensor.nbytes


def test_a_manifest_that_makes_no_sense_is_a_miss_and_is_replaced(store, chunk_key):
    tensor = noise((4, 8))
    digest = EncodingManifest.of(tensor).digest
    bad = [
        EncodingManifest("torch.nothing", (4, 8), digest),
        EncodingManifest("torch.float32", (4, 2**60), digest),
    ]
    packed = [manifest.pack() for manifest in (*bad, EncodingManifest("torch.float32", (), digest))]
    for data in (*packed, b"\xff" * len(packed[0])):
        overwrite(store, manifest_key(chunk_key), data)
        assert storage.find(store, chunk_key, 4) is None
        put(store, chunk_key, tensor)
        assert storage.find(store, chunk_key, 4) == EncodingManifest.of(tensor)
