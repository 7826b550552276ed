"""The race without an accelerator: a small model on the CPU platform, or on the stand-in NPU.

Servers are forked from a process that has imported vLLM, and vLLM's bookkeeping kernels run on NumPy.
"""

import ctypes
import hashlib
import importlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.race.platforms import Platform, Variables
from benchmarks.race.traffic import Scale
from benchmarks.serving import PEER_TUNING, ServerError, cause_in, is_healthy
from tests.support import ascend
from tests.support.cache import cached_directory
from tests.support.process import PATIENCE, EngineError, Process
from tests.support.servers import free_port

MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "initializer_range": 0.2,  # Large enough for a wrong page to change the answer.
}
TOKEN_BYTES = 2 * MODEL["num_hidden_layers"] * MODEL["num_key_value_heads"] * MODEL["head_dim"] * 4
"""In float32. That is 16 KiB, as in one rank of Llama-3.1-8B at TP 8."""
ASCEND_RELEASE = "0.35.0rc1"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass
class StandIn(Platform):
    """The CPU platform of the tests, or real vllm-ascend on their stand-in NPU."""

    is_stand_in: bool = True

    def prepare(self) -> None:
        os.environ.setdefault("ENGINES_SAVE_CPU", "1")  # See tests/support/forkserver.py.
        recipe = hashlib.sha256(repr(MODEL).encode()).hexdigest()[:8]
        self._import_env = ascend.engine_environment(ASCEND_RELEASE) if self.is_ascend else None
        with Process(import_env=self._import_env) as process:
            self._model = cached_directory(
                f"race-model-{recipe}", lambda path: process.execute(lambda _: _write_model(path))
            )

    @contextmanager
    def serve(self, replica: int, flags: Sequence[str], env: Variables, log: Path) -> Iterator[str]:
        port = free_port()
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE
        arguments = [
            "serve",
            str(self._model),
            "--host=127.0.0.1",
            f"--port={port}",
            *self._flags(log.parent),
        ]
        # The worker then runs in the engine's process, as a single GPU's does.
        env = {**PEER_TUNING, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **env}
        with self._forked("vllm.entrypoints.cli.main", [*arguments, *flags], env, log) as process:
            while not is_healthy(url):
                if not process.alive or time.monotonic() > deadline:
                    raise ServerError(cause_in(process.log))
                time.sleep(0.05)
            yield url

    @contextmanager
    def run(self, module: str, arguments: Sequence[str], env: Variables, log: Path) -> Iterator[int]:
        with self._forked(module, arguments, env, log) as process:
            yield process.pid

    def _flags(self, directory: Path) -> list[str]:
        flags = [
            "--dtype=float32",  # So that how a prompt is cut into steps does not change the answer.
            "--enforce-eager",
            "--skip-tokenizer-init",
            f"--block-size={self.block_tokens}",
            f"--kv-cache-memory-bytes={self.scale.cache_tokens * TOKEN_BYTES}",
            f"--max-model-len={self.scale.longest_request}",
            f"--max-num-batched-tokens={self.scale.longest_request}",
            f"--max-num-seqs={self.scale.in_flight}",
        ]
        own = {"enable_cpu_binding": False, "ascend_log_path": str(directory)}
        return flags + [f"--additional-config={json.dumps(own)}"] * self.is_ascend

    @contextmanager
    def _forked(self, module: str, arguments: Sequence[str], env: Variables, log: Path) -> Iterator[Process]:
        """Runs a module as a program, and ends it with SIGTERM as a service manager would."""
        process = Process(dict(env), import_env=self._import_env)
        try:
            process.submit(lambda _: _run_as_program(module, arguments, log.parent))
            yield process
        finally:
            with suppress(ProcessLookupError, EngineError):
                os.kill(process.pid, signal.SIGTERM)
                deadline = time.monotonic() + 30
                while process.alive and time.monotonic() < deadline:
                    time.sleep(0.02)
            process.kill()
            log.write_text(process.log)


def _run_as_program(module: str, arguments: Sequence[str], directory: Path) -> None:
    # As the tcmalloc that vLLM asks for on a CPU does. Or each step faults its tensors in anew.
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    os.chdir(directory)  # vllm-ascend writes files there.
    sys.argv = [module, *arguments]
    try:
        importlib.import_module(module).main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _write_model(path: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL)).save_pretrained(path)


def platforms(small: bool) -> list[Platform]:
    """Returns the CPU platform and the stand-in NPU."""
    scale = Scale(block_tokens=4, answer_tokens=2)
    if small:
        scale = replace(scale, agent_requests=0, few_agent_requests=0, cold_requests=0)
        scale = replace(scale, documents=5, questions=4, restarts=False)
    memory = scale.pool_tokens * TOKEN_BYTES
    on_npu = replace(scale, few_agent_requests=0)
    return [StandIn("CPU", scale, memory), StandIn("stand-in NPU", on_npu, memory, is_ascend=True)]
