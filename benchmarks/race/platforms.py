"""Where the replicas run. This module has the user's own hardware, and `stand_ins` has the CPU."""

import argparse
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import serving
from benchmarks.models import DEFAULT_BLOCK_TOKENS
from benchmarks.race.traffic import Scale

Variables = Mapping[str, str]
ASCEND_BLOCK_TOKENS = 128
MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.py", "*.jinja", "*.tiktoken"]


@dataclass
class Platform(ABC):
    """A kind of device with a model. Contenders are compared only with others on the same platform."""

    name: str
    scale: Scale
    memory: int
    """The bytes of host memory that a contender gets for KV, for both replicas together."""
    is_ascend: bool = False
    is_stand_in: bool = False
    ranks: int = 1
    """Of each replica."""
    mooncake_protocol: str = "tcp"

    @property
    def block_tokens(self) -> int:
        """The default size of a block on the accelerator."""
        return ASCEND_BLOCK_TOKENS if self.is_ascend else DEFAULT_BLOCK_TOKENS

    @abstractmethod
    def prepare(self) -> None:
        """Fetches or builds what the replicas need, while there still is a network."""

    @abstractmethod
    def serve(
        self, replica: int, flags: Sequence[str], env: Variables, log: Path
    ) -> AbstractContextManager[str]:
        """Runs `vllm serve` with these further flags, and yields its URL."""

    @abstractmethod
    def run(
        self, module: str, arguments: Sequence[str], env: Variables, log: Path
    ) -> AbstractContextManager[int]:
        """Runs a Python module that imports torch as a program, and yields the id of its process."""


@dataclass(kw_only=True)
class OwnHardware(Platform):
    """The user's accelerators and model, with nothing replaced. The user's flags override the race's."""

    model: str
    flags: Sequence[str]
    devices: Sequence[str]
    """For each replica, the numbers of its devices with commas between them."""

    def prepare(self) -> None:
        from huggingface_hub import snapshot_download

        if not Path(self.model).exists():
            self.model = snapshot_download(self.model, allow_patterns=MODEL_FILES)
        self._cache_blocks = self.scale.cache_tokens // self._block_tokens_in_use()

    def _block_tokens_in_use(self) -> int:
        """Returns the user's block size, or the default of their vLLM, which is 16 in release 0.30."""
        from vllm.config import CacheConfig

        default = self.block_tokens if self.is_ascend else CacheConfig.DEFAULT_BLOCK_SIZE
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--block-size", "--block_size", type=int, default=default)
        return parser.parse_known_args(self.flags)[0].block_size

    def serve(
        self, replica: int, flags: Sequence[str], env: Variables, log: Path
    ) -> AbstractContextManager[str]:
        visible = "ASCEND_RT_VISIBLE_DEVICES" if self.is_ascend else "CUDA_VISIBLE_DEVICES"
        sizes = [f"--tensor-parallel-size={self.ranks}", f"--max-model-len={self.scale.longest_request}"]
        sizes.append(f"--num-gpu-blocks-override={self._cache_blocks}")
        own = {visible: self.devices[replica], "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
        return serving.serve([self.model, *sizes, *self.flags, *flags], log, {**own, **env})

    @contextmanager
    def run(self, module: str, arguments: Sequence[str], env: Variables, log: Path) -> Iterator[int]:
        command = [sys.executable, "-m", module, *arguments]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env={**os.environ, **env}, stdout=output, stderr=output) as process,
        ):
            try:
                yield process.pid
            finally:
                process.terminate()
