"""The facts of an SGLang engine that decide its KV bytes, and the namespace that they make."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from sglang import __version__ as sglang_version
from sglang.srt.runtime_context import attention_backends

from kvpool.config import Settings
from kvpool.keys import KEY_FORMAT
from kvpool.namespace import Namespace, digest
from kvpool.namespace.checkpoint import depends_on_length, locate, plain_model, without_names
from kvpool.namespace.model_code import attention_code
from kvpool.namespace.namespace import SharingTerms, layout_facts
from kvpool.namespace.setting_table import settings_facts
from kvpool.namespace.weights import checkpoint_files, content_digest
from kvpool.sglang.engine import SGLangEngine
from kvpool.sglang.host_pool import HostPages
from kvpool.sglang.ranks import RankPart, stored_layout
from kvpool.sglang.sglang_settings import SettingsByEffect, sort_settings
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

FILE_LOADERS = {
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered"),
    *("pt", "mistral", "gguf"),
}
"""The load formats that read a checkpoint's files as they are."""
PLAIN_BACKENDS = {
    *("torch_native", "triton", "flex_attention", "fa3", "fa4", "flashinfer", "trtllm_mha"),
    *("flashmla", "trtllm_mla"),
}
"""Attention backends that leave each token's K and V, or its latent, untransformed in SGLang's pool."""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class RankReport:
    """What one rank knows at start-up. All ranks make the same namespace from all reports."""

    part: RankPart
    facts: Mapping[str, str]
    """Some may be missing: only the last pipeline stage has a drafter."""
    code: frozenset[str]
    scales: Mapping[str, object]
    nonce: str

    @classmethod
    def of(cls, engine: SGLangEngine, settings: Settings, pages: HostPages, part: RankPart) -> Self:
        model, found = engine.runner.model_config, sort_settings(engine.arguments)
        facts = {
            "engine": "SGLang",
            "tag": settings.namespace,
            "model_config": digest(_architecture(model)),
            "dtype": _name(model.dtype),
            "quantization": model.quantization or "none",
            "kv_cache_dtype": _name(pages.dtype),
            "sglang": sglang_version,
            "device": engine.arguments["device"],
            "model_class": _class_of(engine.runner.model),
        }
        facts |= _page_facts(engine, settings, pages, part) | _settings_facts(found)
        facts |= _weight_facts("weights", engine, engine.runner, settings, found)
        if drafters := engine.draft_runners:
            drafter = digest([[_architecture(r.model_config), r.model_config.quantization] for r in drafters])
            lookahead = int(engine.tree.tree_core.is_eagle)
            facts["drafter"] = f"{engine.arguments['speculative_algorithm']} {lookahead} {drafter}"
            facts["drafter_class"] = _class_of(drafters[0].model)
            facts |= _weight_facts("drafter_weights", engine, drafters[0], settings, found)
        code = frozenset(each for model in engine.models for each in attention_code(model))
        scales = {} if pages.dtype in _FLOATS else _scales(engine.models)
        return cls(part, facts, code, scales, secrets.token_hex(16))


