"""What the bytes of a layer's cache mean: canonical where that is proven, and otherwise opaque."""

import dataclasses
import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, MambaSpec, MLAAttentionSpec

from kvpool.connector import compat
from kvpool.connector.metadata import ByteFormat
from kvpool.errors import UnsupportedError
from kvpool.layout import Layer, canonical_layer, opaque_layer
from kvpool.namespace import digest

_VLLM = "vllm.v1.attention.backends."
_ASCEND = "vllm_ascend.attention."
PLAIN_GQA = {
    _VLLM + "flash_attn.FlashAttentionBackend",
    _VLLM + "flash_attn_diffkv.FlashAttentionDiffKVBackend",
    _VLLM + "flashinfer.FlashInferBackend",
    _VLLM + "flashinfer_ts.FlashInferTSBackend",
    _VLLM + "flex_attention.FlexAttentionBackend",
    _VLLM + "rocm_aiter_fa.AiterFlashAttentionBackend",
    _VLLM + "triton_attn.TritonAttentionBackend",
    _VLLM + "triton_attn_diffkv.TritonAttentionDiffKVBackend",
    _VLLM + "triton_flash_attn.TritonFlashAttentionBackend",
    _VLLM + "triton_flashinfer.TritonFlashInferBackend",
    _ASCEND + "attention_v1.AscendAttentionBackend",
    _ASCEND + "fa_v1.AscendFlashAttentionBackend",
    _ASCEND + "flash_attention_v3.AscendFlashAttentionBackend",
}
"""Backends that write each token's rotated K and then its V, untransformed. Read in their source."""
PLAIN_MLA = {
    _VLLM + "mla.flashattn_mla.FlashAttnMLABackend",
    _VLLM + "mla.flashinfer_mla.FlashInferMLABackend",
    _VLLM + "mla.flashmla.FlashMLABackend",
    _VLLM + "mla.cutlass_mla.CutlassMLABackend",
    _VLLM + "mla.triton_mla.TritonMLABackend",
}
"""Backends that write each token's latent and then its RoPE part, with vLLM's common kernel."""
_PLAIN_SPECS = dict.fromkeys(compat.PLAIN_GQA_SPECS, PLAIN_GQA) | dict.fromkeys(
    compat.PLAIN_MLA_SPECS, PLAIN_MLA
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SCALES = ("_k_scale", "_v_scale")
_LAYOUT_VARIABLES = ("VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")


class ByteFormats:
    """Chooses each layer's byte format, from what is known of its attention backend."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, byte_format: str) -> None:
        self._config, self._cache, self._wanted = config, cache, byte_format
        self._layout = (
            cache.kv_cache_layout or config.cache_config.kv_cache_layout or vllm.envs.VLLM_KV_CACHE_LAYOUT
        )
        self._modules = config.compilation_config.static_forward_context

    def translate(
        self, name: str, spec: KVCacheSpec, tensors: Sequence[torch.Tensor], whole_tokens: bool
    ) -> tuple[Layer, ByteFormat]:
        """Returns the layer as regions, and its byte format."""
        views = self._canonical_views(name, spec, tensors) if whole_tokens else None
        if views is None:
            return opaque_layer(name, tensors, self._cache.num_blocks), self._opaque_format(
                name, spec, tensors
            )
        # Ascend's MLA has CUDA's shape and another meaning, so a latent never crosses device types.
        kind = f"mla-{tensors[0].device.type}" if isinstance(spec, MLAAttentionSpec) else "gqa"
        pages = f"canonical {kind} {spec.dtype} {spec.head_size}+{spec.head_size_v}".replace("torch.", "")
        return canonical_layer(name, views, self._cache.num_blocks), ByteFormat(pages, "", pages)

    def check_causal(self, specs: Mapping[str, KVCacheSpec]) -> None:
        """Raises if one of these layers attends both ways, which may show only in the layer's backend."""
        for name, spec in specs.items():
            if "EncoderOnlyAttention" in self._backend(name) or compat.is_marked_non_causal(spec):
                raise UnsupportedError(
                    f"This engine cannot use a KV pool: its attention is not causal in layer {name}, so a "
                    "prefix's KV depends on what follows."
                )

    def scales(self, name: str, spec: KVCacheSpec) -> list[Any]:
        """Returns the per-tensor scales of a quantised cache, which do not travel with its pages."""
        if not isinstance(spec, AttentionSpec) or not (spec.kv_quant_mode or spec.dtype not in _FLOATS):
            return []
        found = (getattr(self._modules.get(name), scale, None) for scale in _SCALES)
        return [scale.float().flatten().tolist() for scale in found if isinstance(scale, torch.Tensor)]

    def _backend(self, name: str) -> str:
        module = self._modules.get(name)
        if not hasattr(module, "get_attn_backend"):
            return "unknown"
        backend = module.get_attn_backend()
        return f"{backend.__module__}.{backend.__qualname__}"

    def _canonical_views(
        self, name: str, spec: KVCacheSpec, tensors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        """Returns the tensors indexed `[block, head, token, content]`, or None where that is not proven."""
        known = _PLAIN_SPECS.get(f"{type(spec).__module__}.{type(spec).__name__}")
        if known is None or self._wanted == "opaque" or not _is_plain(spec):
            return None
        if self._wanted == "auto" and self._backend(name) not in known:
            return None
        views, widths = list(tensors), [spec.head_size + spec.head_size_v]
        if len(views) == 2 and known is PLAIN_GQA:
            widths = [spec.head_size, spec.head_size_v]
            if not self._heads_first(views[0], spec):
                views = [view.transpose(1, 2) if view.dim() == 4 else view for view in views]
        tokens = self._cache.num_blocks * spec.block_size
        fits = len(views) == len(widths) and all(
            view.dim() == 4
            and view.dtype == spec.dtype
            and (view.shape[0] * view.shape[2], view.shape[1], view.shape[3])
            == (tokens, spec.num_kv_heads, width)
            for view, width in zip(views, widths, strict=True)
        )
        return views if fits else None

    def _heads_first(self, keys: torch.Tensor, spec: AttentionSpec) -> bool:
        """Returns whether vllm-ascend's K has heads before tokens. The shape usually tells."""
        if keys.dim() == 4 and keys.shape[1] != keys.shape[2]:
            return bool(keys.shape[1] == spec.num_kv_heads)
        return self._layout in ("HND", "LBHNC", "BLHNC")

    def _opaque_format(self, name: str, spec: KVCacheSpec, tensors: Sequence[torch.Tensor]) -> ByteFormat:
        parallel, device, backend = self._config.parallel_config, tensors[0].device, self._backend(name)
        tp, pcp = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
        dcp = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
        described = backend, type(spec).__name__, dataclasses.asdict(spec)
        shapes = [
            (t.shape[0] // self._cache.num_blocks, t.shape[1:], t.dtype, _memory_order(t))
            for t in tensors
            if t.numel()
        ]
        settings = compat.page_settings(self._config.additional_config)
        variables = [os.environ.get(variable) for variable in _LAYOUT_VARIABLES]
        versions = compat.vllm_version(), compat.ascend_version()
        # A page's shape and the number of shards say all that the TP size does, unless ranks split tokens.
        pages = [spec.block_size, shapes, _contents(spec), (tp, pcp, dcp) if pcp * dcp[0] > 1 else None]
        kernels = [
            *described,
            _instruction_set(device),
            settings if device.type == "npu" else None,
            variables,
        ]
        format_1 = [*described, shapes, (tp, pcp), dcp, versions, _hardware(device), settings, variables]
        shown = f"{backend.rpartition('.')[2]} {self._layout}"
        return ByteFormat(
            f"opaque {device.type} in blocks of {spec.block_size} {digest(pages)[:16]}",
            f"{shown} {digest(kernels)[:16]}",
            f"opaque {device.type} {shown} {digest(format_1)[:16]}",
        )


def _contents(spec: KVCacheSpec) -> list[Any]:
    """Returns what a page holds, as far as its tensors' shapes and types do not show that."""
    if isinstance(spec, MambaSpec):
        return [spec.shapes, spec.dtypes]
    return [spec.dtype, spec.kv_quant_mode.name] if isinstance(spec, AttentionSpec) else [type(spec).__name__]


def _is_plain(spec: AttentionSpec) -> bool:
    return (
        spec.dtype in _FLOATS
        and not spec.kv_quant_mode
        and spec.tokens_per_state == 1
        and spec.num_head_slots is spec.state_content_bytes is None
        and not compat.has_sparse_role(spec)
    )


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted((dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1), key=tensor.stride)


def _instruction_set(device: torch.device) -> str:
    """Returns what pages may be packed for. GPUs of one architecture run the same kernels."""
    return str(torch.cuda.get_device_capability(device)) if device.type == "cuda" else _hardware(device)


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        vectors, tiles = torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()
        return f"{platform.machine()} {vectors} {tiles}"
    return str(torch.get_device_module(device.type).get_device_name(device))
