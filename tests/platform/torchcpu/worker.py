"""vLLM's CPU worker, with Mamba and expert kernels in plain torch."""

import importlib

from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu import model_runner
from vllm.v1.worker.mm_encoder_model_runner import MMEncoderModelRunner

from torchcpu import mamba


class EncoderOnlyRunner(MMEncoderModelRunner, model_runner.CPUModelRunner):
    """For `ec_producer`. A GPU's worker picks its like, and vLLM's CPU worker does not."""


class Worker(cpu_worker.CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        # Data-parallel ranks would each demand a NUMA node of their own.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self):
        if self.model_config.is_hybrid:
            mamba.install()
        if self.model_config.is_moe:
            importlib.import_module("torchcpu.experts").install()
        if self.vllm_config.is_mm_encoder_only:
            cpu_worker.CPUModelRunner = model_runner.CPUModelRunner = EncoderOnlyRunner
        super().init_device()
