"""What the Ascend plug-in does where the releases of vllm-ascend differ: pinning, and page migration."""

import os
import sys
from pathlib import Path

import pytest

from tests.ascend.engines import HIT, PROMPT, RELEASES, AscendEngine, engine_environment
from tests.devices.hardware.__main__ import make_report, print_summary, run_workers
from tests.support.harness import connector, saved

pytestmark = [
    pytest.mark.engine,
    pytest.mark.usefixtures("runtime_dir"),
    pytest.mark.parametrize("release", RELEASES),
]

WITHOUT_PINNING = {"0.30.0rc2"}
"""The releases that have neither an operator for pinning nor a call that prevents page migration."""
CASES = "(start_up_proves and llama-8b-tp8 and default) or large_pool"


def test_the_device_check_passes_and_reports_whether_the_device_can_pin(release, tmp_path, capsys):
    environment = os.environ | engine_environment(release)
    environment |= {
        "KVPOOL_TEST_DEVICE": "npu:0",
        "KVPOOL_TEST_QUICK": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
        "PYTEST_ADDOPTS": f"-k '{CASES}'",
    }
    command, journal = [sys.executable, "-m", "tests.devices.hardware.worker"], tmp_path / "journal"
    with (tmp_path / "log").open("w") as log:
        run_workers(command, environment, journal, log, seconds=240)
    report = make_report(journal, rehearsal=True, seconds=0)
    print_summary(report)
    cannot_pin = release in WITHOUT_PINNING
    expected = {"passed": 1, "skipped": 1} if cannot_pin else {"passed": 2}
    assert report["passed"] and report["outcomes"] == expected, (tmp_path / "log").read_text()
    assert ("no operator for pinning" in capsys.readouterr().out) == cannot_pin
    proof, _ = report["cases"].values()
    assert proof["path"].endswith("a bounce buffer" if cannot_pin else "on pinned memory")
    assert ["cannot pin" in warning for warning in proof.get("warnings", ())] == [True] * cannot_pin


def pretend_to_be_an_arm_host():
    """The stand-in skips the warm-up, so nothing binds threads or runs this `migratepages`."""
    from vllm_ascend import cpu_binding

    cpu_binding.is_arm_cpu = lambda: True
    Path("migratepages").touch(0o755)
    os.environ["PATH"] += f"{os.pathsep}{Path.cwd()}"


def migration_is_prevented(_):
    from vllm_ascend import cpu_binding

    return getattr(cpu_binding, "pinned_host_memory_registered", bool)()


def test_an_engine_logs_the_remedy_for_what_its_release_lacks(release):
    binding = {"additional_config": {"enable_cpu_binding": True}, "prepare": pretend_to_be_an_arm_host}
    with AscendEngine(release, kv_transfer_config=connector(), **binding) as engine:
        saved(engine, PROMPT)
        engine.check(HIT)
        [prevented], log = engine.call("collective_rpc", migration_is_prevented), engine.log
    lacks = release in WITHOUT_PINNING
    assert (prevented, log.count("will run migratepages")) == (not lacks, int(lacks))
    assert ("This device cannot pin" in log) == lacks and "ulimit" not in log