def engine_namespace(engine: SGLangEngine, reports: Sequence[RankReport], page_tokens: int) -> Namespace:
    """Returns the namespace of an engine with the weights that it has started on."""
    # Hosts may differ in their files and variables, and then the KV depends on them all.
    names = dict.fromkeys(name for report in reports for name in report.facts)
    facts = {n: "; ".join(sorted({r.facts[n] for r in reports if n in r.facts})) for n in names}
    if "private" in facts:
        facts["private"] += f" ({reports[0].nonce})"
    layout = stored_layout([report.part for report in reports], page_tokens, KEY_FORMAT)
    shapes = [(each.shards, each.layer_bytes // page_tokens) for each in layout.sections for _ in each.layers]
    scales = {digest(layer) for report in reports for layer in report.scales.items()}
    facts["layers"] = f"{len(shapes)} {digest([shapes, scales])}"
    facts["model_code"] = digest(frozenset().union(*(report.code for report in reports)))[:16]
    facts |= layout_facts(layout)
    arguments, plain = engine.arguments, None
    if arguments["json_model_override_args"] == "{}":
        model = engine.runner.model_config
        plain = plain_model(facts, layout, model.model_path, model.revision, arguments["download_dir"])
    return Namespace(facts, arguments["served_model_name"], SharingTerms.of(facts, layout), None, plain)


def namespace_without_engine(config: Any, settings: Settings, pages: HostPages, part: RankPart) -> Namespace:
    """Returns the namespace of a program that drives the backend itself, and whose model kvpool cannot see.

    Its keys are of format 1, since a page's hash does not tell its tenant.
    """
    layout = stored_layout([part], pages.page_tokens, 1)
    facts = {
        "content": "SGLang's pages by hash",
        "tag": settings.namespace,
        "weights": f"named {settings.weights_id}",
        "model_config": digest([config.model_name, pages.is_mla, pages.widths, pages.packing]),
        "kv_cache_dtype": _name(pages.dtype),
    }
    namespace = Namespace(facts | layout_facts(layout), config.model_name or "")
    return namespace if settings.weights_id else namespace.private("unseen weights")


def _page_facts(engine: SGLangEngine, settings: Settings, pages: HostPages, part: RankPart) -> dict[str, str]:
    backends, device = sorted(set(map(str, attention_backends()))), engine.arguments["device"]
    kind = f"mla-{device}" if pages.is_mla else "gqa"
    shape = f"{kind} {_name(pages.dtype)} {pages.widths[0]}+{pages.widths[1]}"
    wanted = settings.byte_format
    is_plain = wanted == "canonical" or (wanted == "auto" and PLAIN_BACKENDS.issuperset(backends))
    # Where SGLang pads the heads for a TP size, they are not the checkpoint's.
    has_models_heads = pages.is_mla or part.all_heads == engine.runner.model_config.get_total_num_kv_heads()
    if is_plain and has_models_heads and pages.dtype in _FLOATS and not pages.packing:
        return {"byte_format": f"canonical {shape}"}
    page = digest([shape, pages.packing, len(part.heads), part.all_heads])[:16]
    # The backends are no part of the code here, since a comparison may not be able to tell them apart.
    return {"byte_format": f"opaque {device} in blocks of {pages.page_tokens} {page} {' '.join(backends)}"}


def _settings_facts(found: SettingsByEffect) -> dict[str, str]:
    if unknown := found["unknown"]:
        log.warning(
            "kvpool does not know these settings of SGLang, so only engines on which they are equal "
            "share: %s.",
            ", ".join(sorted(unknown)),
        )
    facts = settings_facts(
        settings=found["changes_kv"],
        unknown_settings=unknown,
        simulated=found["simulates"],
        other_weights=found["other_weights"],
    )
    if not found["simulates"]:
        return facts
    log.warning("With %s, kvpool shares this engine's KV with no other.", ", ".join(found["simulates"]))
    return facts | {"private": "simulated output"}


def _weight_facts(
    fact: str, engine: SGLangEngine, runner: Any, settings: Settings, found: SettingsByEffect
) -> dict[str, str]:
    load_format, name = runner.load_config.load_format, runner.model_config.model_path
    if (loader := getattr(load_format, "value", load_format)) == "dummy":
        log.info("The weights are random, so kvpool shares this engine's KV with no other until they change.")
        return {"private": "dummy weights"}
    try:
        if loader not in FILE_LOADERS:
            raise ValueError(f"they come through the {loader} loader")
        if found["other_weights"] or getattr(runner.model, "secondary_weights", None):
            raise ValueError(f"{', '.join(found['other_weights']) or 'the model'} takes some from elsewhere")
        folder = locate(name, runner.model_config.revision, engine.arguments["download_dir"])
        files = checkpoint_files(folder, safetensors=loader != "pt")
        content = content_digest(files) + (" as mistral" if loader == "mistral" else "")
        # A download is newer than the start, and its snapshot never changes.
        if not Path(name).exists() or not engine.changed_since_start(
            folder, [*files, *folder.glob("config.json")]
        ):
            return {fact: content}
    except (OSError, ValueError, KeyError) as error:
        if settings.weights_id:
            return {fact: f"named {settings.weights_id}"}
        log.warning(
            "kvpool cannot read the weights to identify them (%s), so it shares this engine's KV with no "
            "other and not across restarts. To share it, name this exact checkpoint in weights_id.",
            error,
        )
        return {"private": "unreadable weights"}
    log.warning(
        "The files in %s changed while this engine started, so kvpool cannot tell which weights it "
        "loaded and shares this engine's KV with no other. To share it, restart the engine.",
        name,
    )
    return {"private": "changed weights"}


def _architecture(model: Any) -> list[object]:
    described = without_names(model.hf_config.to_dict())
    return [described, depends_on_length(described) and model.context_len]


def _scales(models: Sequence[torch.nn.Module]) -> dict[str, object]:
    """Returns the per-tensor scales of a quantised cache, which do not travel with its pages."""
    return {
        f"{number} {name} {kind}": torch.as_tensor(scale).float().flatten().tolist()
        for number, model in enumerate(models)
        for name, module in model.named_modules()
        for kind in ("k_scale", "v_scale")
        if (scale := getattr(module, kind, None)) is not None
    }


def _class_of(model: torch.nn.Module) -> str:
    return f"{type(model).__module__}.{type(model).__name__}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
