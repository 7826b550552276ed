"""Real vllm-ascend engines on the stand-in NPU.

    with AscendEngine("0.35.0rc1", "window", kv_transfer_config=connector()) as engine: ...

It is the harness's `Engine`, forked from a process of its own for each release.
"""

import functools
import hashlib
import importlib.metadata
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from tests.support.cache import cached_directory
from tests.support.downloads import unpacked
from tests.support.harness import Engine, check, prompt
from tests.support.process import Process

STAND_IN = Path(__file__).parent / "standin"

RELEASES = {"0.35.0rc1": "0.35.0", "0.30.0rc2": "0.30.0"}
"""By release of vllm-ascend, the vLLM that it runs on."""
WITHOUT_A_WHEEL = {"0.30.0rc2"}

BLOCK = 128
"""The tokens in a block, which vllm-ascend fixes."""
STEP = HIT = 2 * BLOCK
"""A step ends where a hit on `PROMPT` does, so a hit and a recompute round alike even in 16 bits."""
PROMPT = prompt(300)
NEW_TOKENS = 3

CPU_TWINS = {"window": {"hf_overrides": {"sliding_window": 65}}}
"""What makes the CPU platform compute the same. vllm-ascend's window is one token longer than the model's."""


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


class AscendEngine(Engine):
    """The harness's `Engine` on this release of vllm-ascend.

    What `forget` writes into the pages stays queued, so it spoils a load that does not wait for the model.
    """

    def __init__(self, release, model="llama", *, additional_config=None, prepare=None, **arguments):
        self.family = model
        # vllm-ascend writes files into the home directory and the current one.
        scratch = os.environ["XDG_RUNTIME_DIR"]
        ascend = {"enable_cpu_binding": False, "ascend_log_path": scratch} | (additional_config or {})

        def enter():
            os.chdir(scratch)
            if prepare:
                prepare()

        defaults = {"block_size": BLOCK, "max_num_batched_tokens": STEP, "max_num_seqs": 2}
        super().__init__(
            model,
            import_env=engine_environment(release),
            additional_config=ascend,
            prepare=enter,
            **defaults | arguments,
        )

    def check(self, pooled, output=None):
        """Asserts the hit on `PROMPT`, and that the tokens are the CPU platform's. Returns the output."""
        output = output or self.generate(PROMPT, max_tokens=NEW_TOKENS)
        options = {"max_tokens": len(output.tokens), "engine": CPU_TWINS.get(self.family)}
        check(output, pooled, PROMPT, self.family, **options)
        return output


def on_the_device(release, function):
    """Returns `function(child)`, run in a new process that has the stand-in NPU and this release."""
    with Process(import_env=engine_environment(release)) as process:
        return process.execute(function)
