"""The facts of an engine that decide its KV bytes, as format 1 has them. Format 2's are derived from these.

A fact that was added after format 1 was released is left out while it has its usual value. So the objects of
an ordinary engine can still be found, and those of engines that could have been confused cannot.
"""

import os
from collections.abc import Sequence
from typing import Any

from vllm.config import LoadConfig, ModelConfig, VllmConfig

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.cache_groups import CacheGroups
from kvpool.connector.identity.media import MEDIA_SETTINGS
from kvpool.connector.identity.vllm_settings import sort_settings
from kvpool.connector.identity.weight_files import (
    FILE_LOADERS,
    changed_during_start,
    checkpoint_of,
    format_read,
    source_files,
    weight_files,
)
from kvpool.connector.metadata import KVPoolHandshakeMetadata, SectionFacts
from kvpool.namespace import Namespace, digest
from kvpool.namespace.checkpoint import depends_on_length, without_names
from kvpool.namespace.setting_table import settings_facts
from kvpool.namespace.weights import content_digest
from kvpool.sharing.stored_layout import StoredLayout
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_UNREADABLE = (OSError, ValueError, KeyError)
_ROPE_ORDER_DIFFERS = {
    *("axk1", "axk2", "bailing_hybrid", "deepseek_v3", "deepseek_v32", "dots3_note", "glm4_moe_lite"),
    *("glm_moe_dsa", "hy_v4", "hy_v4_vl", "kimi_k2", "llama4_text", "longcat_flash", "mistral4"),
    *("mistral_large4", "youtu"),
}
"""Model types whose K has its channels in one order in vLLM's own code, and in another in Transformers'."""


