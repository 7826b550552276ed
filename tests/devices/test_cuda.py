"""The CUDA plug-in without a GPU. The tests in cuda/ need a process with the stand-in driver."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget

from kvpool_backends.cuda import kernel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_plug_in_passes_its_tests_on_the_stand_in_gpu():
    command = [sys.executable, "-m", "tests.devices.cuda_platform", "pytest", "-q", "tests/devices/cuda"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("capability", "to_cache"), [(80, False), (100, True)])
def test_the_kernel_compiles_for_other_generations_too(capability, to_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"TO_CACHE": to_cache, "UNIT": 16, "WORD": kernel.WORDS[16], "UNITS": kernel.UNITS}
    signature = {"regions": "*i64", "items": "*i64", "splits": "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel.repack, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"]
    assert set(re.findall(r"st\.global\.(\S+)", compiled.asm["ptx"])) == {"v4.b32"}
