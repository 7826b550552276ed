"""Tells the backend which prompt each of SGLang's calls is about.

SGLang gives a backend only hashes, which show neither the salt nor the adapter's content, and fit no other
chunk size. It does hand a list called `prefix_keys` from the radix tree to the backend untouched. So the
wrappers here put a `TreePrompt` in that list, from which come the same keys as under vLLM. They run on the
scheduler's thread and only copy tokens. The hashing happens on SGLang's storage threads.
"""

import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from kvpool.keys import ChunkKey
from kvpool.sglang.adapters import AdapterIdentities
from kvpool.sglang.engine import SGLangEngine, wrap
from kvpool.sglang.weights import WeightWatch
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext

MEDIA_SALT = "sglang-mm-"
"""The start of the salts that SGLang makes for prompts with media, which hide the request's own."""


@dataclass(eq=False)
class TreePrompt:
    """A prompt from its head, as far as one of SGLang's transfers reaches."""

    namespace: bytes
    """That of the weights when the transfer began."""
    key: RadixKey
    adapter: str
    page_tokens: int
    vocabulary: int
    queued_at: float = field(default_factory=time.time)
    tiers: list[str] = field(default_factory=list)
    """Where a lookup has found each page of the hit."""
    load_seconds: float = 0.0
    _keys: dict[tuple[bytes, int], list[ChunkKey]] = field(default_factory=dict)

    def pages(self, hashes: Sequence[str]) -> range:
        """Returns the numbers of the pages with these hashes of SGLang's, up to the first that is unknown.

        A page is known if its hash follows from plain tokens, the salt and the extra key. So a page with
        media is never pooled, nor one that SGLang tells apart by anything else.
        """
        first = self._numbers.get(hashes[0], 0) if hashes else 0
        known = (self._numbers.get(each) == page for page, each in enumerate(hashes, first))
        return range(first, first + next((n for n, ok in enumerate(known) if not ok), len(hashes)))

    def chunk_keys(self, namespace: bytes, chunk_tokens: int) -> list[ChunkKey]:
        if (namespace, chunk_tokens) not in self._keys:
            context = PromptContext(
                self.key.cache_salt or "", self.adapter, lookahead=int(self.key.is_bigram)
            )
            tokens = np.frombuffer(self._text.token_ids, np.int64)
            self._keys[namespace, chunk_tokens] = ChunkChain(namespace, chunk_tokens, context).extend(tokens)
        return self._keys[namespace, chunk_tokens]

    @property
    def own_keys(self) -> list[ChunkKey]:
        return self.chunk_keys(self.namespace, self.page_tokens)

    @cached_property
    def _text(self) -> RadixKey:
        """The prompt before its first media, for which SGLang puts in ids beyond the vocabulary."""
        key = self.key
        media = np.flatnonzero(np.frombuffer(key.token_ids, np.int64) >= self.vocabulary)
        tokens = key.token_ids[: media[0]] if len(media) else key.token_ids
        return RadixKey(tokens, key.extra_key, key.is_bigram, cache_salt=key.cache_salt)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        whole = self._text.page_aligned(self.page_tokens)
        hashes = get_storage_hash_str(whole, page_size=self.page_tokens) if len(whole) else []
        return {each: page for page, each in enumerate(hashes)}


class PromptTagger:
    """Puts a `TreePrompt` into each of an engine's prefetches and backups that may use the pool."""

    def __init__(
        self,
        engine: SGLangEngine,
        weights: WeightWatch,
        adapters: AdapterIdentities,
        on_prefetch: Callable[[Hashable, TreePrompt], None],
    ) -> None:
        """`on_prefetch` hears of each request's handle and prompt."""
        self._weights, self._adapters, self._on_prefetch = weights, adapters, on_prefetch
        self._core, self._page_tokens = engine.tree.tree_core, engine.controller.page_size
        self._vocabulary = engine.runner.model_config.vocab_size
        wrap(engine.controller, "submit_prefetch", self._submit_prefetch)
        # A backup's tokens are fetched only once it is sure to happen, so until then it carries its node.
        wrap(self._core, "build_storage_backup_spec", self._describe_host_node)
        wrap(self._core, "snapshot_buffer_backup", self._describe_device_node)
        wrap(engine.controller, "write_storage", self._write_storage)

    def _submit_prefetch(
        self,
        submit: Any,
        request: Any,
        key: RadixKey,
        parent: Any,
        _: Any,
        head: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        tokens = array("q", head or ()) + array("q", key.raw_token_ids())
        if tag := self._tag(tokens, key.extra_key, key.cache_salt):
            self._on_prefetch(request, tag[0])
        return submit(request, key, parent, tag, head, *rest, **more)

    def _describe_host_node(self, describe: Callable[[int, bool], Any], node: int, _: bool) -> Any:
        spec = describe(node, False)
        return spec and spec._replace(prefix_keys=[node])

    def _describe_device_node(self, describe: Callable[[int, bool], Any], node: int, _: bool) -> Any:
        snapshot = describe(node, False)
        return snapshot and msgspec.structs.replace(snapshot, prefix_keys=[node])

    def _write_storage(
        self, write: Any, indices: Any, tokens: Any, hashes: Any, nodes: Sequence[int], **more: Any
    ) -> Any:
        tag = self._tag(self._tokens_to(nodes[0]), *self._core.prefetch_anchor_info(nodes[0]))
        return write(indices, tokens, hashes, tag, **more)

    def _tokens_to(self, node: int) -> "array[int]":
        """Returns the tokens from the tree's root to a node's end, or none if a node on the way hides its."""
        core, parts = self._core, list["array[int]"]()
        while not core.is_root(node):
            if on_host := core.build_storage_backup_spec(node, False):
                tokens = on_host.token_ids
            elif on_device := core.snapshot_buffer_backup(node, False):
                tokens = on_device.key.token_ids
            else:
                return array("q")
            # With a drafter that reads ahead, a node also has the first token of the next one.
            parts.append(array("q", tokens[:-1] if parts and core.is_eagle else tokens))
            node = core.get_parent_node_id(node)
        return array("q", b"".join(reversed(parts)))

    def _tag(self, tokens: "array[int]", extra_key: str | None, salt: str | None) -> list[TreePrompt]:
        if (namespace := self._weights.use()) is None or (salt or "").startswith(MEDIA_SALT):
            return []
        key = RadixKey(tokens, extra_key, self._core.is_eagle, cache_salt=salt)
        adapter = self._adapters.identity(extra_key)
        return [TreePrompt(namespace.id, key, adapter, self._page_tokens, self._vocabulary)]
