"""Identifies LoRA adapters by their content, whatever their name or path.

A worker identifies each adapter as it loads it. The scheduler identifies the files that a request names, on a
thread of their own, to look the request up before any worker has seen it.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vllm.config import LoadConfig, VllmConfig
from vllm.lora.request import LoRARequest

from kvpool.connector.identity.vllm_settings import sort_settings
from kvpool.connector.identity.weight_files import weight_files
from kvpool.namespace import digest
from kvpool.namespace.weights import content_digest, may_have_embeddings
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import run_in_thread

log = RateLimitedLogger(__name__)

MAX_PATHS = 4096
"""How many paths' digests are remembered."""

_Stamps = list[tuple[int, int]]


@dataclass(frozen=True)
class _Reading:
    """The digest of an adapter's files, and how those looked when they were read."""

    digest: str | None
    watched: list[Path]
    stamps: _Stamps
    may_have_embeddings: bool = True

    @property
    def is_current(self) -> bool:
        return self.digest is not None and _stamps(self.watched) == self.stamps


class LoRAIdentities:
    """The digests of adapters' files, each read again once the files change. One thread calls it."""

    def __init__(self, config: VllmConfig) -> None:
        settings = sort_settings(config).adapter if config.lora_config else {}
        # Until 0.35 vLLM always applies them. A setting that is off counts as one that a release lacks.
        self._applies_embeddings = bool(settings.pop("lora_config.enable_embedding_modules", True))
        self._settings = {name: value for name, value in settings.items() if value}
        self._readings: dict[str, Future[_Reading]] = {}

    def identify(self, request: LoRARequest) -> Future[str | None]:
        """Returns the adapter's identity as its files are now, or None if they cannot be read.

        Only a `stat` of each file happens on the caller's thread.
        """
        path = request.lora_path
        reading = self._readings.pop(path, None)
        if reading is None or (reading.done() and not reading.result().is_current):
            reading = run_in_thread(partial(_read, path), "adapter")
        self._readings[path] = reading
        if len(self._readings) > MAX_PATHS:
            del self._readings[next(iter(self._readings))]
        identity: Future[str | None] = Future()
        reading.add_done_callback(lambda done: identity.set_result(self._identity(request, done.result())))
        return identity

    def identity_if_current(self, request: LoRARequest) -> str | None:
        """Returns the identity that `identify` found, or None if the files have changed since."""
        reading = self._readings.get(request.lora_path)
        if reading is None or not reading.done() or not reading.result().is_current:
            return None
        return self._identity(request, reading.result())

    def _identity(self, request: LoRARequest, reading: _Reading) -> str | None:
        embeds = self._applies_embeddings and reading.may_have_embeddings
        return reading.digest and digest([reading.digest, request.is_3d_lora_weight, embeds, self._settings])


def _read(path: str) -> _Reading:
    """Returns the digest of an adapter's files. It has none if they cannot be read, or change meanwhile."""
    try:
        files = weight_files(path, None, LoadConfig())
        # vLLM reads whichever form of `adapter_model` it finds, whatever other weights lie beside that.
        folder = files[0].parent
        files += [*sorted(set(folder.glob("adapter_model.*")) - set(files)), folder / "adapter_config.json"]
        # The path itself is watched too, for a link that is pointed elsewhere and for files that are added.
        watched = [*files, local] if (local := Path(path).expanduser()).exists() else files
        stamps = _stamps(watched)
        if (found := _Reading(content_digest(files), watched, stamps, may_have_embeddings(files))).is_current:
            return found
    except Exception as error:  # A request names the path, so it may hold anything.
        log.debug("kvpool cannot read an adapter's files: %s", error)
    return _Reading(None, [], [])


def _stamps(paths: list[Path]) -> _Stamps:
    try:
        return [(stat.st_ino, stat.st_ctime_ns) for path in paths for stat in (path.stat(), path.lstat())]
    except OSError:
        return []
