"""vLLM's CPU worker, with Mamba kernels in plain torch."""

from vllm.v1.worker.cpu_worker import CPUWorker

from torchcpu import mamba


class Worker(CPUWorker):
    def init_device(self):
        if self.model_config.is_hybrid:
            mamba.install()
        super().init_device()
