"""`kvpool bench`. No speed is asserted: only that it measures what it says, and leaves nothing behind."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from kvpool.backend import Backend
from kvpool.cli.bench import bench
from kvpool.config import Settings, load_settings
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.tools.bench.pool import BenchCase, measure
from kvpool.tools.bench.shapes import SHAPES
from kvpool.tools.bench.stores import configured_store, private_pool
from kvpool.tools.round_trip import RoundTrip
from kvpool.transfer.direct import DirectPath
from kvpool_backends.cpu import CpuDevice
from kvpool_backends.disk.backend import DiskBackend
from tests.ops.commands import config_file
from tests.support.process import Process
from tests.support.servers import Master, StorageNode, private_network

SMALL = BenchCase(SHAPES["llama-8b-tp8"], block_tokens=16, size=2 << 20, rounds=1)
WITHOUT_VLLM = "import sys; sys.modules['vllm'] = None; "


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_the_json_has_every_shape_with_its_ratios_threads_and_cpu_time(runtime_dir):
    command = [sys.executable, "-c", WITHOUT_VLLM + "from kvpool.cli import main; main()", "bench", "--json"]
    options = ["--shape=all", "--size=16MiB", "--rounds=3"]
    result = json.loads(subprocess.run([*command, *options], stdout=subprocess.PIPE, check=True).stdout)
    assert (result["shape"], result["tokens"], result["bytes"]) == ("Llama-3.1-8B at TP 1", 128, 16 << 20)
    assert result["threads"]["cores"] == len(os.sched_getaffinity(0))
    assert len(result["cases"]) == len(SHAPES)
    for case in result, *result["cases"]:
        for way in "save", "load":
            low, high = case["spread"][way]
            assert 0 < low <= case["ratio_to_memcpy"][way] <= high
            assert case["cpu_seconds"][way] > 0
    assert not list(runtime_dir.iterdir()), "it touched the user's own node server"


def test_the_text_has_both_directions(capsys):
    bench(shape="llama-8b-tp8", size="2MiB", rounds=1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "of memcpy" in line and "CPU" in line] == ["save", "load"]


def test_ascends_shapes_load_with_a_skipped_block(capsys):
    bench(shape="ascend", size="32MiB", rounds=1, skip_blocks=1, as_json=True)
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [(case["block_tokens"], case["skipped_blocks"]) for case in cases] == [(128, 1)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "llama"}, "--shape must be llama-8b, "),
        ({"size": "much"}, "--size"),
        ({"size": "1MiB"}, "--size must hold a chunk"),
        ({"size": "1000TiB"}, "--size .* memory"),
        ({"size": "8MiB", "skip_blocks": 1}, "--skip-blocks must leave some"),
        ({"device": "abacus"}, "--device: torch cannot use 'abacus'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        bench(**options)


def test_a_load_that_moves_nothing_voids_the_run_and_the_server_still_ends(monkeypatch):
    monkeypatch.setattr(CpuDevice, "scatter", lambda *_: None)
    with pytest.raises(KVPoolError, match="differ"), private_pool(Settings.of({}), 2 * SMALL.size) as target:
        measure(SMALL, target)
    deadline = time.monotonic() + 60
    while running(target.server):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_store_too_small_for_the_prompt_is_an_error_and_no_figure(runtime_dir):
    settings = Settings.of({"local": {"memory": "1MiB"}})
    with pytest.raises(StoreError, match="smaller --size"), configured_store(settings) as target:
        measure(SMALL, target)


@pytest.mark.parametrize("fails", [False, True], ids=["works", "fails"])
def test_a_configured_backend_without_clear_is_measured_and_left_empty(tmp_path, monkeypatch, capsys, fails):
    put, written = DiskBackend.put, []
    monkeypatch.setattr(DiskBackend, "clear", Backend.clear)
    monkeypatch.setattr(DiskBackend, "put", lambda *call: written.extend(call[1]) or put(*call))
    file = config_file(tmp_path, backend="disk", disk={"path": tmp_path / "pool", "capacity": "1GiB"})
    run = partial(bench, file, as_json=True, shape="llama-8b-tp8", size="2MiB", rounds=1, configured=True)
    if fails:
        monkeypatch.setattr(RoundTrip, "load", lambda *_: False)
        with pytest.raises(StoreError, match="A transfer failed"):
            run()
    else:
        run()
        assert json.loads(capsys.readouterr().out)["gb_per_second"]["load"] > 0
    with configured_store(load_settings(file)) as target:
        assert written and not any(target.store.exists(written))


@pytest.mark.slow
def test_a_direct_store_is_measured_on_its_own_path_with_several_heads(tmp_path):
    def run(file):
        get, loaded = DirectPath.get, []
        DirectPath.get = lambda *call: loaded.extend(call[1]) or get(*call)
        bench(file, shape="llama-8b", size="16MiB", rounds=1, configured=True)
        with configured_store(load_settings(file)) as target:
            return len(loaded), any(target.store.exists(loaded))

    # Mooncake's threads stay in the network namespace of their first client, so this takes its own process.
    with private_network(), Master() as master, StorageNode(master, "128MB"), Process() as process:
        file = config_file(tmp_path, backend="mooncake", mooncake=master.section | {"transfer": "direct"})
        loaded, any_left = process.execute(lambda child: run(file))
    assert loaded > 0 and not any_left
