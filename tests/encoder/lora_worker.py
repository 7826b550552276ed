"""A worker for adapters of the encoder.

A producer measures its encoder's width with no adapter mapping set, which vLLM's CPU kernels do not survive.
"""

from torchcpu.worker import Worker
from vllm.distributed.ec_transfer.ec_connector import encoder_output_width

from tests.encoder.models import TEXT

__all__ = ["Worker"]

encoder_output_width._measure_on_worker = lambda worker: {"image": TEXT["hidden_size"]}
