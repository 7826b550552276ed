"""A vLLM platform for tests: the official wheel on a CPU, with no compiled kernels.

The scheduler, the cache manager, the executors and the model runner are vLLM's own, with its Triton
kernels interpreted. Only the attention and Mamba kernels are replaced, by plain torch.
"""

import glob
import os

ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""What a process needs in its environment before it imports vLLM."""


def has_accelerator() -> bool:
    """Whether an NVIDIA, AMD or Ascend device is present and not hidden by `CUDA_VISIBLE_DEVICES=`."""
    nodes = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd", "/dev/davinci[0-9]*")
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(map(glob.glob, nodes))


def register() -> str | None:
    return None if has_accelerator() else "torchcpu.platform.TorchCpuPlatform"
