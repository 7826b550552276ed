"""Identifies LoRA adapters by their content.

SGLang appends an adapter's id to a request's `extra_key`. The id of an adapter that is named at launch
follows from its name and path alone, so it would still match after the files had changed. The scheduler's
thread makes every call here.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kvpool.namespace import digest
from kvpool.namespace.checkpoint import locate
from kvpool.namespace.weights import checkpoint_files, content_digest
from kvpool.sglang.engine import SGLangEngine, wrap


class AdapterIdentities:
    """What each adapter's id stands for. One whose content is not known stands for this engine's alone."""

    def __init__(self, engine: SGLangEngine, settings: Mapping[str, object], nonce: str) -> None:
        """`settings` change the KV of every adapter. `nonce` is the same on all ranks, and on no others."""
        self._settings, self._nonce, self._loads = settings, nonce, 0
        self._by_id: dict[str, str] = {}
        if not engine.arguments["enable_lora"]:
            return
        for name, adapter in engine.runner.lora_manager.lora_refs.items():
            self._note(name, _content(adapter.lora_path, engine.changed_since_start))
        wrap(engine.scheduler.tp_worker, "load_lora_adapter", self._load_files)
        wrap(engine.scheduler.tp_worker, "load_lora_adapter_from_tensors", self._load_tensors)

    def identity(self, extra_key: str | None) -> str:
        """Returns what stands for a request's adapter and its own `extra_key` in kvpool's keys."""
        if extra_key is None:
            return ""
        parts, adapters = [extra_key], []
        for name, content in self._by_id.items():
            if name in parts[-1]:
                parts[-1:] = parts[-1].split(name, 1)
                adapters.append([content, self._settings])
        return digest(["SGLang", parts, adapters])

    def _load_files(self, load: Callable[[Any], Any], request: Any) -> Any:
        """Reads the files before and after SGLang does, so that what it read is known."""
        before, result = _content(request.lora_path), load(request)
        self._note(request.lora_id, before if before == _content(request.lora_path) else None)
        return result

    def _load_tensors(self, load: Callable[[Any], Any], request: Any) -> Any:
        self._note(request.lora_id, None)
        return load(request)

    def _note(self, name: str, content: str | None) -> None:
        # The engine's cache may still have KV from an id's earlier content, which no other engine must get.
        is_known = content is not None and self._by_id.get(name, content) == content
        self._loads += 1
        self._by_id[name] = str(content) if is_known else f"{self._nonce} {self._loads}"


def _content(path: str, changed: Callable[[Path, list[Path]], bool] = lambda *_: False) -> str | None:
    """Returns the digest of an adapter's files, or None if they cannot be read or have `changed`."""
    try:
        folder = locate(path, None, None)
        files = sorted({*checkpoint_files(folder), *folder.glob("*.bin"), *folder.glob("a*.json")})
        found = content_digest(files)
        return None if Path(path).exists() and changed(folder, files) else found
    except (OSError, ValueError, KeyError):
        return None
