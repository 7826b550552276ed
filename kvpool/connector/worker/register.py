"""Translates what an engine registers into sections. Nothing below this knows vLLM's tensors."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.chunk_layout import model_order
from kvpool.connector.metadata import ByteFormat, SectionFacts
from kvpool.connector.worker.byte_format import ByteFormats
from kvpool.connector.worker.float_ranges import finite_check, value_ranges
from kvpool.connector.worker.sharding import LayerSlice, RankSharding
from kvpool.errors import UnsupportedError
from kvpool.keys import KEY_FORMAT, make_shard_suffix
from kvpool.layout import Layer, Section
from kvpool.transfer import SectionShare

Caches: TypeAlias = Mapping[str, torch.Tensor | Sequence[torch.Tensor | None]]


def describe_caches(
    config: VllmConfig, cache: KVCacheConfig, cache_groups: CacheGroups, caches: Caches, byte_format: str
) -> tuple[list[SectionShare], list[SectionFacts]]:
    """Returns this rank's shares, and what the scheduler must know of each."""
    sharding, formats = RankSharding(config), ByteFormats(config, cache, byte_format)
    shares: list[SectionShare] = []
    facts = []
    for number, group in cache_groups.by_id.items():
        specs = compat.cache_group(config, cache, number).specs
        formats.check_causal(specs)
        alike: dict[tuple[ByteFormat, LayerSlice, int], list[Layer]] = {}
        for name, tensors in _distinct(specs, caches).items():
            layer, form = formats.translate(
                name, specs[name], tensors, not sharding.splits_tokens(specs[name])
            )
            alike.setdefault((form, sharding.slice_of(specs[name]), layer.shards), []).append(layer)
        for (form, own, shards), layers in alike.items():
            section, place = Section(tuple(layers), group.blocks_per_object), len(shares)
            suffixes = [
                make_shard_suffix(
                    section.object_bytes,
                    stage=sharding.stage,
                    section=place,
                    shard=shard,
                    key_format=KEY_FORMAT,
                )
                for shard in range(own.index * shards, (own.index + 1) * shards)
            ]
            check, values = (
                finite_check(config, section, specs),
                value_ranges(config, section, specs[layers[0].name]),
            )
            shares.append(SectionShare(section, number, suffixes, own.replica, own.replicas, check, values))
            facts.append(
                SectionFacts(
                    group=number,
                    stage=sharding.stage,
                    number=place,
                    byte_format=form,
                    layers=tuple(layer.name for layer in layers),
                    scales=tuple(tuple(formats.scales(layer.name, specs[layer.name])) for layer in layers),
                    shards=own.count * shards,
                    own_shards=shards,
                    block_bytes=layers[0].block_bytes,
                    is_comparable=bool(values),
                )
            )
    return shares, facts


def _distinct(specs: Mapping[str, object], caches: Caches) -> dict[str, list[torch.Tensor]]:
    """Returns a group's layers in the model's order, less those that alias an earlier one's cache."""
    layers, seen = {}, set()
    for name in sorted(specs, key=model_order):
        given = caches.get(name)
        tensors = [each for each in (given if isinstance(given, Sequence) else [given]) if each is not None]
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise UnsupportedError(f"The engine registered no tensors for the cache of layer {name}.")
        identity = tuple((tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors)
        if identity not in seen:
            seen.add(identity)
            layers[name] = tensors
    return layers
