"""A process that imports vLLM once and forks a child for each connection, which saves each engine 15 s.

A child receives its environment, then runs the pickled functions that it is sent, one at a time. It leads
its own process group, and ends that group when its connection closes. This module runs outside pytest.
"""

import contextlib
import ctypes
import dataclasses
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

CLONE_NEWNET = 0x40000000

PRELOADED = [
    # The platform comes first: it patches functions that the others bind by name.
    *os.environ.get("PLATFORM_MODULES", "torchcpu.worker torchcpu.attention").split(),
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.transformers",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.executor.multiproc_executor",
    "transformers.models.llama.modeling_llama",
]


class Child:
    """What the functions sent to one child share."""

    def __init__(self):
        self.engine = None
        self.idle = lambda: False
        """Called while no function waits, for as long as it returns True."""


def _enter(env, cwd, log, netns):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    with open(log, "ab") as output, open(os.devnull) as nothing:
        for source, target in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), target)
    if not os.path.samefile(netns, "/proc/self/ns/net"):
        with open(netns) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"Cannot enter the network namespace {netns}")


def _serve(connection):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection.send(os.getpid())
    _enter(**connection.recv())
    child = Child()
    while True:
        while not connection.poll() and child.idle():
            pass
        message = connection.recv_bytes()
        try:
            reply = cloudpickle.dumps((True, cloudpickle.loads(message)(child)))
        except BaseException as error:
            # The log shows what the user of a script would see.
            print(error if isinstance(error, SystemExit) else traceback.format_exc(), file=sys.stderr)
            reply = cloudpickle.dumps((False, traceback.format_exception_only(error)[-1].strip()))
        connection.send_bytes(reply)


def _hurry_the_interpreter():
    """Triton's interpreter patches its whole language for each call, and checks each sum for an overflow
    that it reports only when debugging. Nothing is compiled here, so one patch can stay."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def patch_once(function):
        languages = frozenset(
            id(each) for each in function.__globals__.values() if each is tl or each is tl.core
        )
        if languages not in patched:
            patched.add(languages)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _save_cpu():
    """For tests only, since it changes an engine's timing, which the benchmarks measure."""
    from vllm.distributed.device_communicators import shm_broadcast

    from tests.support import numpy_kernels

    numpy_kernels.install()
    # Each of vLLM's processes would spin on a core for a second after each message.
    shm_broadcast.sched_yield = lambda: time.sleep(0.001)


def main(listener):
    gc.disable()  # Imports make little garbage, and looking for it takes seconds.
    for module in PRELOADED:
        importlib.import_module(module)
    from transformers import conversion_mapping
    from vllm.model_executor.models import registry

    # vLLM inspects each architecture in a new interpreter so as not to initialise CUDA. There is none here.
    registry._run_in_subprocess = lambda function: function()
    _hurry_the_interpreter()
    if os.environ.get("ENGINES_SAVE_CPU"):
        _save_cpu()
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # It compiles a thousand patterns.
    serve_forks(listener)


def serve_forks(listener):
    gc.freeze()
    gc.enable()
    gc.unfreeze = lambda: None  # Or each shutdown collects garbage over all that was imported, twice.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with Connection(listener.accept()[0].detach()) as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    with contextlib.suppress(EOFError, ConnectionError):
                        _serve(connection)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)  # Unloading vLLM takes seconds.


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
