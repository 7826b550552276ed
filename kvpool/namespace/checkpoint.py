"""What every engine must know of a checkpoint: where it lies, and what its config says of the KV."""

import json
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kvpool.namespace.namespace import digest, family_facts
from kvpool.sharing.stored_layout import StoredLayout

_IN_A_SNAPSHOT = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "config.json")
_NOT_THE_MODEL = {
    "_name_or_path",
    "name_or_path",
    "_commit_hash",
    "transformers_version",
    "dtype",
    "torch_dtype",
}
_ALIKE_IN_ALL_ENGINES = ("tag", "weights", "dtype", "quantization", "kv_cache_dtype")
_IN_AN_ENGINES_WORDS = ("engine", "model_config", "byte_format", "layers")


def locate(name: str, revision: str | None, download_dir: str | None) -> Path:
    """Returns a path as it is, or the snapshot of a hub id in the local cache."""
    if (path := Path(name).expanduser()).exists():
        return path
    for file in _IN_A_SNAPSHOT:
        found = try_to_load_from_cache(name, file, cache_dir=download_dir, revision=revision)
        if isinstance(found, str):
            return Path(found).parent
    raise FileNotFoundError(f"{name} is neither a directory nor in the hub's cache")


def without_names(config: object) -> object:
    """Returns a model's config less what only says where it came from."""
    if not isinstance(config, Mapping):
        return config
    return {key: without_names(item) for key, item in config.items() if key not in _NOT_THE_MODEL}


def depends_on_length(config: object) -> bool:
    """Returns whether a model's RoPE picks its factors by the length that the engine was started with."""
    return any(f"'{kind}'" in str(config) for kind in ("longrope", "su", "dynamic"))


def plain_model(
    facts: Mapping[str, str], layout: StoredLayout, name: str, revision: str | None, download_dir: str | None
) -> str | None:
    """Returns a digest on which vLLM and SGLang agree if both run a checkpoint just as its files say.

    Their families never agree, since each engine fills in a config with defaults of its own. It is None if
    any fact says more than the files do. The caller vouches that nothing overrides `config.json`.
    """
    if family_facts(facts).keys() - {*_ALIKE_IN_ALL_ENGINES, *_IN_AN_ENGINES_WORDS}:
        return None
    # The first words of a byte format are `canonical`, the kind of attention, and the type.
    formats = {tuple(each.split()[:3]) for each in facts["byte_format"].split("; ")}
    if facts["quantization"] != "none" or any(each[0] != "canonical" for each in formats):
        return None
    try:
        file = locate(name, revision, download_dir) / "config.json"
        config = without_names(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
    if depends_on_length(config) or any(section.window for section in layout.sections):
        return None
    return digest([[facts[each] for each in _ALIKE_IN_ALL_ENGINES], formats, config])
