"""Identifies LoRA adapters by their content. vLLM's block hashes cover only their name and path.

The scheduler is not told when a worker reads an adapter's files. So the files vouch for the weights in use
only if they have not changed since the engine started. An adapter written later is private to this engine,
and one that changes after its first use here stays out of the pool: either version could be the live one.

Lookup threads call `salt`, which reads the files; the scheduler's thread calls `unchanged`, which only stats.
"""

import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from vllm.config import LoadConfig, VllmConfig
from vllm.lora.request import LoRARequest

from kvpool.checkpoint import content_digest
from kvpool.connector.identity import weight_files
from kvpool.log import Log
from kvpool.namespace import digest

log = Log(__name__)


@dataclass
class _Adapter:
    watched: list[Path]
    stamps: list[tuple[int, int]]
    salt: bytes | None


class Adapters:
    def __init__(self, config: VllmConfig) -> None:
        lora = config.lora_config
        self._settings = lora and [lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora]
        self._started = time.time_ns()
        self._by_path: dict[str, _Adapter] = {}
        self._path_of_id: dict[int, str] = {}
        self._lock = threading.Lock()

    def saw(self, request: LoRARequest) -> None:
        """Notes which path an id stands for now: loading another under it replaces the weights in place."""
        self._path_of_id[request.lora_int_id] = request.lora_path

    def salt(self, request: LoRARequest) -> bytes | None:
        """What to mix into the keys of this adapter's requests, or None if they must not use the pool."""
        with self._lock:
            if request.lora_path not in self._by_path:
                self._by_path[request.lora_path] = self._identify(request.lora_path)
        return self._by_path[request.lora_path].salt if self.unchanged(request) else None

    def unchanged(self, request: LoRARequest) -> bool:
        adapter = self._by_path[request.lora_path]
        if adapter.salt is not None and _stamps(adapter.watched) != adapter.stamps:
            adapter.salt = None
            log.warning(
                "The files of adapter %r have changed, so its requests bypass kvpool until the engine "
                "restarts. Load new weights from a new path to avoid that.",
                request.lora_name,
            )
        return adapter.salt is not None and self._path_of_id.get(request.lora_int_id) == request.lora_path

    def _identify(self, path: str) -> _Adapter:
        try:
            files = weight_files(path, None, LoadConfig())
            files.append(files[0].parent / "adapter_config.json")
            # The path itself is watched too, for a link that is pointed elsewhere.
            watched = [*files, Path(path)] if Path(path).is_symlink() else files
            stamps = _stamps(watched)
            salt = digest([content_digest(files), self._settings]).encode()
        except (OSError, ValueError, KeyError) as error:
            log.warning("kvpool cannot read an adapter's files (%s), so its requests bypass the pool.", error)
            return _Adapter([], [], None)
        if any(changed > self._started for _, changed in stamps):
            log.info(
                "An adapter was written after this engine started, so kvpool shares its KV with no other."
            )
            salt = secrets.token_bytes(16)
        return _Adapter(watched, stamps, salt)


def _stamps(paths: list[Path]) -> list[tuple[int, int]]:
    try:
        return [(stat.st_ino, stat.st_ctime_ns) for path in paths for stat in (path.stat(), path.lstat())]
    except OSError:
        return []
