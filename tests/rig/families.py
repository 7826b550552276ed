"""The layers of each cache family, described as a model describes them to vLLM."""

from dataclasses import dataclass, replace

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    KVQuantMode,
    MambaSpec,
    ManagerConfig,
    MLAAttentionSpec,
    SparseCacheRole,
)


@dataclass(frozen=True)
class Layer:
    number: int
    kind: str
    config: KVCacheLayerConfig
    heads: int
    """Over all ranks."""
    hooked: bool = True
    """Whether it calls the connector before and after it runs."""
    shares: str | None = None
    """The layer whose cache it reads, if it has none of its own."""

    @property
    def name(self):
        return f"model.layers.{self.number}.{self.kind}"

    @property
    def is_state(self):
        return isinstance(self.config.spec, MambaSpec)

    def first_attended(self, position):
        params = self.config.manager_config.params
        if window := getattr(params, "sliding_window", None):
            return max(0, position - window + 1)
        return position - position % getattr(params, "attention_chunk_size", position + 1)


def layers_of(setup):
    """Every layer, in the order in which the model runs them."""
    pattern = FAMILIES[setup.family]
    layers = [layer for n in range(setup.layers) for layer in pattern[n % len(pattern)](setup, n)]
    if setup.speculation in ("eagle", "mtp"):
        [draft] = (_mla if setup.family in ("mla", "sparse") else _full)(setup, setup.layers)
        layers.append(replace(draft, kind="draft", config=replace(draft.config, is_draft=True)))
    return layers


def _manager(kind, **params):
    return ManagerConfig(kind, kind.Params(**params))


_FULL = _manager(managers.FullAttentionManager)


def _gqa(setup, **changes):
    shape = {"num_kv_heads": max(1, setup.heads // setup.tp), "head_size": setup.head_size}
    return AttentionSpec(setup.block_size, **shape | {"dtype": getattr(torch, setup.dtype)} | changes)


def _latent(setup, **changes):
    shape = {"block_size": setup.block_size, "num_kv_heads": 1, "head_size": 2 * setup.head_size}
    return MLAAttentionSpec(**shape | {"dtype": getattr(torch, setup.dtype), "max_tp_shards": 1} | changes)


def _sliding(setup):
    return _manager(managers.SlidingWindowManager, sliding_window=setup.window)


def _full(setup, n, manager=_FULL, **changes):
    return [Layer(n, "attn", KVCacheLayerConfig(manager, _gqa(setup, **changes)), setup.heads)]


def _window(setup, n):
    return _full(setup, n, _sliding(setup))


def _chunked(setup, n):
    span = -(-setup.window // setup.block_size) * setup.block_size
    return _full(setup, n, _manager(managers.ChunkedLocalAttentionManager, attention_chunk_size=span))


def _fp8_window(setup, n):
    """Its tokens are half the size, so vLLM gives it blocks of twice as many."""
    return _full(setup, n, _sliding(setup), dtype=torch.uint8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)


def _padded(setup, n):
    return _full(setup, n, page_size_padded=_gqa(setup).page_size_bytes + 64)


def _alias(setup, n):
    return [replace(_full(setup, n)[0], shares=f"model.layers.{n - 1}.attn")]


def _mla(setup, n, manager=_FULL, **changes):
    return [Layer(n, "attn", KVCacheLayerConfig(manager, _latent(setup, **changes)), 1)]


def _sparse(setup, n, **changes):
    index = _latent(setup, dtype=torch.uint8, cache_role=SparseCacheRole.INDEXER, **changes)
    indexer = Layer(n, "indexer", KVCacheLayerConfig(_FULL, index), 1, hooked=False)
    return [indexer, *_mla(setup, n, cache_role=SparseCacheRole.SPARSE, **changes)]


def _compressed(setup, n):
    return _sparse(setup, n, tokens_per_state=4)


def _small_window(setup, n):
    return _mla(setup, n, _sliding(setup), block_size=setup.block_size // 2)


def _mamba(setup, n):
    spec = MambaSpec(
        setup.block_size,
        shapes=((2, 2), (4,)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=_gqa(setup).page_size_bytes,
    )
    manager = _manager(
        managers.MambaManager,
        enable_prefix_caching=setup.prefix_caching,
        num_speculative_blocks=setup.drafts,
        num_prefill_checkpoint_blocks=int(setup.state_checkpoints),
        prefill_checkpoint_alignment=1 if setup.state_checkpoints else None,
    )
    return [Layer(n, "mixer", KVCacheLayerConfig(manager, spec), setup.tp, hooked=False)]


FAMILIES = {
    "dense": [_full],
    "padded": [_padded],
    "aliased": [_full, _alias],
    "mla": [_mla],
    "sparse": [_sparse],
    "compressed": [_compressed, _small_window],
    "window": [_window, _full],
    "window_5_to_1": [*[_window] * 5, _full],
    "window_only": [_window],
    "chunked": [_chunked, _full],
    "mixed": [_fp8_window, _full],
    "mamba": [_mamba, _full],
    "mamba_only": [_mamba],
}
"""Each family repeats its pattern of layers."""
