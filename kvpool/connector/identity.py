"""The facts of an engine that decide its KV bytes. vLLM's block hashes cover the request's own."""

import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from kvpool.checkpoint import INDEX, content_digest, indexed_files
from kvpool.config import Settings
from kvpool.connector.geometry import Geometry
from kvpool.connector.messages import SectionFacts
from kvpool.connector.startup import callers, engine_generation
from kvpool.log import Log
from kvpool.namespace import Namespace, digest

log = Log(__name__)

_NOTE = "_kvpool_weights"
_SAFETENSORS = ("*.safetensors",)
_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf")
_BESIDE_WEIGHTS = ("*processor_config.json", "*quant*config.json", "*.py")
_FILE_LOADERS = {
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "runai_streamer",
    "pt",
}
_NOT_THE_MODEL = {
    "_name_or_path",
    "name_or_path",
    "_commit_hash",
    "transformers_version",
    "dtype",
    "torch_dtype",
}
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_hasher_algorithm",
    "video_pruning_rate",
    "video_pruning_method",
)


def note_weights() -> None:
    """Stats the weights of the engine whose configuration is being built, before any worker loads them.

    They are hashed only after the load. The note travels to the scheduler in the configuration, and is
    compared with no clock. A download needs none: its commit is pinned.
    """
    for config in callers(lambda caller: isinstance(caller, VllmConfig)):
        models = [(config.model_config, config.load_config)]
        if speculation := config.speculative_config:
            models.append(
                (speculation.draft_model_config, speculation.draft_load_config or config.load_config)
            )
        for model, load in models:
            if model and _NOTE not in vars(model) and load.load_format in _FILE_LOADERS:
                name = model.model_weights or model.model
                if os.path.exists(name):
                    vars(model)[_NOTE] = {(socket.gethostname(), name): _stamps(name, load)}


