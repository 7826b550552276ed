"""Paged attention in plain torch, over the page format of GPUs: [block, head, token, K|V] in any order."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla import cpu_mla
from vllm.v1.kv_cache_layout import KVCacheLayout

MLA_BLOCK_TOKENS = 16


class TorchBackend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls):
        return []  # Any.

    @classmethod
    def supported_kv_cache_layouts(cls):
        return tuple(KVCacheLayout[name] for name in ("LBNHC", "LBHNC", "BLHNC", "BLNHC", "LHBNC", "BHLNC"))


class MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):  # Abstract in the base class.
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        return cpu_attn.CPUAttentionMetadata(
            common.num_actual_tokens,
            common.max_query_len,
            common.query_start_loc,
            common.max_seq_len,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            None,
        )


class Attention(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        if kv_cache.numel():
            real = (slot_mapping >= 0).nonzero()[:, 0]
            slots, block_tokens = slot_mapping[real], kv_cache.shape[2]
            kv_cache[slots // block_tokens, :, slots % block_tokens] = torch.cat([key[real], value[real]], -1)

    def forward(
        self,
        layer,
        query,
        key,
        value,
        kv_cache,
        attn_metadata,
        output,
        output_scale=None,
        output_block_scale=None,
    ):
        if attn_metadata is None:  # A profiling run.
            return output
        starts = attn_metadata.query_start_loc.tolist()
        for i, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[i], starts[i + 1])
            if rows.start < rows.stop:
                output[rows] = self._attend(query[rows], kv_cache, attn_metadata.block_table[i], length)
        return output

    def _attend(self, query, kv_cache, blocks, length):
        """Attention for the last `len(query)` tokens of one sequence. Reads no page before the window."""
        block_tokens, first_query = kv_cache.shape[2], length - len(query)
        window = self.sliding_window if self.sliding_window > 0 else length
        first_key = max(0, first_query - window + 1)
        first_block, offset = divmod(first_key, block_tokens)
        pages = kv_cache[blocks[first_block : -(-length // block_tokens)].long()]
        tokens = pages.transpose(0, 1).flatten(1, 2)[None, :, offset : offset + length - first_key]
        distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
        attended = scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            tokens[..., : self.head_size],
            tokens[..., self.head_size :],
            attn_mask=(distance >= 0) & (distance < window),
            scale=self.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)


class TorchMLABackend(cpu_mla.CPUMLABackend):
    @staticmethod
    def get_impl_cls():
        return LatentAttention


class LatentAttention(cpu_mla.CPUMLAImpl):
    """Prefill is plain torch in vLLM already; this is the decode."""

    def forward_mqa(self, q, cache, attn_metadata, layer):
        query = torch.cat(q, -1) if isinstance(q, tuple) else q
        decode, rows = attn_metadata.decode, []
        for i, length in enumerate(decode.seq_lens.tolist()):
            pages = cache[decode.block_table[i, : -(-length // MLA_BLOCK_TOKENS)].long()]
            latents = pages.reshape(-1, cache.shape[-1])[:length].float()
            weights = (query[i].float() @ latents.T * self.scale).softmax(-1)
            rows.append(weights @ latents[:, : self.kv_lora_rank])
        return torch.stack(rows).to(query.dtype), None