def model_namespace(config: VllmConfig, settings: Settings) -> Namespace:
    """Returns the namespace of whatever the model computes, before anything is known of its cache."""
    model, load = config.model_config, config.load_config
    facts = {
        "tag": settings.namespace,
        "vllm": compat.engine_generation(),
        "model_config": digest(_architecture(model)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": f"{model.quantization} {digest(model.quantization_config)}"
        if model.quantization
        else "none",
    }
    if media := model.multimodal_config:
        facts["media_processing"] = digest([getattr(media, name) for name in MEDIA_SETTINGS])
    if model_class := _model_class(model):
        facts["model_class"] = model_class
    base = _with_settings(Namespace(facts, str(model.served_model_name)), config)
    return _with_weights(base, "weights", config, model, load, settings)


def engine_namespace(config: VllmConfig, settings: Settings, cache_groups: CacheGroups) -> Namespace:
    """Returns the model's namespace, with what the scheduler knows of the cache."""
    cache, base = config.cache_config, model_namespace(config, settings)
    seed = os.environ.get("PYTHONHASHSEED")
    facts = {
        **base.facts,
        "kv_cache_dtype": _cache_dtype(config),
        "block_size": " ".join(
            str(n)
            for n in sorted(
                {cache_groups.hash_tokens, *(g.block_tokens for g in cache_groups.by_id.values())}
            )
        ),
        "chunk_tokens": str(cache_groups.chunk_tokens),
        "windows": " ".join(str(group.window_tokens or "full") for group in cache_groups.by_id.values()),
        "hash_algorithm": cache.prefix_caching_hash_algo,
        "PYTHONHASHSEED": "unset" if seed is None else digest(seed)[:8],
    }
    speculation = config.speculative_config
    draft = speculation and speculation.draft_model_config
    if not draft or (draft is config.model_config and not cache_groups.lookahead_tokens):
        return Namespace(facts, base.model)
    facts["drafter"] = drafter_fact(config, cache_groups.format_1_lookahead)
    if draft is not config.model_config and (model_class := _model_class(draft)):
        facts["drafter_class"] = model_class
    load = speculation.draft_load_config or config.load_config
    return _with_weights(Namespace(facts, base.model), "drafter_weights", config, draft, load, settings)


def drafter_fact(config: VllmConfig, lookahead: int) -> str:
    speculation, draft = config.speculative_config, config.speculative_config.draft_model_config
    drafter = digest([_architecture(draft), draft.quantization, compat.speculator_options(config)])
    return f"{speculation.method} {lookahead} {drafter}"


def with_sections(
    namespace: Namespace, sections: Sequence[SectionFacts], layout: StoredLayout, direct: bool
) -> Namespace:
    """Adds what only the workers know. Canonical sections read the same at any TP size and in any layout."""
    suffixes = {(each.stage, each.number): tuple(layout.suffixes(each)) for each in layout.sections}
    described = {(suffixes[s.stage, s.number], s.group, s.layers, _form(s)) for s in sections}
    forms = "; ".join(sorted(set(map(_form, sections)))[:8])
    facts = {
        "byte_format": f"direct; {forms}" if direct else forms,
        "pipeline_stages": str(len({section.stage for section in sections})),
        "sections": digest(sorted(described)),
    }
    return namespace.with_facts(**facts)


def _form(section: SectionFacts) -> str:
    scales = [scale for layer in section.scales for scale in layer]
    return section.byte_format.in_format_1 + (f" scales {digest(scales)[:16]}" if scales else "")


def with_other_weights(
    namespace: Namespace, config: VllmConfig, settings: Settings, workers: Sequence[KVPoolHandshakeMetadata]
) -> Namespace:
    """Adds the weights that the model's code loads from a sub-folder or another repository."""
    model, load = config.model_config, config.load_config
    if "private" in namespace.facts or load.load_format not in FILE_LOADERS:
        return namespace
    if model.is_multimodal_model and all(worker.weight_sources is None for worker in workers):
        unseen = ValueError("the model was not found, and one for media may have more weights elsewhere")
        return _with_unreadable(namespace, "other_weights", unseen, settings)
    if not (sources := [source for worker in workers for source in worker.weight_sources or ()]):
        return namespace
    try:
        known = set(weight_files(*checkpoint_of(model), load))
        others = [sorted(set(source_files(source, model, load)) - known) for source in dict.fromkeys(sources)]
        found = [content_digest(files) for files in others if files]
    except _UNREADABLE as error:
        return _with_unreadable(namespace, "other_weights", error, settings)
    return namespace.with_facts(other_weights=digest(found)) if found else namespace


def with_loaded_weights(namespace: Namespace, fingerprint: str) -> Namespace:
    """Returns the namespace of an engine whose weights were updated, and now have this fingerprint.

    Where the first weights came from no longer matters, so replicas that started on dummy weights share too.
    """
    outdated = ("drafter_weights", "other_weights", *([] if "simulated" in namespace.facts else ["private"]))
    facts = {name: value for name, value in namespace.facts.items() if name not in outdated}
    return namespace.with_only({**facts, "weights": f"updated {fingerprint}"})


def _with_weights(
    base: Namespace, fact: str, config: VllmConfig, model: ModelConfig, load: LoadConfig, settings: Settings
) -> Namespace:
    if load.load_format == "dummy":
        log.info("The weights are random, so kvpool shares this engine's KV with no other until they change.")
        return base.private("dummy weights")
    name, revision = checkpoint_of(model)
    try:
        if load.load_format not in FILE_LOADERS:
            raise ValueError(f"they come through the {load.load_format} loader")
        files = weight_files(name, revision, load)
        named = base.with_facts(
            **{fact: " as ".join(filter(None, [content_digest(files), format_read(files, load)]))}
        )
    except _UNREADABLE as error:
        named = _with_unreadable(base, fact, error, settings)
    if fact in named.facts and changed_during_start(config, model, load):
        log.warning(
            "The files in %s changed while this engine started, so kvpool cannot tell which weights it "
            "loaded and shares this engine's KV with no other. To share it, restart the engine.",
            name,
        )
        return base.private("changed weights")
    return named


def _with_unreadable(base: Namespace, fact: str, error: Exception, settings: Settings) -> Namespace:
    if settings.weights_id:
        return base.with_facts(**{fact: f"named {settings.weights_id}"})
    log.warning(
        "kvpool cannot read the weights to identify them (%s), so it shares this engine's KV with no "
        "other and not across restarts. To share it, name this exact checkpoint in weights_id.",
        error,
    )
    return base.private("unreadable weights")


def _with_settings(base: Namespace, config: VllmConfig) -> Namespace:
    """Adds the settings that change KV and have no fact of their own, and those that kvpool does not know."""
    found = sort_settings(config)
    changes_kv = found.changes_kv | found.changes_media
    facts = settings_facts(settings=changes_kv, unknown_settings=found.unknown, simulated=found.simulates)
    if found.unknown:
        log.warning(
            "kvpool does not know these settings of vLLM, so only engines on which they are equal share: %s.",
            ", ".join(sorted(found.unknown)),
        )
    if not found.simulates:
        return base.with_facts(**facts)
    log.warning("With %s, kvpool shares this engine's KV with no other.", ", ".join(found.simulates))
    return base.with_facts(**facts).private("simulated routing")


def _model_class(model: ModelConfig) -> str | None:
    """Returns the class that runs the model, unless it is the one that every engine of this model runs."""
    resolved = registered_class(model, model.architecture)
    usual = next(filter(None, (registered_class(model, name) for name in model.architectures)), resolved)
    built_in = resolved.startswith(("vllm.", "vllm_ascend.")) or not resolved or model.model_class_overrides
    if resolved == usual and built_in and model.hf_text_config.model_type not in _ROPE_ORDER_DIFFERS:
        return None
    if resolved == usual and built_in and "transformers" not in resolved:
        return "built in"  # Not by name, since vllm-ascend registers classes of its own for the same bytes.
    return f"{resolved} with remote code" if model.trust_remote_code else resolved


def registered_class(model: ModelConfig, architecture: str) -> str:
    entry = model.registry.models.get(architecture)
    if loaded := getattr(entry, "model_cls", None):
        return f"{loaded.__module__}.{loaded.__name__}"
    return f"{entry.module_name}.{entry.class_name}" if entry else ""


def _architecture(model: ModelConfig) -> list[Any]:
    described = without_names(model.hf_config.to_dict())
    overrides = [model.disable_sliding_window, model.model_class_overrides, model.code_revision]
    return [described, overrides, depends_on_length(described) and model.max_model_len]


def _cache_dtype(config: VllmConfig) -> str:
    dtype = config.cache_config.cache_dtype
    return str(config.model_config.dtype).removeprefix("torch.") if dtype == "auto" else str(dtype)
