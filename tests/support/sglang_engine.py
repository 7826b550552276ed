"""Real SGLang engines for tests, with HiCache, on the CPU and a tiny checkpoint.

    with SGLang("llama", storage(local={"memory": "64MiB"})) as engine:
        engine.generate(tokens)
        engine.forget()                         # waits for the saves, then empties SGLang's own caches
        assert engine.generate(tokens).pooled == 384

SGLang lies in a cached directory that comes first on its processes' path, with the packages that it needs in
other versions than vLLM does. The first engine of a run costs one import of SGLang.
"""

import hashlib
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.cache import cached_directory
from tests.support.checkpoints import checkpoint
from tests.support.process import Process, wait_until

PACKAGES = [
    *("sglang==1.0.1", "transformers==5.19.0", "tokenizers==0.23.2", "compressed-tensors==0.18.0"),
    *("kernels>=0.14.1,<0.15", "openai==2.8.0", "meteorjson", "gguf", "distro", "easydict", "zstandard"),
    *("interegular", "nvidia-ml-py", "IPython", "soundfile"),
]
"""SGLang's own list would bring another torch and several GB of CUDA."""

ON_A_CPU = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "max_total_tokens": 4096,
    "context_length": 2048,
}
MODELS = {"llama", "llama_eagle", "deepseek_v2", "granitemoehybrid", "gemma3_causal"}
"""SGLang would import all of its 300 models."""
BACKEND = {"backend_name": "kvpool", "module_path": "kvpool.sglang", "class_name": "KVPoolStorage"}


def installation():
    def fill(directory):
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", directory]
        result = subprocess.run([*command, *PACKAGES], capture_output=True, text=True)
        assert not result.returncode, f"pip could not install SGLang:\n{result.stderr[-3000:]}"

    recipe = hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]
    return cached_directory(f"sglang-{recipe}-{sys.implementation.cache_tag}", fill)


def storage(**settings):
    """SGLang's arguments for these kvpool settings, with which no hit depends on the machine's speed."""
    local = {} if "config" in settings or "local" in settings else {"local": {"memory": "128MiB"}}
    extra = BACKEND | {"timeout": 30, "lookup_timeout": 30} | local | settings
    return {
        "page_size": 64,
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "dynamic",
        "hicache_storage_prefetch_policy": "wait_complete",
        "hicache_storage_backend_extra_config": json.dumps(extra),
    }


class SGLangProcess(Process):
    """A process with SGLang imported."""

    fork_server = "tests.support.sglang_forkserver"

    def __init__(self, env=None, netns=None):
        directory = installation()
        models = {file.stem for file in directory.glob("sglang/srt/models/*.py")}
        import_env = {
            "SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(models - MODELS)),
            "PYTHONPATH": str(directory),
            "SGLANG_CACHE_DIR": str(directory / "cache"),
            "TORCH_EXTENSIONS_DIR": str(directory / "extensions"),
            "TORCHDYNAMO_DISABLE": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
        }
        super().__init__(env, netns, import_env)


class Answer(NamedTuple):
    pooled: int
    """Prompt tokens that came from the storage backend, by SGLang's own count."""
    tokens: list[int]


class SGLang(SGLangProcess):
    """SGLang's `Engine`, with any of its arguments. `prepare` is called in its process first."""

    def __init__(self, model="llama", hicache=None, *, env=None, prepare=None, **arguments):
        path = checkpoint(model) if isinstance(model, str) else model
        arguments = ON_A_CPU | {"model_path": str(path), "log_level": "info"} | (hicache or {}) | arguments
        ranks = math.prod(arguments.get(f"{kind}_size", 1) for kind in ("tp", "pp", "dp"))
        cores = psutil.Process().cpu_affinity()
        binding = "|".join(str(cores[rank % len(cores)]) for rank in range(ranks))
        super().__init__({"SGLANG_CPU_OMP_THREADS_BIND": binding} | (env or {}))

        def start(child):
            from sglang.srt.entrypoints.engine import Engine

            if prepare:
                prepare()
            child.engine = Engine(**arguments)

        try:
            self.execute(start)
        except BaseException:
            self.kill()
            raise

    def generate(self, prompt, **options):
        """8 greedy tokens. `options` are those of `/generate`."""
        return self.generate_all([prompt], **options)[0]

    def generate_all(self, prompts, **options):
        self.enqueue(prompts, **options)
        return self.result()

    def enqueue(self, prompts, max_tokens=8, **options):
        """Starts a batch, for whose answers `result` waits."""

        def generate(child):
            from sglang.srt.managers.io_struct import GenerateReqInput

            greedy = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
            # `Engine.generate` does just this, but takes no `extra_key`.
            request = GenerateReqInput(input_ids=prompts, sampling_params=greedy, **options)
            replies = child.engine.tokenizer_manager.generate_request(request, None)
            outputs = child.engine.loop.run_until_complete(anext(replies))
            sources = [each["meta_info"].get("cached_tokens_details") or {} for each in outputs]
            return [
                Answer(s.get("storage", 0), o["output_ids"]) for s, o in zip(sources, outputs, strict=True)
            ]

        self.submit(generate)

    def call(self, method, *arguments, **keywords):
        return self.execute(lambda child: getattr(child.engine, method)(*arguments, **keywords))

    def forget(self):
        """Empties the device's and the host's cache, which SGLang refuses while a save is under way."""
        wait_until(
            lambda: self.execute(lambda child: child.engine.flush_cache().success), "SGLang to be idle"
        )

    def kill(self):
        if self.alive:  # A killed engine leaves these behind.
            maps = Path(f"/proc/{self.pid}/maps").read_text().split()
            for name in {each for each in maps if each.startswith("/dev/shm/sglang")}:
                Path(name).unlink(missing_ok=True)
        super().kill()
