"""The operators of torch_npu that vllm-ascend calls for our models, under their real names.

Each allocates its results and queues plain torch code. It takes only the arguments whose meaning it has.
"""

import torch
from torch.nn import functional

from hostnpu.attention import UNMASKED, attend_batch
from hostnpu.memory import FRACTAL_NZ, ND, FractalLayout, empty_in_format
from hostnpu.streams import launch, launch_into


def get_npu_format(tensor):
    return FRACTAL_NZ if FractalLayout.of(tensor) else ND


def npu_format_cast(tensor, acl_format):
    if get_npu_format(tensor) == acl_format:
        return tensor
    return empty_in_format(tensor, acl_format).copy_(tensor)


def _rms_norm(x, gamma, epsilon):
    inverse_rms = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * inverse_rms * gamma, inverse_rms


def _empty_norm(x):
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return launch_into(_empty_norm(x), _rms_norm, x, gamma, epsilon)


def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    return npu_rms_norm(x, gamma.float() + 1, epsilon)


def npu_add_rms_norm(x, residual, gamma, epsilon=1e-6):
    total = x + residual
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _interleave_rope(x, cos, sin):
    return _rotate_halves(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def npu_interleave_rope(x, cos, sin):
    """Rotates neighbouring pairs, and returns their first elements ahead of their second ones."""
    return launch_into(x.new_empty(x.shape), _interleave_rope, x, cos, sin)


def npu_mrope(positions, query, key, cos_sin_cache, head_size, *, mrope_section, rotary_mode, cache_mode):
    assert not any(mrope_section) and (rotary_mode, cache_mode) == ("half", "default")

    def rotate(x, positions, cos_sin_cache):
        cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin_cache[positions].chunk(2, -1))
        return _rotate_halves(x.unflatten(1, (-1, head_size)), cos, sin).flatten(1)

    return tuple(launch_into(x.new_empty(x.shape), rotate, x, positions, cos_sin_cache) for x in (query, key))


def npu_transpose_batchmatmul(x, weight, *, perm_x1=(0, 1, 2), perm_y):
    return torch.bmm(x.permute(perm_x1), weight).permute(perm_y).contiguous()


def _write_slots(cache, slots, rows):
    used = slots >= 0
    slots, block_size = slots[used].long(), cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[used].reshape(-1, *cache.shape[2:]).to(cache.dtype)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode):
    assert cache_mode == "Norm"
    launch(_write_slots, key_cache, slot_mapping, key)
    launch(_write_slots, value_cache, slot_mapping, value)


def npu_gather_pa_kv_cache(key_cache, value_cache, block_table, lengths, *, seq_offset, key, value):
    def gather(cache, block_table, lengths, offsets, target):
        spans = zip(block_table.long(), offsets.tolist(), lengths.tolist(), strict=True)
        target.copy_(
            torch.cat([cache[blocks].flatten(0, 1)[start : start + count] for blocks, start, count in spans])
        )

    launch(gather, key_cache, block_table, lengths, seq_offset, key)
    launch(gather, value_cache, block_table, lengths, seq_offset, value)


def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    slots,
    rope_cache,
    latent_cache,
    *,
    epsilon,
    cache_mode,
    is_output_kv=False,
    c_kv_scale=None,
):
    """Normalises MLA's latent, rotates the rest, and writes both into their caches."""
    assert cache_mode == "PA" and c_kv_scale is None
    latent, _ = npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rope = npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    npu_scatter_pa_kv_cache(latent, rope, latent_cache, rope_cache, slots, cache_mode="Norm")
    return rope_cache, latent_cache, rope, latent


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    input_layout,
    num_heads,
    num_key_value_heads,
    scale,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    query_rope=None,
    key_rope=None,
    block_table=None,
    block_size=0,
    sparse_mode=UNMASKED,
    pre_tokens=None,
    next_tokens=0,
    atten_mask=None,
    softmax_lse_flag=False,
    antiquant_mode=0,
    antiquant_scale=None,
):
    """`sparse_mode` alone decides the mask. `atten_mask` is the same triangle for each that we have."""
    assert input_layout == "TND" and antiquant_scale is None
    if query_rope is not None:
        query = torch.cat([query, query_rope], -1)
    flat_heads = value.dim() == 3 and block_table is not None
    output = query.new_empty(
        len(query), num_heads, value.shape[-1] // (num_key_value_heads if flat_heads else 1)
    )
    return launch_into(
        (output, query.new_empty(len(query), num_heads, 1, dtype=torch.float32)),
        attend_batch,
        query,
        [key] if key_rope is None else [key, key_rope],
        value,
        value_size=output.shape[-1],
        query_ends=actual_seq_lengths,
        kv_lengths=actual_seq_lengths_kv,
        heads=num_key_value_heads,
        block_table=block_table,
        block_size=block_size,
        scale=scale,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
    )


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    input_layout,
    num_query_heads,
    softmax_scale,
    query_rope,
    actual_seq_qlen,
    actual_seq_kvlen,
    **rest,
):
    """As MLA decodes with it: one token for each sequence, and an output with the heads first."""
    assert input_layout == "BNSD_NBSD" and actual_seq_qlen is None
    output, log_sums = npu_fused_infer_attention_score(
        query.squeeze(2),
        key,
        value,
        input_layout="TND",
        num_heads=num_query_heads,
        scale=softmax_scale,
        query_rope=query_rope.squeeze(2),
        actual_seq_lengths=list(range(1, len(query) + 1)),
        actual_seq_lengths_kv=actual_seq_kvlen,
        **rest,
    )
    return output.transpose(0, 1).unsqueeze(2).contiguous(), log_sums


def npu_attention_update(log_sums, outputs, update_type):
    """Merges the attention over several parts of a sequence."""
    log_sums = torch.stack(list(log_sums))
    merged = (log_sums.softmax(0).unsqueeze(-1) * torch.stack(list(outputs))).sum(0)
    return merged, log_sums.logsumexp(0) if update_type else None
