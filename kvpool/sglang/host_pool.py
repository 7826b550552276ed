"""Translates SGLang's host pool into one section. Nothing below this knows SGLang's tensors."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from kvpool.errors import UnsupportedError
from kvpool.layout import Section, canonical_layer
from kvpool.transfer.distance import ValueRange
from kvpool.transfer.finite import NON_FINITE_BITS, FiniteCheck, FloatRange

_AXES = {
    "layer_first": "layer page token head",
    "layer_first_kv_split": "layer page token head",
    "page_first": "page token layer head",
    "page_first_direct": "page layer token head",
    "page_first_kv_split": "page layer token head",
    "page_head": "page head token layer",
}
"""By `--hicache-mem-layout`: the axes of K, of V, or of MLA's latent, before that of the channels."""


@dataclass(frozen=True, eq=False)
class HostPages:
    """One rank's host pool, as a section in which a chunk is one page and a shard is one KV head."""

    section: Section
    page_tokens: int
    first_layer: int
    is_mla: bool
    dtype: torch.dtype
    widths: tuple[int, int]
    """The channels of K and V, or of MLA's latent and its RoPE part."""
    packing: str
    """Empty if a token's row holds just its own values in `dtype`, as far as the host pool tells."""

    @classmethod
    def of(cls, pool: Any, dtype: torch.dtype) -> Self:
        """`dtype` is the type of the values, which for fp8 is not that of the pool's tensors."""
        tensors = [_by_layer(each, pool) for each in _buffers(pool) if each.numel()]
        layers = (
            canonical_layer(str(layer), [each[layer] for each in tensors], pool.page_num)
            for layer in range(pool.layer_num)
        )
        is_mla = type(pool) is MLATokenToKVPoolHost
        widths = (pool.kv_lora_rank, pool.qk_rope_head_dim) if is_mla else (pool.head_dim, pool.v_head_dim)
        section, packing = Section(tuple(layers), 1), pool.storage_format_tag or ""
        if section.layers[0].block_bytes != pool.page_size * sum(widths) * dtype.itemsize:
            packing += f" {[(each.dtype, each.shape[-1]) for each in tensors]}"
        return cls(section, pool.page_size, pool.start_layer, is_mla, dtype, widths, packing)

    @property
    def values(self) -> list[ValueRange]:
        """What a comparison measures: nothing, if the pages are packed."""
        if self.packing or self.dtype not in NON_FINITE_BITS:
            return []
        size = self.section.layers[0].block_bytes
        return [ValueRange(0, size, self.dtype, tuple(filter(None, self.widths)))]

    def finite_check(self, model_layers: int) -> FiniteCheck | None:
        """Returns a scan of the model's last layer and of any drafter's, which every NaN reaches."""
        size, last = self.section.layers[0].block_bytes, {model_layers - 1, len(self.section.layers) - 1}
        ranges = [FloatRange(layer, 0, size, self.dtype) for layer in sorted(last)]
        return FiniteCheck(self.section, ranges) if self.values else None


def _buffers(pool: Any) -> list[torch.Tensor]:
    """Returns the tensors that hold all of a pool's bytes. A subclass may have more, so none is taken."""
    if pool.layout not in _AXES:
        raise UnsupportedError(f"kvpool cannot read --hicache-mem-layout {pool.layout}. Use page_first.")
    if type(pool) in (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost):
        return [pool.k_buffer, pool.v_buffer]
    if type(pool) is MLATokenToKVPoolHost and pool.kv_buffer is not None:
        if not pool.layout.endswith("kv_split"):
            return [pool.kv_buffer]
        if pool.index_k_buffer is None:
            return [pool.k_buffer, pool.v_buffer]
    raise unsupported_cache(f"its host pool is a {type(pool).__name__} that holds more or less than K and V")


def unsupported_cache(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"kvpool cannot serve this cache under SGLang: {cause}. It stores plain GQA and MLA only. "
        "For sliding windows, try --disable-hybrid-swa-memory. Otherwise start without "
        "--hicache-storage-backend, or serve the model with vLLM."
    )


def _by_layer(buffer: torch.Tensor, pool: Any) -> torch.Tensor:
    """Returns a view that is indexed `[layer, page, head, token, channel]`."""
    axes = _AXES[pool.layout].split()
    if buffer.dim() == len(axes):  # One axis counts the tokens of all pages.
        buffer = torch.unflatten(buffer, axes.index("page"), (pool.page_num, pool.page_size))
    return buffer.permute(*map(axes.index, ("layer", "page", "head", "token")), len(axes))
