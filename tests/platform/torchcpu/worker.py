"""vLLM's CPU worker, with Mamba kernels in plain torch."""

from vllm.v1.worker.cpu_worker import CPUWorker

from torchcpu import mamba


class Worker(CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        # Data-parallel ranks would each demand a NUMA node of their own.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self):
        if self.model_config.is_hybrid:
            mamba.install()
        super().init_device()
