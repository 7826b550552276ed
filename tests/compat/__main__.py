"""Runs the core set on every supported release and on vllm-ascend, and rewrites the manual's table."""

import os
import subprocess
import sys
import tempfile

from tests.compat import table
from tests.compat.releases import SUPPORTED, VARIABLE

with tempfile.NamedTemporaryFile(suffix=".xml") as report:
    options = [
        "--numprocesses=2",
        "--dist=loadfile",
        f"--junitxml={report.name}",
        "-o",
        "junit_family=xunit1",
    ]
    command = [sys.executable, "-m", "pytest", *options, "tests/compat", "tests/ascend"]
    status = subprocess.call(command, env=os.environ | {VARIABLE: " ".join(SUPPORTED)})
    if status == 0:
        table.write(table.cells(report.name))
    sys.exit(status)
