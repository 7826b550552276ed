"""Runs the cases that a journal does not have yet, up to the first failure, and notes in it what happens.

    python -m tests.devices.hardware.worker JOURNAL

Each line of the journal is a JSON object, written at once, since a driver can end the process at any time.
"""

import json
import logging
import os
import platform
import resource
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest

CASE_SECONDS = 60
RISKY = ("large_pool", "batches on")
"""Cases with these words come last, in this order: the first takes long, and the second may hang."""


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def describe_machine():
    import torch

    from tests.devices.hardware.machine import DEVICE

    versions, module = {"python": platform.python_version()}, torch.get_device_module(DEVICE)
    for package in "kvpool", "torch", "triton", "torch_npu", "vllm_ascend":
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    driver = Path("/proc/driver/nvidia/version")
    return {
        "device": str(DEVICE),
        "device_name": module.get_device_name(DEVICE) if hasattr(module, "get_device_name") else None,
        "driver": driver.read_text().partition("\n")[0] if driver.exists() else None,
        "system": f"Linux {platform.release()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "locked_memory_limit": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "versions": versions,
    }


class JournalWriter(logging.Handler):
    """A pytest plug-in, and the handler that notes kvpool's warnings for the case under way."""

    def __init__(self, path):
        super().__init__(logging.WARNING)
        self._path, self._case = path, None
        self._begun = {entry.get("case") for entry in read_journal(path)}

    def write(self, **entry):
        with self._path.open("a") as journal:
            print(json.dumps(entry), file=journal)

    def emit(self, record):
        if "kvpool" in record.name and self._case:
            self.write(case=self._case, warning=record.getMessage())

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: [word in item.name for word in reversed(RISKY)])
        self.write(machine=describe_machine(), cases=[item.name for item in items])
        items[:] = [item for item in items if item.name not in self._begun]

    def pytest_runtest_logstart(self, nodeid):
        self._case = nodeid.partition("::")[2]
        self.write(case=self._case, outcome="failed", reason="The process hung or crashed; see the log.")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            reason = report.longrepr[2] if report.skipped else report.longreprtext[-2000:]
            result = {"outcome": report.outcome, "reason": reason, "seconds": round(report.duration, 2)}
            self.write(case=self._case, **result, **dict(report.user_properties))


def run_cases(folder, journal):
    writer = JournalWriter(journal)
    logging.getLogger().addHandler(writer)
    options = ["-v", "-x", "--tb=short", f"--timeout={CASE_SECONDS}", "--timeout-method=thread"]
    return pytest.main([*options, "-p", "no:cacheprovider", str(folder)], [writer])


if __name__ == "__main__":
    sys.exit(run_cases(Path(__file__).parent, Path(sys.argv[1])))
