"""Chooses the bytes of a section that are scanned for NaN and infinity, and those that are compared.

A NaN in one layer reaches the KV of every later one, so the last layer stands for all. A drafter does not
read every layer of its model, so each of the two has a last layer of its own.
"""

import math
import re
from collections.abc import Mapping
from itertools import accumulate
from operator import attrgetter

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec

from kvpool.connector import compat
from kvpool.layout import Layer, Section
from kvpool.transfer.distance import ValueRange
from kvpool.transfer.finite import NON_FINITE_BITS, FiniteCheck, FloatRange
from kvpool.utils.rounding import round_up


def finite_check(
    config: VllmConfig, section: Section, specs: Mapping[str, KVCacheSpec]
) -> FiniteCheck | None:
    """Returns the check for a section, or None if its pages are packed in a way that hides their values."""
    model_layers = config.model_config.get_total_num_hidden_layers()
    last: dict[tuple[str, bool], FloatRange] = {}
    for index, layer in enumerate(section.layers):
        spec = specs[layer.name]
        if isinstance(spec, MambaSpec):
            found = _recurrent_state(section, index, spec)
        else:
            found = _attention_values(config, section, index, spec)
        if found and found.dtype in NON_FINITE_BITS:
            # A drafter's layers have another prefix than the model's, or numbers past the model's last.
            prefix, *numbers = re.split(r"(\d+)", layer.name)
            last[prefix, bool(numbers) and int(numbers[0]) >= model_layers] = found
    return FiniteCheck(section, list(last.values())) if last else None


def value_ranges(config: VllmConfig, section: Section, spec: KVCacheSpec) -> list[ValueRange]:
    """Returns the values that make up a page of the section's layers, or none if any of them are hidden."""
    layer = section.layers[0]
    if isinstance(spec, MambaSpec):
        # With a drafter, or more states than the usual two, some slots may never be written.
        states = _states(layer, spec) if len(spec.shapes) == 2 and not config.speculative_config else []
        return states if all(each.offset + each.size <= layer.block_bytes for each in states) else []
    found = _attention_values(config, section, 0, spec)
    if found is None or found.dtype not in NON_FINITE_BITS:
        return []
    rope = getattr(config.model_config.hf_text_config, "qk_rope_head_dim", 0)
    is_latent = config.model_config.use_mla and 0 < rope < spec.head_size
    widths = (spec.head_size - rope, rope) if is_latent else (spec.head_size, spec.head_size_v)
    first, row_bytes = layer.regions[0], sum(widths) * found.dtype.itemsize
    if first.pitch % row_bytes == 0 and (len(layer.regions) == 1 or first.pitch > first.view.shape[4]):
        return [ValueRange(0, layer.block_bytes, found.dtype, tuple(filter(None, widths)))]
    return [ValueRange(each.offset, each.view[0, :, 0].numel(), found.dtype) for each in layer.regions]


def _attention_values(
    config: VllmConfig, section: Section, index: int, spec: KVCacheSpec
) -> FloatRange | None:
    """Returns all of a layer, if its pages hold nothing but K and V in one floating-point type."""
    if not isinstance(spec, AttentionSpec) or spec.tokens_per_state != 1:
        return None
    if spec.num_head_slots is not None or spec.state_content_bytes is not None:
        return None
    fp8_types = {"fp8": current_platform.fp8_dtype(), "fp8_e5m2": torch.float8_e5m2}
    fp8_types["fp8_e4m3"] = fp8_types["fp8"]
    if not spec.kv_quant_mode and spec.dtype == config.model_config.dtype:
        dtype = spec.dtype
    elif spec.kv_quant_mode.name == "FP8_PER_TENSOR" and not compat.has_sparse_role(spec):
        dtype = fp8_types.get(config.cache_config.cache_dtype)
    else:
        return None
    size = section.layers[index].block_bytes * section.blocks_per_object
    return FloatRange(index, 0, size, dtype) if dtype else None


def _recurrent_state(section: Section, index: int, spec: MambaSpec) -> FloatRange | None:
    """Returns the recurrent state of a Mamba layer, which is the largest of its states.

    The others, such as the convolution's, have slots that may never be written and can hold anything.
    """
    if len(spec.shapes) < 2:
        return None
    layer = section.layers[index]
    offset, size, dtype, _ = max(_states(layer, spec)[1:], key=attrgetter("size"))
    return FloatRange(index, offset, size, dtype) if offset + size <= layer.block_bytes else None


def _states(layer: Layer, spec: MambaSpec) -> list[ValueRange]:
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    if len(layer.regions) == len(sizes):  # vllm-ascend registers each state as a tensor of its own.
        offsets = [region.offset for region in layer.regions]
    else:
        offsets = [0, *accumulate(round_up(size, compat.state_alignment(spec)) for size in sizes)]
    return [ValueRange(*state) for state in zip(offsets, sizes, spec.dtypes, strict=False)]
