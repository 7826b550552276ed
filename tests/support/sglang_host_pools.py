"""SGLang's real host pools and storage backends without an engine. Use it in an `SGLangProcess`."""

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

CPU = torch.device("cpu")


def host_pool(layout, *, layers, heads, widths, pages, page_size=64, dtype=torch.bfloat16):
    """`widths` are those of K and V, or with no `heads`, of MLA's latent and its RoPE part."""
    shape = {"page_size": page_size, "dtype": dtype, "device": CPU}
    sizes = {"device_capacity_tokens": page_size, "host_token_capacity": pages * page_size}
    options = sizes | {"start_layer": 0, "end_layer": layers, "pin_memory": False}
    addresses = torch.zeros(layers, dtype=torch.uint64)

    def on_device(width):
        return tuple(torch.zeros(page_size, heads or 1, width, dtype=dtype) for _ in range(layers))

    if heads:
        k, v = map(on_device, widths)
        buffers = info.KVBuffers(
            k=k, v=v, k_data_ptrs=addresses, v_data_ptrs=addresses, layout=info.KVBufferLayout.NHD
        )
        device = info.MHABufferInfo(
            buffers=buffers, head_num=heads, head_dim=widths[0], v_head_dim=widths[1], **shape
        )
        return get_mha_host_pool_cls(device)(device, 1, 0, page_size, layout, **options)
    buffers = on_device(sum(widths))
    if layout.endswith("kv_split"):
        k, v = (torch.stack(on_device(width))[:, None] for width in widths)
        no_index = {"index_k": None, "index_scales": None, "index_layer_indices": (), "index_width": 0}
        buffers = info.MLASplitBuffers(k=k, v=v, k_width=widths[0], v_width=widths[1], **no_index)
    device = info.MLABufferInfo(
        buffers=buffers,
        data_ptrs=addresses,
        layer_indices=tuple(range(layers)),
        device_layer_num=layers,
        kv_lora_rank=widths[0],
        qk_rope_head_dim=widths[1],
        kv_cache_dim=sum(widths),
        **shape,
    )
    return MLATokenToKVPoolHost(device, 1, 0, page_size, layout, target_layer_num=layers, **options)


def backend(pool, name, extra_config, rank=0, ranks=1):
    """Builds a backend as SGLang's cache controller does."""
    config = HiCacheStorageConfig(
        tp_rank=rank,
        tp_size=ranks,
        pp_rank=0,
        pp_size=1,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        model_name="model",
        extra_config=dict(extra_config),
    )
    built = StorageBackendFactory.create_backend(name, config, pool)
    built.register_mem_pool_host(pool)
    built.on_host_pools_registered()
    return built


def token_slots(pages, page_size):
    """The `host_indices` of these pages."""
    return (torch.as_tensor(pages)[:, None] * page_size + torch.arange(page_size)).flatten()
