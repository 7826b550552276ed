"""Imports vllm-ascend for the fork server, and replaces the few steps of an engine that cannot run here."""

import sys

from vllm.plugins import load_general_plugins
from vllm.v1.worker.worker_base import CompilationTimes

from hostnpu import triton_kernels


def _skip_warm_up(worker):
    """Profiling and warm-up tune a real device. The tests give the cache's size themselves."""
    worker.register_device_print = lambda: None
    worker.NPUWorker.determine_available_memory = lambda self: self.cache_config.kv_cache_memory_bytes
    worker.NPUWorker.compile_or_warm_up_model = lambda self: CompilationTimes(0.0, 0.0)


def _avoid_slow_kernels():
    from vllm.v1.worker.gpu.sample import sampler
    from vllm_ascend.ops import rotary_embedding

    # The interpreter takes seconds for Ascend's kernels that sample and rotate. The tests' requests are
    # greedy, and vllm-ascend has a second way to rotate.
    sampler.gumbel_sample = lambda logits, *arguments, **keywords: logits.argmax(-1)
    rotary_embedding.HAS_TRITON = False


def _do_once_for_all_engines():
    """Each of these would cost every engine up to two seconds."""
    from vllm.platforms import current_platform
    from vllm_ascend import logger, utils

    utils.adapt_patch()
    if register_kernels := getattr(current_platform, "register_triton_kernel_overrides", None):
        register_kernels()
    logger.apply_ascend_log_level = lambda *arguments, **keywords: None


def _prepare():
    sys.modules["vllm.cumem_allocator"] = None  # The vLLM of an Ascend image is built without it.
    triton_kernels.install()
    load_general_plugins()

    import vllm_ascend.ops  # noqa: F401  # First, or its imports are circular.
    from vllm_ascend.worker import worker

    _skip_warm_up(worker)
    _do_once_for_all_engines()
    _avoid_slow_kernels()


_prepare()
