"""Counts what a load hands to the device, for the benchmark's shapes, and writes it into the manual.

    python -m tests.devices.cuda_platform tests.devices.counts

Each load goes through the transfer threads and a real node server, with default settings and pinned memory.
The stand-in driver counts for CUDA, and the simulator for Ascend.
"""

import re
import secrets
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from kvpool.config import Settings
from kvpool.device import open_device
from kvpool.keys import CHUNK_BYTES, make_chunk_keys
from kvpool.layout import SKIP
from kvpool.tools.bench.pool import BenchCase
from kvpool.tools.bench.shapes import ASCEND_SHAPES, SHAPES, AscendShape
from kvpool.tools.bench.stores import private_pool
from kvpool.transfer import ChunkBlocks, LoadJob, TransferWorker
from kvpool.utils.pace import LinkPace
from tests.devices import cuda_platform
from tests.devices.simulated_npu import open_npu

PAGE = Path(__file__).parents[2] / "docs/reference/devices.md"
PROMPT_BYTES = 256 << 20
AWKWARD = AscendShape("Llama-3.1-70B at TP 1", groups=1, layers=80, heads=8, width=256)
"""Its chunks of 40 MiB leave a store's batch and a staging buffer more than a third empty."""
HEAD = """\
| Device | Cache | Operators per GB | With a skipped block | Descriptors per GB | With a skipped block |
|---|---|---|---|---|---|
"""


class LoadCount(NamedTuple):
    """What one load queued."""

    operators: int
    descriptors: int
    size: int

    def per_gb(self, name):
        return round(getattr(self, name) * 1e9 / self.size)


@contextmanager
def on_cuda(sections, store):
    """The device, and a call that returns the operators and descriptors that have been queued so far."""
    gpu, controls = cuda_platform.gpu, cuda_platform.gpu.controls

    def queued():
        return len(gpu.launches) + controls.copy_calls + controls.batch_calls, controls.descriptors

    with closing(open_device(sections, store=store)) as device:
        assert device.describe(store.arena()) == "the Triton kernel, single copies on pinned memory"
        controls.dry_run = 1  # Executing the PTX for all these bytes would take minutes.
        yield device, queued
        gpu.reset()


@contextmanager
def on_ascend(sections, store):
    with open_npu(*sections, store=store) as device:
        npu = device.module
        yield device, lambda: (len(npu.operators), sum(len(sizes) for _, sizes in npu.batches))


def count_loads(shape, block_tokens, place, open_counted, target):
    """The counts of a load of a whole prompt, and of one that skips the first block."""
    store, settings = target.store, target.settings
    per_object, chunk_bytes = BenchCase(shape, block_tokens, PROMPT_BYTES, 1).chunk(settings)
    chunks = PROMPT_BYTES // chunk_bytes
    blocks = np.random.default_rng(0).permutation(shape.groups * chunks * per_object)
    shares = shape.shares(shape.empty(len(blocks), block_tokens, place), per_object)
    chunk_keys = make_chunk_keys(target.namespace, [secrets.token_bytes(CHUNK_BYTES) for _ in range(chunks)])
    target.clear()
    counts = []
    with (
        # Batches have their full size, as they do once the first few have proved quick.
        mock.patch.object(LinkPace, "batch_bytes", lambda pace, largest: largest),
        open_counted([share.section for share in shares], store) as (device, queued),
        closing(TransferWorker(store, device, shares, settings)) as transfers,
    ):
        assert device.settle(store.arena()) == 1
        for share in shares:
            store.commit(store.reserve([key + suffix for key in chunk_keys for suffix in share.suffixes]))
        for skipped in 0, 1:
            tables, before = blocks.reshape(shape.groups, -1).copy(), queued()
            tables[:, :skipped] = SKIP
            work = {
                group: ChunkBlocks(chunk_keys, table.reshape(chunks, -1))
                for group, table in enumerate(tables)
            }
            transfers.load(LoadJob(skipped, work))
            assert transfers.wait_idle(120) and [result.ok for result in transfers.take_results()] == [True]
            size = int((tables != SKIP).sum()) * shape.block_bytes(block_tokens)
            counts.append(LoadCount(*np.subtract(queued(), before).tolist(), size))
    return counts


def count_all():
    """By device and shape."""
    cases = [("CUDA", shape, 16, "cuda:1", on_cuda) for shape in SHAPES.values()]
    cases += [("Ascend", shape, 128, "cpu", on_ascend) for shape in (*ASCEND_SHAPES.values(), AWKWARD)]
    # One thread, so that the order of the batches is the same in every run.
    with private_pool(
        Settings.of({"threads": 1, "timeout": 60, "job_timeout": 120}), 2 * PROMPT_BYTES
    ) as target:
        return {(kind, case[0]): count_loads(*case, target) for kind, *case in cases}


def page_with(counts):
    rows = ""
    for (kind, shape), loads in counts.items():
        figures = (f"{load.per_gb(name):,}" for name in ("operators", "descriptors") for load in loads)
        rows += f"| {kind} | {shape.description.replace(' on Ascend', '')} | {' | '.join(figures)} |\n"
    page, tables = re.subn(rf"{re.escape(HEAD)}(\|.*\n)*", HEAD + rows, PAGE.read_text())
    assert tables == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(page_with(count_all()))
    print(HEAD + PAGE.read_text().partition(HEAD)[2].partition("\n\n")[0])
