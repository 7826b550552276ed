"""A wheel, built from the source distribution and installed away from the checkout."""

import json
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.conftest import servers_in
from tests.support.harness import DEFAULTS, checkpoint, connector, prompt, reference, wait_until
from tests.support.process import ROOT, environment

pytestmark = pytest.mark.slow

ENGINE = """
import json, sys
from vllm import LLM, SamplingParams

arguments, tokens = json.loads(sys.argv[1])
llm = LLM(**arguments)
(result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=8))
while not llm.reset_prefix_cache():  # It succeeds once the saves have ended.
    llm.llm_engine.step()
files = [module.__file__ for name, module in list(sys.modules.items()) if name.startswith("kvpool")]
json.dump([result.num_cached_tokens, list(result.outputs[0].token_ids), files], open("results.json", "w"))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    plain = "-Ccmake.build-type=Plain"  # Half the time. Every other test runs the optimised code.
    run(sys.executable, "-m", "build", "--no-isolation", plain, "--outdir", directory, ROOT, cwd=directory)
    (wheel,) = directory.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """An environment with the wheel, which borrows vLLM from ours. Python runs no `.pth` file in a borrowed
    directory, so the editable kvpool stays out of reach."""
    prefix = tmp_path_factory.mktemp("venv")
    venv.create(prefix, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-deps", wheel)
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([*borrowed, str(ROOT / "tests/platform")]))
    return prefix


def test_the_wheel_has_every_module_and_no_test_platform(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (entry_points,) = (archive.read(name) for name in names if name.endswith("entry_points.txt"))
    packages = [ROOT / "kvpool", ROOT / "csrc/kvpool_native", *ROOT.glob("backends/**/kvpool_*")]
    modules = {str(file.relative_to(each.parent)) for each in packages for file in each.rglob("*.py")}
    assert {name for name in names if name.endswith(".py")} == modules
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {p.name for p in packages}
    extensions = sorted(name.split(".")[0] for name in names if name.endswith(".so"))
    stubs = sorted(f"kvpool_native/{stub.stem}" for stub in (ROOT / "csrc/kvpool_native").glob("_*.pyi"))
    assert extensions == stubs != []
    assert b"vllm.platform_plugins" not in entry_points


@pytest.mark.engine
def test_an_engine_hits_after_a_restart_with_the_installed_wheel(installed, runtime_dir, tmp_path):
    tokens = prompt(200)
    expected = reference("llama", tokens)  # First, so that vLLM has cached what it finds out about the model.
    arguments = DEFAULTS | {"model": str(checkpoint("llama")), "kv_transfer_config": connector()}
    env = environment({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONPATH": ""})
    for hit in (0, 192):
        run(installed / "bin/python", "-c", ENGINE, json.dumps([arguments, tokens]), cwd=tmp_path, env=env)
        cached, output, files = json.loads((tmp_path / "results.json").read_text())
        assert (cached, output) == (hit, expected)
        assert files and all(Path(file).is_relative_to(installed) for file in files)

    assert servers_in(runtime_dir)
    run(installed / "bin/kvpool", "stop", cwd=tmp_path, env=env)
    wait_until(lambda: not servers_in(runtime_dir), "the node server to end")
