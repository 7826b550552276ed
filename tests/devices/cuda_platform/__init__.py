"""A stand-in for NVIDIA's driver, under the real `torch.cuda` and Triton's real compiler and launcher.

    python -m tests.devices.cuda_platform MODULE [ARGUMENTS]    runs a module with two stand-in GPUs

Device memory is host memory. Whatever is queued on a stream runs only when something waits for it, and then
no further than that wait requires, so a missing wait gives a wrong byte every time.

| File | Job |
|---|---|
| driver.cpp, machine.h | The runtime and the driver: memory, pinning, streams, events, graphs and faults |
| ptx.py | Executes the PTX that Triton compiled for sm_90 |
| operators.py | Replaces torch's own kernels, which are machine code, with their CPU versions |
| controls.py | The faults that a test can inject, and the counts that it can read |

It shows nothing about speed, nor about what a real driver does beyond its documentation.
"""

import ctypes
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

from tests.devices.cuda_platform.controls import COUNTS, HEALTHY, DriverControls
from tests.devices.cuda_platform.ptx import PtxKernel

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvpool-tests")
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_long, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)
_RUN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, ctypes.c_bool)

gpu = None
"""The `StandInGpu` of this process, once it is installed."""


class StandInGpu:
    """Python's side of the driver: it runs the kernels, and holds the controls."""

    def __init__(self, library):
        self._library = library
        library.standin_enqueue.argtypes = [ctypes.c_void_p, ctypes.c_long]
        library.standin_is_on_device.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        library.standin_is_on_device.restype = ctypes.c_bool
        self.controls = DriverControls.in_dll(library, "standin_controls")
        self.kernels = {}
        """The kernels that Triton has loaded, by their handles."""
        self.last_kernel = None
        """The one of those that was launched last."""
        self.launches = []
        """The names of the kernels and torch operators that were queued since `reset_counts`."""
        self._work, self._tickets = {}, itertools.count(1)
        self._callbacks = _LAUNCH(self._on_launch), _RUN(self._run)
        library.standin_connect(*self._callbacks)
        self.reset()

    @property
    def waiting(self):
        """How many pieces of work the streams have queued and not yet run."""
        return self._library.standin_waiting()

    def reset(self):
        """Ends all work, clears every fault, and starts the counts again."""
        self._library.standin_run_all()
        self._work.clear()
        for name, value in HEALTHY.items():
            setattr(self.controls, name, value)
        self.reset_counts()

    def reset_counts(self):
        self.launches.clear()
        for name in COUNTS:
            setattr(self.controls, name, 0)

    def enqueue(self, stream, name, work):
        """Queues a call on a `torch.cuda.Stream`, as a kernel."""
        self._library.standin_enqueue(stream.cuda_stream, self._ticket(name, work))

    def load_kernel(self, module, function, name, files, digest):
        """Triton's hook for a kernel that it has loaded. The driver itself sees only machine code."""
        self.kernels[function] = PtxKernel(name, Path(files[f"{name}.ptx"]).read_text())

    def _ticket(self, name, work):
        self.launches.append(name)
        self._work[ticket := next(self._tickets)] = work
        return ticket

    def _on_launch(self, function, x, y, threads, parameters):
        kernel = self.last_kernel = self.kernels[function]
        values = kernel.read_parameters(parameters)
        return self._ticket(
            kernel.name, lambda: kernel.run(x, y, threads, values, self._library.standin_is_on_device)
        )

    def _run(self, ticket, again):
        try:
            (self._work[ticket] if again else self._work.pop(ticket))()
        except BaseException:
            traceback.print_exc()
            return 1
        return 0


def install():
    """Gives this process the stand-in GPUs. It must come before torch is imported."""
    global gpu
    if "torch" in sys.modules:
        raise RuntimeError("The stand-in driver must be installed before torch is imported.")
    library = _build()
    # Its symbols come ahead of the real runtime's, and its name answers whoever opens libcuda.so.1.
    gpu = StandInGpu(ctypes.CDLL(str(library), mode=os.RTLD_GLOBAL))
    for name in "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES":
        os.environ.pop(name, None)
    os.environ.update(
        TRITON_LIBCUDA_PATH=str(library.parent), TRITON_CACHE_DIR=str(library.parent / "triton")
    )

    import triton

    from tests.devices.cuda_platform import operators

    triton.knobs.runtime.kernel_load_end_hook.add(gpu.load_kernel)
    operators.install(gpu)
    return gpu


def _build():
    """Compiles the driver against the headers that come with torch's CUDA runtime and with Triton."""
    runtime = [Path(place, "cu13/include") for place in find_spec("nvidia").submodule_search_locations]
    headers = [*runtime, Path(find_spec("triton").origin).parent / "backends/nvidia/include"]
    sources = b"".join((HERE / name).read_bytes() for name in ("driver.cpp", "machine.h"))
    library = CACHE / f"cuda-{hashlib.sha256(sources + repr(headers).encode()).hexdigest()[:12]}/libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as directory:
            built = Path(directory, library.name)
            command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
            includes = [f"-isystem{path}" for path in headers]
            subprocess.run([*command, *includes, HERE / "driver.cpp", "-o", built], check=True)
            built.replace(library)
    return library
