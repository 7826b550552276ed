"""The supported releases of vLLM, each as an old wheel's Python files on the path of the installed one."""

import os
from importlib.metadata import version

from kvpool.connector.compat import NEWEST, OLDEST
from tests.support.downloads import unpacked

SUPPORTED = [f"0.{minor}.0" for minor in range(OLDEST[1], NEWEST[1] + 1)]
VARIABLE = "KVPOOL_TEST_VLLM"
CHOSEN = os.environ.get(VARIABLE, "").split() or [SUPPORTED[0], SUPPORTED[-1]]
"""Those that this run tests: by default, the oldest and the newest."""


def chosen_before(release):
    return [each for each in CHOSEN if each in SUPPORTED[: SUPPORTED.index(release)]]


def on(release):
    """Returns the arguments with which the harness's engines run on this release."""
    if release == version("vllm"):
        return {}
    return {"import_env": {"PYTHONPATH": str(unpacked("vllm", release))}}
