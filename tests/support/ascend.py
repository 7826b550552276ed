"""The variables with which a process runs a release of vllm-ascend on the stand-in NPU."""

import functools
import hashlib
import importlib.metadata
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from tests.support.cache import cached_directory
from tests.support.downloads import unpacked

STAND_IN = Path(__file__).parents[1] / "ascend/standin"

RELEASES = {"0.35.0rc1": "0.35.0", "0.30.0rc2": "0.30.0"}
"""By release of vllm-ascend, the vLLM that it runs on."""
WITHOUT_A_WHEEL = {"0.30.0rc2"}


def vllm_ascend(release):
    """Returns the directory with a release's Python files, and with the file that declares its operators."""
    if release in WITHOUT_A_WHEEL:
        chip = {"SOC_VERSION": "ascend910b1"}
        return unpacked("vllm-ascend", release, also=("csrc/torch_binding.cpp",), setup_environment=chip)
    return unpacked("vllm-ascend", release, also=("*/vllm_ascend_C*",))


@functools.cache
def device_environment():
    """Returns the variables with which `import torch` finds the stand-in NPU. The first call builds it."""
    source, torch = STAND_IN / "hostnpu/device.cpp", Path(find_spec("torch").origin).parent
    recipe = hashlib.sha256(f"{source.read_text()}{importlib.metadata.version('torch')}".encode()).hexdigest()

    def build(directory):
        options = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", "-L", torch / "lib"]
        command = ["c++", *options, source, "-lc10", "-ltorch_cpu", "-o", directory / "device.so"]
        subprocess.run(command, check=True)

    library = cached_directory(f"hostnpu-{recipe[:12]}", build) / "device.so"
    return {"HOSTNPU_LIBRARY": str(library), "PYTHONPATH": str(STAND_IN)}


def engine_environment(release):
    """Returns the variables with which vLLM runs that release of vllm-ascend on the stand-in NPU."""
    path = [STAND_IN, vllm_ascend(release)]
    if RELEASES[release] != importlib.metadata.version("vllm"):
        path.append(unpacked("vllm", RELEASES[release]))
    return device_environment() | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "VLLM_PLUGINS": "ascend,ascend_kv_connector,ascend_model,kvpool",
        "PLATFORM_MODULES": "hostnpu.engine",
    }
