"""An engine's namespace in format 2, which leaves out whatever does not change the KV of a token."""

from collections import defaultdict
from collections.abc import Sequence

from vllm.config import ModelConfig, VllmConfig

from kvpool.connector import compat
from kvpool.connector.chunk_layout import layer_places, stored_layout
from kvpool.connector.config import ConnectorConfig
from kvpool.connector.identity.namespace import drafter_fact, registered_class, with_sections
from kvpool.connector.identity.vllm_settings import sort_settings
from kvpool.connector.identity.weight_files import checkpoint_of
from kvpool.connector.metadata import KVPoolHandshakeMetadata, SectionFacts
from kvpool.keys import KEY_FORMAT
from kvpool.namespace import Namespace, digest
from kvpool.namespace.checkpoint import plain_model
from kvpool.namespace.namespace import Predecessor, SharingTerms, layout_facts
from kvpool.namespace.setting_table import settings_facts

_FORMAT_1_ONLY = ("block_size", "hash_algorithm", "PYTHONHASHSEED", "media_processing", "settings", "windows")


def shared_namespace(
    base: Namespace,
    config: VllmConfig,
    pool_config: ConnectorConfig,
    workers: Sequence[KVPoolHandshakeMetadata],
) -> Namespace:
    """Returns the engine's namespace, with its predecessor. `base` has the scheduler's facts of format 1."""
    sections = [section for worker in workers for section in worker.sections]
    layout = stored_layout(pool_config.cache_groups, sections, KEY_FORMAT)
    facts = {name: value for name, value in base.facts.items() if name not in _FORMAT_1_ONLY}
    facts |= settings_facts(settings=sort_settings(config).changes_kv)
    facts |= _page_facts(sections, pool_config.direct) | _code_facts(config.model_config, workers)
    facts |= layout_facts(layout)
    if "drafter" in facts:
        facts["drafter"] = drafter_fact(config, pool_config.cache_groups.lookahead_tokens)
        facts["drafter_class"] = _class_of(config.speculative_config.draft_model_config)
    old_layout = stored_layout(pool_config.format_1_groups, sections, 1)
    previous = Predecessor(with_sections(base, sections, old_layout, pool_config.direct), old_layout)
    plain = None
    if _follows_its_files(model := config.model_config):
        plain = plain_model(facts, layout, *checkpoint_of(model), config.load_config.download_dir)
    return Namespace(
        facts, base.model, SharingTerms.of(facts, layout), None if "private" in facts else previous, plain
    )


def _follows_its_files(model: ModelConfig) -> bool:
    """Returns whether the model's config is the `config.json` beside its weights, with nothing overridden."""
    overrides = (model.hf_overrides, model.hf_config_path, model.model_weights, model.model_class_overrides)
    return not (any(overrides) or model.code_revision or model.config_format not in ("auto", "hf"))


def _page_facts(sections: Sequence[SectionFacts], direct: bool) -> dict[str, str]:
    """Describes the layers one by one, so that it does not matter which stage or group has them."""
    places, layers = layer_places(sections), defaultdict(set)
    for section in sections:
        for name, scales in zip(section.layers, section.scales, strict=True):
            layers[places[name]].add(digest([section.byte_format.pages, section.shards, scales]))
    pages = "; ".join(sorted({section.byte_format.pages for section in sections})[:8])
    return {
        "byte_format": f"direct; {pages}" if direct else pages,
        "layers": f"{len(layers)} {digest(layers)}",
    }


def _code_facts(model: ModelConfig, workers: Sequence[KVPoolHandshakeMetadata]) -> dict[str, str]:
    facts = {
        "device": compat.device_generation(workers[0].device),
        "model_class": _class_of(model),
        "model_code": digest(frozenset().union(*(worker.model_code for worker in workers)))[:16],
    }
    kernels = {section.byte_format.kernels for worker in workers for section in worker.sections} - {""}
    return facts | ({"kernels": "; ".join(sorted(kernels))} if kernels else {})


def _class_of(model: ModelConfig) -> str:
    name = registered_class(model, model.architecture)
    return f"{name} with remote code" if model.trust_remote_code and "transformers" in name else name
