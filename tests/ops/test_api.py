"""The Python API, as code outside vLLM uses it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kvpool import Pool
from kvpool.errors import ConfigError, KVPoolError
from tests.support.harness import wait_until
from tests.support.node_server import node_server

TOKENS = list(range(200))


@pytest.fixture(scope="module")
def server():
    with node_server(timeout=30) as server:
        yield server


@pytest.fixture
def settings(server, request):
    return server.settings | {"namespace": request.node.name}


def cache(blocks=32, block_tokens=16, dtype=torch.float16):
    """Indexed [layer, block, head, token, content]."""
    return torch.randn(3, blocks, 2, block_tokens, 24).to(dtype)


def registered(settings, pages, model="m"):
    pool = Pool(settings)
    pool.register(list(pages), model=model)
    return pool


def test_the_example_in_the_manual_runs(runtime_dir, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/python-api.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.S).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("backend", ["local", "disk"])
def test_a_load_fills_the_given_blocks_and_no_others(settings, tmp_path, backend):
    settings |= {"backend": backend, "disk": {"path": str(tmp_path)}}
    ours, theirs, targets = cache(), cache(), [30, 2, 17, 5, 9, 8, 7, 31, 0, 11, 12, 20, 21]
    expected = theirs.clone()
    expected[:, targets[:8]] = ours[:, :8]
    with registered(settings, ours) as writer, registered(settings, theirs) as reader:
        assert (reader.lookup(TOKENS), reader.load(TOKENS, targets)) == (0, 0)
        assert writer.save(torch.tensor(TOKENS), np.arange(13)) == 192
        assert (reader.lookup(TOKENS), reader.lookup([7, *TOKENS[1:]])) == (192, 0)
        assert reader.load([*TOKENS[:150], *[0] * 50], targets) == 128
        writer.remove(TOKENS)
        assert reader.lookup(TOKENS) == 0
    assert torch.equal(theirs, expected)


def test_split_k_and_v_in_other_blocks_and_strides_read_what_packed_pages_saved(settings):
    packed = cache()
    keys, values = torch.zeros(2, 3, 4, 32, 2, 12, dtype=torch.float16).transpose(3, 4)
    with (
        registered(settings, packed) as writer,
        registered(settings, zip(keys, values, strict=True)) as reader,
    ):
        assert writer.save(TOKENS[:128], range(8)) == reader.load(TOKENS[:128], range(4)) == 128

    def by_token(pages):
        return pages.transpose(2, 3).flatten(1, 2)

    assert torch.equal(by_token(torch.cat([keys, values], -1)), by_token(packed[:, :8]))


def test_another_model_dtype_or_tag_misses(settings):
    with registered(settings, cache()) as writer:
        assert writer.save(TOKENS, range(12)) == 192
    for arguments, hit in (
        ((settings, cache()), 192),
        ((settings, cache(), "other"), 0),
        ((settings, cache(dtype=torch.bfloat16)), 0),
        ((settings | {"namespace": "other"}, cache()), 0),
    ):
        with registered(*arguments) as reader:
            assert reader.lookup(TOKENS) == hit


def test_threads_share_a_pool(settings):
    pages = cache(64)

    def trip(number):
        tokens, first = [number] * 64, 4 * number
        return pool.save(tokens, range(first, first + 4)), pool.load(tokens, range(32 + first, 36 + first))

    with registered(settings, pages) as pool, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(trip, range(8))) == [(64, 64)] * 8
    assert torch.equal(pages[:, :32], pages[:, 32:])


def test_a_store_that_is_down_costs_a_miss(tmp_path):
    with registered({"local": {"socket": tmp_path / "none.sock"}}, cache()) as pool:
        assert (pool.save(TOKENS, range(12)), pool.lookup(TOKENS), pool.load(TOKENS, range(12))) == (0, 0, 0)


@pytest.mark.parametrize(
    ("tokens", "blocks", "message"),
    [
        (TOKENS, range(11), "fill 12 blocks, and only 11"),
        (TOKENS, [0] * 12, "distinct"),
        (TOKENS, range(21, 33), "from 0 to 31"),
        (TOKENS, range(-1, 11), "from 0 to 31"),
        ("a prompt", range(12), "Token ids must be"),
        ([TOKENS], range(12), "Token ids must be"),
        ([2**64], range(12), "Token ids must be"),
        (TOKENS, np.arange(12.0), "Block ids must be"),
    ],
)
def test_bad_ids_are_refused(settings, tokens, blocks, message):
    with registered(settings | {"namespace": ""}, cache()) as pool:
        for call in (pool.save, pool.load):
            with pytest.raises(ConfigError, match=message):
                call(tokens, blocks)


def test_calls_out_of_order_and_bad_tensors_are_refused(settings):
    with Pool(settings) as pool:
        with pytest.raises(KVPoolError, match="Call register first"):
            pool.lookup(TOKENS)
        for layers in ([], [torch.zeros(4, 16, 8)], [cache()[0], cache(8)[0]], [cache()[0].to("meta")]):
            with pytest.raises(ConfigError):
                pool.register(layers, model="m")
        pool.register(list(cache()), model="m")
        with pytest.raises(KVPoolError, match="has its tensors already"):
            pool.register(list(cache()), model="m")
    with pytest.raises(KVPoolError, match="closed"):
        pool.save(TOKENS, range(12))


@pytest.mark.parametrize("backend", ["local", "disk"])
def test_a_closed_pool_lets_go_of_its_tensors(settings, tmp_path, backend):
    pages = cache()
    memory = StorageWeakRef(pages.untyped_storage())
    with registered(settings | {"backend": backend, "disk": {"path": str(tmp_path)}}, pages) as pool:
        assert pool.save(TOKENS, range(12)) == pool.load(TOKENS, range(12, 24)) == 192
        del pages
        assert not memory.expired()
    wait_until(memory.expired, "the tensors to be freed", timeout=5)
    pool.close()
