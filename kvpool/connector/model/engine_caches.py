"""Remembers what vLLM's own prefix cache and encoder cache were filled with.

vLLM keeps entries under names that leave out the weights, an adapter's content and the content behind a
`uuid`. After one of those changes, it goes on using the old entries until someone resets its caches. That is
the user's choice for this engine, but whatever is computed from such entries must not reach other engines.

Everything runs on the scheduler's thread.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from cachetools import LRUCache
from vllm.v1.request import Request

from kvpool.connector import compat
from kvpool.connector.model.content import ContentReader, RequestContent
from kvpool.connector.model.loaded_model import LoadedModel

MAX_NAMES = 2**17
"""More than either cache can hold. The name that was used longest ago is forgotten first."""
_MIXED = object()
_WEIGHTS = "weights"


class _Sources:
    """By name, the one source of everything that a cache has been given under that name."""

    def __init__(self) -> None:
        self._by_name: LRUCache[Hashable, object] = LRUCache(MAX_NAMES)

    def record(self, name: Hashable, source: object) -> None:
        """A source of None is unknown, and so differs from every other."""
        is_same = source is not None and self._by_name.get(name, source) == source
        self._by_name[name] = source if is_same else _MIXED

    def is_mixed(self, name: Hashable) -> bool:
        return self._by_name.get(name) is _MIXED


class EngineCaches:
    """Tells whether what a request takes from vLLM's caches is what its keys say."""

    def __init__(self, model: LoadedModel, reader: ContentReader) -> None:
        self._model, self._reader = model, reader
        self._owes_weights = False
        self.forget_prefixes()
        self.forget_encodings()

    def forget_prefixes(self) -> None:
        self._prefixes = _Sources()
        self._names_of_adapter: dict[int, set[Hashable]] = defaultdict(set)

    def forget_encodings(self) -> None:
        self._encodings = _Sources()

    def record(
        self, request: Request, content: RequestContent | None, items: Iterable[int] | None = None
    ) -> None:
        """Notes that the request is being computed with the present model.

        `content` is None if it is unknown. `items` are the numbers of the media items concerned, if not all
        are.
        """
        if self._model.weights_in_doubt:  # A request that may not load does not wait for the check.
            self._owes_weights = True
        else:
            self._record_weights()
        weights, adapter = self._model.namespace.id, self._reader.adapter_of(request)
        identity: str | None = ""
        if adapter:
            name = compat.adapter_name_in_hashes(adapter.lora_name, adapter.lora_path)
            self._names_of_adapter[adapter.lora_int_id].add(name)
            identity = content.adapter if content else None
            if adapter.lora_int_id in self._model.adapters and not adapter.load_inplace:
                identity = self._model.adapters[adapter.lora_int_id]
                self._prefixes.record(name, identity)
            elif identity:  # If it is unknown, the workers will tell when they load it.
                self._prefixes.record(name, identity)
        for index in range(len(request.mm_features)) if items is None else items:
            feature = request.mm_features[index]
            item = self._reader.name_in_keys(request, index, content)
            self._prefixes.record(("media", feature.identifier), item)
            # The identifier has a prefix only where the adapter takes part in the encoding.
            tower = "" if feature.identifier == (feature.mm_hash or feature.identifier) else identity
            self._encodings.record(
                feature.identifier, None if None in (item, tower) else (weights, item, tower)
            )
            if not self.encoding_is_sound(feature.identifier):
                # The KV that is built on a stale encoding outlasts a reset of the encoder cache.
                self._prefixes.record(("media", feature.identifier), None)

    def on_weights_checked(self, have_changed: bool) -> None:
        """Notes which weights have computed what was recorded while they were in doubt."""
        if have_changed or self._owes_weights:
            self._owes_weights = False
            self._record_weights()

    def record_adapter(self, adapter_id: int, identity: str | None) -> None:
        """Notes that the workers have loaded this adapter, under every name that has had its id."""
        for name in self._names_of_adapter.get(adapter_id, ()):
            self._prefixes.record(name, identity)

    def record_failed_step(self) -> None:
        self._prefixes.record(_WEIGHTS, None)

    def _record_weights(self) -> None:
        self._prefixes.record(_WEIGHTS, self._model.namespace.id)

    def prefix_is_sound(self, request: Request) -> bool:
        """Returns whether any hit of this recorded request in vLLM's prefix cache is what its keys say."""
        names: list[Hashable] = [_WEIGHTS, *(("media", each.identifier) for each in request.mm_features)]
        if adapter := self._reader.adapter_of(request):
            names.append(compat.adapter_name_in_hashes(adapter.lora_name, adapter.lora_path))
        return not any(map(self._prefixes.is_mixed, names))

    def encoding_is_sound(self, identifier: str) -> bool:
        """Returns whether vLLM's encoder cache can only have the right encoding for this recorded item."""
        return not self._encodings.is_mixed(identifier)
