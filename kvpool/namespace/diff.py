"""Explains which facts keep two namespaces apart, and what a user can do about each."""

from collections.abc import Mapping
from dataclasses import dataclass

REMEDIES = {
    "private": "An engine shares nothing while its weights are random or unreadable, or its expert routing "
    "is simulated. Restart it on a checkpoint's files, or name the checkpoint in weights_id.",
    "tag": "Give both the same namespace in the kvpool settings.",
    "engine": "vLLM and SGLang share only an unquantised checkpoint without sliding windows, with canonical "
    "pages, no override of its config, no drafter and no setting that changes KV.",
    "vllm": "Run the same release of vLLM.",
    "sglang": "Run the same release of SGLang.",
    "weights": "Load the same checkpoint in the same --load-format: the files' content differs, whatever "
    "their names. Engines with updated weights share if they took the same update, at the same parallel "
    "sizes.",
    "other_weights": "Load the same weights from the sub-folders and repositories that the model names.",
    "model_class": "Pass the same --model-impl, and install the same model plug-ins.",
    "settings": "Give the named settings and variables the same values. They change the KV.",
    "unknown_settings": "Give the named settings the same values, or upgrade kvpool to one that knows them.",
    "simulated": "Turn off the named setting, with which the model's output is meaningless.",
    "model_config": "Use the same config.json and --hf-overrides. Dynamic RoPE also needs the same "
    "--max-model-len.",
    "dtype": "Pass the same --dtype.",
    "quantization": "Pass the same --quantization, on the same quantised checkpoint.",
    "media_processing": "Pass the same --mm-processor-kwargs, --media-io-kwargs and other media flags.",
    "kv_cache_dtype": "Pass the same --kv-cache-dtype.",
    "block_size": "Pass the same --block-size. Ascend always uses 128.",
    "chunk_tokens": "Set the same chunk_tokens. It is rounded up to whole blocks.",
    "windows": "Pass the same --disable-sliding-window and --disable-hybrid-kv-cache-manager.",
    "hash_algorithm": "Pass the same --prefix-caching-hash-algo.",
    "PYTHONHASHSEED": "Export the same PYTHONHASHSEED to both engines. It is shown as a digest.",
    "drafter": "Pass the same --speculative-config.",
    "drafter_weights": "Load the same draft checkpoint.",
    "drafter_class": "Pass the same --model-impl, and install the same model plug-ins.",
    "byte_format": "Opaque pages are shared only on the same device type, with the same block size, parallel "
    "sizes and shape of a page. Match those, and byte_format and mooncake.transfer.",
    "layers": "Use the same KV scales and, where pages are opaque, the same parallel sizes.",
    "device": "Run on the same type of device.",
    "model_code": "Run the same code for the model's attention, with the same patches.",
    "kernels": "Use the same attention backend, cache layout and generation of device.",
    "pipeline_stages": "Pass the same --pipeline-parallel-size.",
    "sections": "Use the same split of layers over pipeline stages, and the same KV scales.",
}

_SHAPE = ("engine", "model_config", "dtype", "kv_cache_dtype", "block_size", "windows", "drafter")
_FOLLOWS = {
    "model_config": ("engine",),
    "drafter_weights": ("drafter",),
    "windows": ("model_config", "drafter"),
    "layers": (*_SHAPE, "byte_format"),
    "model_code": ("vllm", "sglang", "device", "model_class", "drafter_class"),
    "sections": (*_SHAPE, "chunk_tokens", "byte_format", "pipeline_stages"),
}
"""Facts that change with others, and are worth naming only when those are equal."""


@dataclass(frozen=True)
class FactDifference:
    """One fact that differs between two namespaces, with both values and the remedy."""

    fact: str
    ours: str
    theirs: str
    remedy: str


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[FactDifference]:
    """Returns the facts that differ, except those that differ only because another one does."""
    unequal = {name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)}
    effects = {name for name, causes in _FOLLOWS.items() if unequal.intersection(causes)}
    if all(facts.get("kv_cache_dtype") == facts.get("dtype") for facts in (ours, theirs)):
        effects.add("kv_cache_dtype")
    if unequal.intersection(_SHAPE) and _byte_format_family(ours) == _byte_format_family(theirs):
        effects.add("byte_format")
    if "private" in unequal and not ("weights" in ours and "weights" in theirs):
        effects.add("weights")
    return [
        FactDifference(
            name,
            ours.get(name) or "unset",
            theirs.get(name) or "unset",
            REMEDIES.get(name, "Make it the same on both."),
        )
        for name in [*REMEDIES, *sorted(unequal - REMEDIES.keys())]
        if name in unequal - effects
    ]


def _byte_format_family(facts: Mapping[str, str]) -> list[str]:
    """Returns the words of the `byte_format` fact that do not follow from the shape of a page.

    They are `canonical ATTENTION`, or `opaque DEVICE` with the block size or in format 1 the backend. They
    are read from the text, because a record holds nothing else about another engine's pages.
    """
    words = facts.get("byte_format", "").split()
    return words[: 2 if words[:1] == ["canonical"] else 6 if "blocks" in words else 3]
