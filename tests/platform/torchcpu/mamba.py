"""Mamba 2, token by token in plain torch, in place of four compiled kernels. Argument names are vLLM's."""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus


def _step(state, x, dt, A, B, C, D):
    """One token: `state` is [head, dim, state], `x` [head, dim], `B` and `C` [group, state]."""
    B, C = (t.float().repeat_interleave(len(state) // len(t), 0)[:, None] for t in (B, C))
    state = state * (dt * A).exp()[..., None] + (dt * x)[..., None] * B
    return state, (state * C).sum(-1) + D * x


def scan(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    out,
    D=None,
    dt_bias=None,
    initial_states=None,
    return_intermediate_states=False,
    cu_seqlens=None,
    cu_chunk_seqlens=None,
    state_dtype=None,
    final_states_out=None,
    final_state_indices=None,
    **_,
):
    dt, chunk_ends = softplus(dt.float() + dt_bias), set(cu_chunk_seqlens.tolist())
    after_chunks, after_sequences = [], []
    for i, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = (
            torch.zeros(*x.shape[1:], B.shape[-1]) if initial_states is None else initial_states[i].float()
        )
        for t in range(start, end):
            state, out[t] = _step(state, x[t].float(), dt[t, :, None], A[:, None], B[t], C[t], D[:, None])
            if t + 1 in chunk_ends:
                after_chunks.append(state)
        after_sequences.append(state)
    states = torch.stack(after_chunks if return_intermediate_states else after_sequences)
    states = states.to(state_dtype or x.dtype)
    if final_states_out is not None:
        final_states_out[final_state_indices.long()] = states
    return states


def update(
    state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, sources, targets, null, out, accepted, cu_seqlens
):
    targets = sources if targets is None else targets
    for i, (source, target) in enumerate(
        zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)
    ):
        if source != null:
            step = softplus(dt[i].float() + dt_bias)
            state[target], out[i] = _step(state[source].float(), x[i].float(), step, A[..., 0], B[i], C[i], D)


def conv_update(x, state, weight, bias, activation, indices, query_start_loc, pad):
    slots = indices.flatten().long()
    window = torch.cat([state[slots], x[..., None].to(state.dtype)], -1)
    state[slots] = window[..., 1:]
    y = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(y) if activation else y).to(x.dtype)


def install():
    _cpu_ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")
    _cpu_ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]
    _cpu_ops.causal_conv1d_update_cpu_vec = conv_update
    _cpu_ops.selective_state_update_cpu = update

    # These two bind the operators by name when they are imported, so they come second.
    from vllm.model_executor.layers.mamba.ops import ssd_combined
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    causal_conv1d.causal_conv1d_update_cpu_vec = conv_update
    ssd_combined._mamba_chunk_scan_combined_fwd = scan
