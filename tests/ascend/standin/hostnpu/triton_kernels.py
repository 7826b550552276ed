"""triton-ascend: a kernel is queued on the current stream like any operator, and then interpreted."""

from types import SimpleNamespace

import triton
from triton.runtime import interpreter

from hostnpu.streams import launch


def install():
    run = interpreter.InterpretedFunction.run

    def run_later(kernel, *arguments, **keywords):
        launch(run, kernel, *arguments, **keywords)

    interpreter.InterpretedFunction.run = run_later
    cores = {"num_aicore": 1, "num_vectorcore": 1}
    triton.runtime.driver.set_active(
        SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda _: cores))
    )
