"""The ready settings files load, and the manual's backend passes the conformance suite."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from kvpool.config import load_settings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "backend", "key", "value"),
    [
        ("one-node", "local", "memory", 16 * 2**30),
        ("mooncake-tcp", "mooncake", "protocol", "tcp"),
        ("mooncake-rdma", "mooncake", "global_segment_size", 16 * 2**30),
        ("valkey", "valkey", "expiry", 24 * 3600),
        ("disk", "disk", "capacity", 100 * 2**30),
    ],
)
def test_a_ready_file_loads(name, backend, key, value):
    settings = load_settings(ROOT / f"configs/{name}.yaml")
    assert (settings.backend, getattr(settings.section(backend), key)) == (backend, value)


@pytest.mark.slow
def test_the_backend_in_the_manual_conforms(tmp_path):
    blocks = dict(
        re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/developers/extending.md").read_text(), re.S)
    )
    (tmp_path / "kvpool_sqlite.py").write_text(blocks["python"])
    (tmp_path / "pool.yaml").write_text(blocks["yaml"])
    [(group, points)] = tomllib.loads(blocks["toml"])["project"]["entry-points"].items()
    (installed := tmp_path / "kvpool_sqlite-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: kvpool-sqlite\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nsqlite = {points['sqlite']}\n")

    def run():
        command = [sys.executable, *blocks["sh"].split()[1:], "-x"]
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert re.search(r"= \d+ passed in", output := run()), output
    (tmp_path / "kvpool_sqlite.py").write_text(blocks["python"].replace("buffer[:] = row[0]", "pass"))
    assert "1 failed" in run()
