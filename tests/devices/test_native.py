"""The native copy engine: its guards, under sanitizers, and on aarch64."""

import gc
import platform
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest

from kvpool_native._copy import Plan, Stores, available_stores

ENGINE = Path(__file__).parents[2] / "csrc/copy"


def drive(tmp_path, compiler, flags, runner=()):
    sources = [
        Path(__file__).with_name("driver.cpp"),
        *(ENGINE / f"{name}.cpp" for name in ("plan", "move", "finite")),
    ]
    flags = ["-std=c++17", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{ENGINE}", *flags]
    subprocess.run([compiler, *flags, *sources, "-o", tmp_path / "driver"], check=True)
    command = [*runner, tmp_path / "driver"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers_find_nothing(tmp_path, sanitizers):
    output = drive(tmp_path, "c++", ["-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"])
    assert output == f"ok, with {len(available_stores())} kinds of store\n"


@pytest.mark.slow
def test_the_portable_path_is_right_on_aarch64(tmp_path):
    if platform.machine() == "aarch64":
        output = drive(tmp_path, "c++", ["-O2"])
    else:
        tools = ["aarch64-linux-gnu-g++", "qemu-aarch64"]
        assert all(map(shutil.which, tools)), "Install the packages g++-aarch64-linux-gnu and qemu-user."
        output = drive(tmp_path, tools[0], ["-O2", "-static"], tools[1:])
    assert output == "ok, with 1 kinds of store\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": [[0, 1], [2, 4]]}, "block id is outside"),
        ({"blocks": [[0, 1], [2, -2]]}, "block id is outside"),
        ({"blocks": [[0, 1]]}, "same whole chunks"),
        ({"blocks": [[0], [1], [2], [3]]}, "wrong number"),
        ({"offsets": [[0], [129]]}, "past the end"),
        ({"offsets": [[0], [2**63 - 1]]}, "past the end"),
        ({"layers": (0, 2)}, "not within"),
        ({"layers": (-1, 1)}, "not within"),
    ],
)
@pytest.mark.parametrize("to_cache", [False, True])
def test_a_wrong_transfer_is_refused_before_any_byte_moves(change, message, to_cache):
    cache, arena = np.ones((4, 1, 1, 1, 64), np.uint8), np.zeros(256, np.uint8)
    given = {"blocks": [[0, 1], [2, 3]], "offsets": [[0], [128]], "layers": (0, 1)} | change
    blocks, offsets = np.array(given["blocks"]), np.array(given["offsets"])
    with pytest.raises(ValueError, match=message):
        Plan([[(cache, 0, 64)]], 2).run(
            to_cache, blocks, arena, offsets, *given["layers"], 1, Stores.PORTABLE
        )
    assert cache.all() and not arena.any()


def test_an_arena_that_cannot_be_written_in_place_is_refused():
    plan, table = Plan([[(np.ones((1, 1, 1, 1, 64), np.uint8), 0, 64)]], 1), np.zeros((1, 1), np.int64)
    for arena in np.zeros(128, np.uint8)[::2], np.zeros(64, np.int16), np.frombuffer(bytes(64), np.uint8):
        with pytest.raises(TypeError):
            plan.run(False, table, arena, table, 0, 1, 1, Stores.PORTABLE)


def test_a_plan_keeps_its_cache_alive():
    cache = np.ones((1, 1, 1, 1, 64), np.uint8)
    plan, alive = Plan([[(cache, 0, 64)]], 1), weakref.ref(cache)
    del cache
    gc.collect()
    assert alive() is not None
    del plan
    assert alive() is None