def model_namespace(config: VllmConfig, settings: Settings) -> Namespace:
    """The namespace of whatever the model computes, before anything is known of its cache."""
    model, load = config.model_config, config.load_config
    facts = {
        "tag": settings.namespace,
        "vllm": engine_generation(),
        "model_config": digest(_architecture(model)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": f"{model.quantization} {digest(model.quantization_config)}"
        if model.quantization
        else "none",
    }
    if media := model.multimodal_config:
        facts["media_processing"] = digest([getattr(media, name) for name in _MEDIA_SETTINGS])
    return _with_weights(Namespace(facts, str(model.served_model_name)), "weights", model, load, settings)


def engine_namespace(config: VllmConfig, settings: Settings, geometry: Geometry) -> Namespace:
    """The model's namespace, with what the scheduler knows of the cache."""
    cache, base = config.cache_config, model_namespace(config, settings)
    seed = os.environ.get("PYTHONHASHSEED")
    if seed is None and cache.prefix_caching_hash_algo.startswith("xxhash"):
        log.warning(
            "Without PYTHONHASHSEED, xxhash block hashes differ in every process: no other engine will hit."
        )
    facts = {
        **base.facts,
        "kv_cache_dtype": _cache_dtype(config),
        "block_size": " ".join(
            str(n)
            for n in sorted({geometry.hash_tokens, *(g.block_tokens for g in geometry.groups.values())})
        ),
        "chunk_tokens": str(geometry.chunk_tokens),
        "windows": " ".join(str(group.reach or "full") for group in geometry.groups.values()),
        "hash_algorithm": cache.prefix_caching_hash_algo,
        "PYTHONHASHSEED": "unset" if seed is None else digest(seed)[:8],
    }
    speculation = config.speculative_config
    draft = speculation and speculation.draft_model_config
    if not draft or (draft is config.model_config and not geometry.lookahead_tokens):
        return Namespace(facts, base.model)
    drafter = digest([_architecture(draft), draft.quantization, speculation.speculator_options])
    facts["drafter"] = f"{speculation.method} {geometry.lookahead_tokens} {drafter}"
    load = speculation.draft_load_config or config.load_config
    return _with_weights(Namespace(facts, base.model), "drafter_weights", draft, load, settings)


def with_sections(namespace: Namespace, sections: Sequence[SectionFacts], direct: bool) -> Namespace:
    """Adds what only the workers know. Canonical sections read the same at any TP size and in any layout."""
    layout = sorted({(s.parts, s.group, s.layers, s.form) for s in sections})
    forms = "; ".join(sorted({section.form for section in sections})[:8])
    facts = {
        "byte_format": f"direct; {forms}" if direct else forms,
        "pipeline_stages": str(len({section.parts[0][0] for section in sections})),
        "sections": digest(layout),
    }
    return Namespace({**namespace.facts, **facts}, namespace.model)


def weight_files(name: str, revision: str | None, load: LoadConfig) -> list[Path]:
    """The files of a model's or an adapter's weights, and those that say how to read them."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        path = _hub_snapshot(name, revision, load.download_dir)
    for patterns in (_OTHER_WEIGHTS,) if load.load_format == "pt" else (_SAFETENSORS, _OTHER_WEIGHTS):
        if files := {file for pattern in patterns for file in path.glob(pattern)}:
            for index in path.glob(INDEX):
                files.update([index], (file for file in indexed_files(index) if file.exists()))
            return sorted(files.union(*(path.glob(pattern) for pattern in _BESIDE_WEIGHTS)))
    raise FileNotFoundError(f"{path} holds no weights")


def _hub_snapshot(name: str, revision: str | None, cache_dir: str | None) -> Path:
    for file in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "config.json"):
        found = try_to_load_from_cache(name, file, cache_dir=cache_dir, revision=revision)
        if isinstance(found, str):
            return Path(found).parent
    raise FileNotFoundError(f"{name} is neither a directory nor in the hub's cache")


def _with_weights(
    base: Namespace, fact: str, model: ModelConfig, load: LoadConfig, settings: Settings
) -> Namespace:
    if load.load_format == "dummy":
        log.info("The weights are random, so kvpool shares this engine's KV with no other.")
        return base.private("dummy weights")
    name = model.model_weights or model.model
    # The branch may have moved since vLLM resolved it.
    revision = getattr(model.revision, "resolved", model.revision) if name == model.model else model.revision
    try:
        if load.load_format not in _FILE_LOADERS:
            raise ValueError(f"they come through the {load.load_format} loader")
        weights = content_digest(weight_files(name, revision, load))
    except (OSError, ValueError, KeyError) as error:
        if not settings.weights_id:
            log.warning(
                "kvpool cannot read the weights to identify them (%s), so it shares this engine's KV with no "
                "other and not across restarts. To share it, name this exact checkpoint in weights_id.",
                error,
            )
            return base.private("unreadable weights")
        weights = f"named {settings.weights_id}"
    # On another host, the same path may be another copy.
    noted = vars(model).get(_NOTE, {}).get((socket.gethostname(), name))
    if noted is not None and noted != _stamps(name, load):
        log.warning(
            "The files in %s changed while this engine started, so kvpool cannot tell which weights it "
            "loaded and shares this engine's KV with no other. To share it, restart the engine.",
            name,
        )
        return base.private("changed weights")
    return Namespace({**base.facts, fact: weights}, base.model)


def _stamps(name: str, load: LoadConfig) -> list[tuple[str, int, int]]:
    """Without inodes, which some mounts invent, or ctimes, which a `chmod` or a hard link moves."""
    stamps = []
    try:
        for path in weight_files(name, None, load):
            with path.open("rb") as file:  # Opening it makes NFS ask the server.
                stat = os.fstat(file.fileno())
            stamps.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns))
    except (OSError, ValueError, KeyError):
        return []
    return stamps


def _architecture(model: ModelConfig) -> list[Any]:
    described = _without_names(model.hf_config.to_dict())
    # These RoPE variants pick their factors by the length that the engine was started with.
    by_length = any(f"'{kind}'" in str(described) for kind in ("longrope", "su", "dynamic"))
    overrides = [model.disable_sliding_window, model.model_class_overrides, model.code_revision]
    return [described, overrides, by_length and model.max_model_len]


def _without_names(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_names(item) for key, item in value.items() if key not in _NOT_THE_MODEL}


def _cache_dtype(config: VllmConfig) -> str:
    dtype = config.cache_config.cache_dtype
    return str(config.model_config.dtype).removeprefix("torch.") if dtype == "auto" else str(dtype)
