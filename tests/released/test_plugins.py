"""The plug-ins in `third_party/`, which were written against the release, found by entry point and run.

They stand for code that others have published, so a change of kvpool must never need a change in them.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import Engine, connector, prompt
from tests.support.process import Process

pytestmark = pytest.mark.engine

THIRD_PARTY = str(Path(__file__).with_name("third_party"))


class ProcessWithPlugins(Process):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        # At the end of the path, the distribution's `cpu` device takes the place of kvpool's.
        self.execute(lambda child: sys.path.append(THIRD_PARTY))

    def calls(self):
        return self.execute(lambda child: set(sys.modules["third_party_stores"].calls))


class EngineWithPlugins(Engine, ProcessWithPlugins):
    pass


def python(*arguments):
    env = os.environ | {"PYTHONPATH": THIRD_PARTY, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, "-P", *arguments], env=env, capture_output=True, text=True)


@pytest.fixture
def files(tmp_path):
    section = {
        "path": str(tmp_path / "objects"),
        "url": "x://u:secret@h",
        "capacity": "1MiB",
        "flavour": "Mint",
    }
    return {"backend": "files", "timeout": 30, "files": section | {"patience": "2min", "copies": "3"}}


@pytest.mark.parametrize(
    ("store", "device", "expected_calls"),
    [
        ("files", "plain", {"register", "disconnect", "close", "gather", "scatter", "close device"}),
        ("files", "accelerator", {"pin", "unpin", "copy_batch", "enter_thread", "repack"}),
        ("heap", "plain", {"gather", "scatter", "close"}),
        ("pages", "plain", {"put_pages", "get_pages"}),
    ],
)
def test_the_python_api_moves_kv_through_plugins(files, store, device, expected_calls):
    def round_trip(child):
        import torch
        from third_party_stores import calls

        from kvpool import Pool
        from kvpool.testing import eventually

        tokens, cache = list(range(200)), torch.randn(3, 2, 24, 2, 16, 32)
        with Pool(config=files | {"backend": store}, device="cpu", guest=False) as pool:
            pool.register(layers=[tuple(layer) for layer in cache], model="my-model")
            assert pool.save(tokens=tokens, blocks=range(12)) == 192
            assert pool.lookup(tokens=tokens[:150]) == 128
            assert pool.load(tokens=tokens, blocks=range(12, 24)) == 192
            pool.remove(tokens=tokens)
            assert pool.lookup(tokens) == 0
            eventually(lambda: device == "plain" or calls["pin"])
        assert torch.equal(cache[:, :, :12], cache[:, :, 12:])
        eventually(lambda: device == "plain" or calls["unpin"])

    with ProcessWithPlugins({"THIRD_PARTY_DEVICE": device}) as process:
        process.execute(round_trip)
        assert expected_calls <= process.calls()


@pytest.mark.parametrize(
    ("store", "device", "expected_calls"),
    [("files", "accelerator", {"repack"}), ("heap", "plain", {"gather", "scatter"})],
)
def test_an_engine_hits_through_plugins(files, store, device, expected_calls):
    pool = connector(**files | {"backend": store})
    with EngineWithPlugins(kv_transfer_config=pool, env={"THIRD_PARTY_DEVICE": device}) as engine:
        computed = engine.generate(prompt(200))
        engine.forget()
        loaded = engine.generate(prompt(200))
        assert (computed.pooled, loaded.pooled, loaded.tokens) == (0, 192, computed.tokens)
        assert expected_calls <= engine.calls()


@pytest.mark.parametrize("store", ["files", "heap"])
def test_a_store_still_conforms(files, store, tmp_path):
    (tmp_path / "pool.yaml").write_text(json.dumps(files))
    result = python("-m", "kvpool.testing", store, "-c", tmp_path / "pool.yaml")
    assert result.returncode == 0 and re.search(r"\d+ passed", result.stdout), result.stdout + result.stderr


def test_commands_know_the_plugins(files, tmp_path):
    def kvpool(*arguments):
        result = python("-c", "from kvpool.cli import main; main()", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (tmp_path / "pool.yaml").write_text(json.dumps(files))
    assert kvpool("greet", "world") == "Hello, world.\n"
    status = json.loads(kvpool("status", "--json", "-c", tmp_path / "pool.yaml"))
    assert (status["capacity"], status["flavour"]) == (2**20, "mint") and "x://u:***@h" in status[
        "description"
    ]
    shown = json.loads(kvpool("config", "--json", "-c", tmp_path / "pool.yaml"))["files"]
    assert (shown["url"], shown["patience"], shown["copies"]) == ("x://u:***@h", 120, 3)
