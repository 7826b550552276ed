"""Every host layout and TP size stores the same objects, on SGLang's real host pools."""

from contextlib import closing

import pytest

from tests.support.node_server import node_server
from tests.support.process import EngineError, wait_until
from tests.support.sglang_engine import BACKEND, SGLangProcess

pytestmark = pytest.mark.slow

LAYERS, PAGE, KEYS = 3, 16, ["a", "b", "c"]
GQA = ["layer_first", "page_first", "page_first_direct", "page_head"]
MLA = ["layer_first", "page_first", "page_first_direct", "page_first_kv_split", "layer_first_kv_split"]


@pytest.fixture(scope="module")
def sglang():
    with SGLangProcess() as process:
        yield process


@pytest.fixture(scope="module")
def server():
    with node_server() as running:
        yield running


class Rank:
    """One rank's host pool and backend, in SGLang's process."""

    def __init__(self, config, name, layout, heads, widths, rank=0, ranks=1, **settings):
        import torch

        from tests.support.sglang_host_pools import backend, host_pool

        own = heads // ranks
        self.pool = host_pool(layout, layers=LAYERS, heads=own, widths=widths, pages=8, page_size=PAGE)
        extra = BACKEND | {"config": config, "timeout": 30, "weights_id": name} | settings
        self.storage = backend(self.pool, "dynamic", extra, rank, ranks)
        shape = LAYERS, len(KEYS) * PAGE, heads or 1, sum(widths)
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        self.expected = whole[:, :, rank * own : (rank + 1) * own] if heads else whole
        is_split = heads or layout.endswith("kv_split")
        self.buffers = [self.pool.k_buffer, self.pool.v_buffer] if is_split else [self.pool.kv_buffer]
        for buffer in self.buffers:
            buffer.zero_()

    def _parts(self, slots):
        from tests.support.sglang_forkserver import host_rows

        for layer, values in enumerate(self.expected):
            parts = values.split([buffer.shape[-1] for buffer in self.buffers], -1)
            for buffer, part in zip(self.buffers, parts, strict=True):
                yield buffer, host_rows(self.pool, layer, slots), part

    def save(self):
        from tests.support.sglang_host_pools import token_slots

        for buffer, rows, part in self._parts(slots := token_slots([5, 0, 3], PAGE)):
            buffer[rows] = part
        assert self.storage.batch_set_v1(KEYS, slots) == [True] * 3

    def load(self):
        """Returns how many pages came. Those must be right, and all else untouched."""
        from tests.support.sglang_host_pools import token_slots

        found, slots = self.storage.batch_exists([*KEYS, "d"]), token_slots([1, 7, 2], PAGE)
        assert self.storage.batch_get_v1(KEYS, slots) == [page < found for page in range(3)]
        for buffer, rows, part in self._parts(slots):
            assert buffer[rows][: found * PAGE].equal(part[: found * PAGE])
        assert (
            sum(each.count_nonzero() for each in self.buffers)
            == self.expected[:, : found * PAGE].count_nonzero()
        )
        self.storage.close()
        return found


@pytest.mark.parametrize(
    ("layouts", "heads", "widths"),
    [(GQA, 4, (32, 32)), (GQA[1:3], 4, (48, 32)), (MLA, 0, (64, 16))],
    ids=["GQA", "narrower V", "MLA"],
)
def test_any_layout_and_tp_size_reads_any_other(sglang, server, layouts, heads, widths):
    config = str(server.config)

    def run(child):
        found = []
        for number, written in enumerate(layouts):
            name, writers = f"{written} {widths}", (1, 2, 4)[number % 3]
            for rank in range(writers):
                (writer := Rank(config, name, written, heads, widths, rank, writers)).save()
                writer.storage.close()
            for layout in layouts:
                for rank, ranks in (0, 1), (1, 2), (2, 4):
                    found.append(Rank(config, name, layout, heads, widths, rank, ranks).load())
        return found

    before = server.status()["objects"]
    assert sglang.execute(run) == [3] * 3 * len(layouts) ** 2
    assert server.status()["objects"] - before == len(layouts) * 3 * (heads or 1)  # MLA is stored once.


def test_a_page_with_a_nan_is_not_stored_and_a_load_ends_before_it(sglang, server):
    arguments = str(server.config), "nan", "page_first", 4, (32, 32)

    def run(child):
        writer = Rank(*arguments)
        writer.expected[-1, PAGE + 1, 2, 3] = float("nan")
        writer.save()
        return Rank(*arguments).load()

    assert sglang.execute(run) == 1


def test_unnamed_weights_share_with_nobody_and_clear_removes_named_ones(sglang, server):
    config = str(server.config)

    def run(child):
        found = []
        for name in "", "named":
            (writer := Rank(config, name, "page_first", 4, (32, 32))).save()
            found.append(Rank(config, name, "page_first", 4, (32, 32)).load())
        writer.storage.clear()
        return [*found, writer.storage.batch_exists(KEYS)]

    assert sglang.execute(run) == [0, 3, 0]


def test_an_engine_of_several_ranks_removes_what_is_older_than_max_age(sglang, server, tmp_path):
    arguments = str(server.config), "aging", "page_first", 4, (32, 32), 0, 2
    on_disk = {"backend": "disk", "disk": {"path": str(tmp_path), "capacity": "64MiB"}}

    def run(child):
        (writer := Rank(*arguments, **on_disk)).save()
        before = writer.storage.batch_exists(KEYS)
        with closing(Rank(*arguments, **on_disk, max_age="1s").storage):
            wait_until(lambda: not writer.storage.batch_exists(KEYS), "the old objects to go", 60)
        return before

    assert sglang.execute(run) == 3


@pytest.mark.parametrize(
    ("layout", "extra", "message"),
    [
        ("page_unified", {}, "Use page_first"),
        ("page_first", {"memroy": 1}, "memroy is not a setting"),
        (
            "page_first",
            {
                "backend": "mooncake",
                "mooncake": {"master_server_address": "127.0.0.1:1", "transfer": "direct"},
            },
            "needs transfer: staged",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(sglang, server, layout, extra, message):
    extra = BACKEND | {"config": str(server.config)} | extra

    def run(child):
        from tests.support.sglang_host_pools import backend, host_pool

        backend(host_pool(layout, layers=1, heads=2, widths=(32, 32), pages=2), "dynamic", extra)

    with pytest.raises(EngineError, match=message):
        sglang.execute(run)


def test_a_second_host_pool_is_refused(sglang, server):
    config = str(server.config)

    def run(child):
        rank = Rank(config, "hybrid", "page_first", 4, (32, 32))
        rank.storage.register_mem_host_pool_v2(rank.pool, "indexer")

    with pytest.raises(EngineError, match="second host pool, called indexer"):
        sglang.execute(run)
