"""A worker whose engine looks to kvpool as if it had `--enable-fault-tolerance`, which needs several GPUs."""

from torchcpu import worker


class Worker(worker.Worker):
    def load_model(self, **keywords):
        super().load_model(**keywords)
        self.parallel_config.enable_fault_tolerance = True
