"""Runs the cases on one device within a time limit, and writes one report. scripts/device-check calls it.

A fault of the device can end a process, or fail all that follows in it. So the cases run in a worker, and
after a failure a new worker goes on with the next case.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.devices.hardware.worker import read_journal

GOAL = 0.9
STAND_IN = "stand-in"


def run_workers(command, environment, journal, log, seconds):
    """Starts workers until all cases have run, a worker gets nowhere, or the time is up."""
    deadline, begun = time.monotonic() + seconds, 0
    while (left := deadline - time.monotonic()) > 0:
        streams = {"stdout": log, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*command, journal], env=environment, process_group=0, **streams) as worker:
            try:
                worker.wait(left)
            except subprocess.TimeoutExpired:
                return
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
        cases = read_cases(journal).values()
        before, begun = begun, sum(case["outcome"] != "not run" for case in cases)
        if begun in (before, len(cases)):
            return


def read_cases(journal):
    cases = {}
    for entry in read_journal(journal):
        for name in entry.get("cases", ()):
            cases.setdefault(name, {"outcome": "not run"})
        if name := entry.pop("case", None):
            if "warning" in entry:
                cases[name].setdefault("warnings", []).append(entry["warning"])
            else:
                cases[name] |= entry
    return cases


def make_report(journal, rehearsal, seconds):
    """`rehearsal` says that the device is no accelerator, or that the cases were cut short."""
    cases = read_cases(journal)
    speeds = [case.pop("speed") for case in cases.values() if "speed" in case]
    for speed in speeds:
        speed["meets_goal"] = None if rehearsal else min(speed["ratio"].values()) >= GOAL
    outcomes = Counter(case["outcome"] for case in cases.values())
    return {
        "passed": bool(outcomes["passed"]) and not outcomes["failed"] and not outcomes["not run"],
        "rehearsal": rehearsal,
        "seconds": round(seconds),
        "outcomes": dict(outcomes),
        "machine": next((entry["machine"] for entry in read_journal(journal) if "machine" in entry), None),
        "cannot_pin": next((case["cannot_pin"] for case in cases.values() if "cannot_pin" in case), None),
        "goal": GOAL,
        "speeds": speeds,
        "cases": {
            name: {key: value for key, value in case.items() if value != ""} for name, case in cases.items()
        },
    }


def print_summary(report):
    for speed in report["speeds"]:
        ratios = ", ".join(f"{way} {ratio:.2f}" for way, ratio in speed["ratio"].items())
        missed = f", below the goal of {GOAL}" if speed["meets_goal"] is False else ""
        print(f"{speed['case']}: {ratios} of a {speed['baseline'].replace('_', ' ')}{missed}")
    for name, case in report["cases"].items():
        if case["outcome"] == "failed":
            print(f"FAILED {name}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report["outcomes"].items())
    print(f"{counts or 'No case could run'}, in {report['seconds']} s.")
    if reason := report["cannot_pin"]:
        print(f"This device cannot pin the pool, so every byte went through a bounce buffer. {reason}")
    if report["rehearsal"]:
        print("This was a rehearsal: it says nothing about the speed of a GPU or an NPU.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help=f"a torch device, or {STAND_IN} for the stand-in GPU")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report and the log")
    parser.add_argument("--seconds", type=float, default=420, help="the time limit")
    parser.add_argument("--quick", action="store_true", help="run every case on few bytes")
    options, began = parser.parse_args(), time.monotonic()
    stand_in = options.device == STAND_IN
    quick = options.quick or stand_in
    command = [sys.executable, "-m", *["tests.devices.cuda_platform"] * stand_in, f"{__package__}.worker"]
    environment = os.environ | {
        "KVPOOL_TEST_DEVICE": "cuda:1" if stand_in else options.device,
        "KVPOOL_TEST_QUICK": "1" * quick,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plug-ins are not ours to run.
        "PYTEST_PLUGINS": "pytest_timeout",
        "PYTHONUNBUFFERED": "1",
    }
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, (options.out / "device-check.log").open("w") as log:
        journal = Path(directory, "journal")
        run_workers(command, environment, journal, log, options.seconds)
        report = make_report(journal, quick or options.device.startswith("cpu"), time.monotonic() - began)
    (path := options.out / "device-check.json").write_text(json.dumps(report, indent=2) + "\n")
    print_summary(report)
    print(f"The report is {path}, and the log is beside it.")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
