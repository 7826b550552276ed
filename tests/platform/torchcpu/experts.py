"""Mixture-of-experts layers with SiLU, in plain torch, in place of vLLM's compiled CPU kernels."""

from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe


def fused_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, *_):
    assert activation == "silu" and gate_up_bias is down_bias is None
    output.zero_()
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = linear(hidden[tokens], gate_up[expert]).chunk(2, -1)
        result = linear(silu(gate) * up, down[expert]) * weights[tokens, places, None]
        output.index_add_(0, tokens, result.to(output.dtype))


def install():
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = fused_experts
