"""scripts/device-check: its cases on the stand-in GPU, and its report when a case fails or hangs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.hardware.__main__ import make_report, run_workers

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_case_for_a_gpu_passes_on_the_stand_in_without_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('The check must not need vLLM.')")
    command = [sys.executable, "-m", "tests.devices.hardware", "stand-in", "--out", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, (tmp_path / "device-check.log").read_text()
    report = json.loads((tmp_path / "device-check.json").read_text())
    assert report["passed"] and report["rehearsal"] and report["machine"]["device_name"] == "Stand-in GPU"
    left_out = [name for name, case in report["cases"].items() if case["outcome"] != "passed"]
    assert left_out == ["test_the_fingerprint_reads_weights_in_the_npus_own_format"]
    assert {speed["baseline"] for speed in report["speeds"]} == {"pinned_copy"}
    assert {speed["meets_goal"] for speed in report["speeds"]} == {None}


CASES = """
import logging, os

def test_fails():
    logging.getLogger("kvpool.anything").warning("the cause")
    assert 1 == 2

def test_crashes():
    os._exit(1)

def test_is_slow(record_property):
    record_property("speed", {"ratio": {"save": 0.95, "load": 0.85}})

def test_is_fast(record_property):
    record_property("speed", {"ratio": {"save": 0.95, "load": 0.9}})
"""
WORKER = """
import sys
from pathlib import Path
from tests.devices.hardware import worker

worker.describe_machine = dict
sys.exit(worker.run_cases(Path(sys.argv[1]), Path(sys.argv[2])))
"""


def report_of(folder, cases, seconds):
    (folder / "test_cases.py").write_text(cases)
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
    }
    with (folder / "log").open("w") as log:
        run_workers([sys.executable, "-c", WORKER, folder], environment, folder / "journal", log, seconds)
    return make_report(folder / "journal", rehearsal=False, seconds=0)


def test_a_failure_or_a_crash_costs_one_case_and_each_speed_is_held_to_the_goal(tmp_path):
    report = report_of(tmp_path, CASES, seconds=300)
    fails, crashes, *_ = report["cases"].values()
    assert not report["passed"] and report["outcomes"] == {"failed": 2, "passed": 2}
    assert "assert 1 == 2" in fails["reason"] and fails["warnings"] == ["the cause"]
    assert "crashed" in crashes["reason"]
    assert [speed["meets_goal"] for speed in report["speeds"]] == [False, True]


def test_a_hang_ends_at_the_time_limit_and_does_not_pass(tmp_path):
    report = report_of(tmp_path, "import time\ndef test_hangs(): time.sleep(3600)\ndef test_next(): pass", 3)
    assert not report["passed"] and "passed" not in report["outcomes"]


@pytest.mark.parametrize("arguments", [["--fast"], ["cpu", "cuda"]], ids=str)
def test_the_script_explains_a_wrong_call(arguments):
    result = subprocess.run([ROOT / "scripts/device-check", *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and "usage:" in result.stderr
