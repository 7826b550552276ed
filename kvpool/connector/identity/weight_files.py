"""Finds the files that an engine loads its weights from, and notices if they change while it starts."""

import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from kvpool.connector import compat
from kvpool.connector.metadata import WeightSource
from kvpool.namespace.checkpoint import locate
from kvpool.namespace.weights import checkpoint_files, files_matching
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

FILE_LOADERS = {
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "runai_streamer",
    "pt",
}
"""The load formats that read a checkpoint's files as they are."""

_NOTE = "_kvpool_weights"
_TRAINER_STATE = {"training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"}


def weight_sources(model: torch.nn.Module) -> list[WeightSource]:
    """Returns the other sources that a loaded model names, such as Ultravox's language model."""
    sources = [
        WeightSource(
            each.model_or_path, each.revision, each.subfolder, tuple(each.allow_patterns_overrides or ())
        )
        for each in getattr(model, "secondary_weights", ())
    ]
    if patterns := getattr(model, "allow_patterns_overrides", None):
        sources.append(WeightSource(None, None, None, tuple(patterns)))
    return sources


def checkpoint_of(model: ModelConfig) -> tuple[str, str | None]:
    """Returns the path or hub id of a model's weights, and their revision."""
    name = model.model_weights or model.model
    # The branch may have moved since vLLM resolved it.
    return name, getattr(
        model.revision, "resolved", model.revision
    ) if name == model.model else model.revision


def weight_files(name: str, revision: str | None, load: LoadConfig) -> list[Path]:
    """Returns the files of a model's or an adapter's weights, and those that say how to read them."""
    return checkpoint_files(locate(name, revision, load.download_dir), safetensors=load.load_format != "pt")


def source_files(source: WeightSource, model: ModelConfig, load: LoadConfig) -> list[Path]:
    """Returns the files of one of a model's other sources."""
    own = source.model in (None, model.model)
    name, revision = checkpoint_of(model) if own else (str(source.model), source.revision)
    folder = locate(name, revision, load.download_dir) / (source.subfolder or "")
    if not source.patterns:
        return weight_files(str(folder), None, load)
    if not (files := files_matching(folder, source.patterns)):
        raise FileNotFoundError(f"{folder} holds no {' or '.join(source.patterns)}")
    return sorted(files)


def format_read(files: Iterable[Path], load: LoadConfig) -> str | None:
    """Returns the format that the loader reads where the files hold weights in two, and otherwise None."""
    names = {file.name for file in files} - _TRAINER_STATE
    safetensors = {name.startswith("consolidated") for name in names if name.endswith(".safetensors")}
    if len(safetensors) == 2:
        return "mistral" if load.load_format in ("auto", "mistral") else "hf"
    if {".bin", ".pt"} <= {Path(name).suffix for name in names}:
        return "pt" if load.load_format == "pt" else "bin"
    return None


def note_weights() -> None:
    """Stats the weights of the engine whose configuration is being built, before any worker loads them.

    They are hashed only after the load. The note travels to the scheduler in the configuration, and is
    compared with no clock. A download needs none: its commit is pinned.
    """
    for config in compat.configs_being_built():
        models = [(config.model_config, config.load_config)]
        if speculation := config.speculative_config:
            models.append(
                (speculation.draft_model_config, speculation.draft_load_config or config.load_config)
            )
        for model, load in models:
            if model and _NOTE not in vars(model) and load.load_format in FILE_LOADERS:
                name = model.model_weights or model.model
                if os.path.exists(name):
                    vars(model)[_NOTE] = {(socket.gethostname(), name): _stamps(name, load)}


def changed_during_start(config: VllmConfig, model: ModelConfig, load: LoadConfig) -> bool:
    """Returns whether a model's files may have changed since the engine's configuration was built."""
    name = model.model_weights or model.model
    if not os.path.exists(name):
        return False
    # On another host, the same path may be another copy.
    if (noted := vars(model).get(_NOTE, {}).get((socket.gethostname(), name))) is not None:
        return bool(noted != _stamps(name, load))
    log.info("kvpool has not seen the weights' files before the load, so it goes by when they last changed.")
    times = [modified for _, _, modified in _stamps(name, load)]
    times += [path.lstat().st_mtime_ns for path in (Path(name), *Path(name).glob("*")) if path.is_symlink()]
    # A time that has not come yet only shows that the file server's clock is ahead.
    return any(compat.time_built_ns(config) < modified <= time.time_ns() for modified in times)


def _stamps(name: str, load: LoadConfig) -> list[tuple[str, int, int]]:
    """Returns each file's path, size and time. Some mounts invent inodes, and a `chmod` moves the ctime."""
    stamps = []
    try:
        for path in weight_files(name, None, load):
            with path.open("rb") as file:  # Opening it makes NFS ask the server.
                stat = os.fstat(file.fileno())
            stamps.append((str(path.resolve()), stat.st_size, stat.st_mtime_ns))
    except (OSError, ValueError, KeyError):
        return []
    return stamps
