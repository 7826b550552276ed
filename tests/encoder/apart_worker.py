"""A worker that finds a node server of its own, as a rank on another host would."""

import os
import tempfile

from torchcpu import worker


class Worker(worker.Worker):
    def init_device(self):
        if self.rank:
            os.environ["XDG_RUNTIME_DIR"] = tempfile.mkdtemp(dir=os.environ["XDG_RUNTIME_DIR"])
        super().init_device()
