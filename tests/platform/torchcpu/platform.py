"""vLLM's CPU platform, less everything that needs its compiled extension."""

import functools
import os

import torch
from vllm.platforms.cpu import CpuPlatform


@functools.cache
def _declare_operators():
    """The library must stay referenced, or its operators go away."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] node_ids) -> ()")
    library.impl("init_cpu_memory_env", lambda node_ids: None, "CompositeExplicitAutograd")
    library.define("greedy_argmax(Tensor logits) -> Tensor")  # Model runner V1 calls it in 0.32 and 0.33.
    library.impl("greedy_argmax", lambda logits: logits.argmax(dim=-1).view(-1), "CompositeExplicitAutograd")
    for name in ("gelu_quick", "gelu_new", "gelu_fast", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"):
        library.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")  # Layers look these up and never call them.
    return library


# On a CPU with these instructions vLLM would call compiled kernels, which the wheel lacks.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        _declare_operators()

    @classmethod
    def register_triton_kernel_overrides(cls):
        """The overrides are compiled; the interpreter runs the Triton kernels themselves."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torchcpu.worker.Worker"
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        batching = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        async_scheduling, prefix_caching = scheduler.async_scheduling, cache.enable_prefix_caching
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")

        super().check_and_update_config(vllm_config)

        # The base class overrides these, the first two for MLA; on a GPU they are the user's choice.
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = batching
        cache.enable_prefix_caching = prefix_caching
        if os.environ.get("TORCHCPU_ASYNC_SCHED"):
            scheduler.async_scheduling = async_scheduling
        if start_method:
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return f"torchcpu.attention.{'TorchMLABackend' if attn_selector_config.use_mla else 'TorchBackend'}"
