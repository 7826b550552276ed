"""Names media items by their content, where vLLM's own identifier may stand for other content elsewhere.

With prefix caching and the processor cache both off, vLLM names media by a counter that starts anew in every
process. A client can also name an item itself, with a `uuid`. And vLLM's own hash covers the model's path.
"""

import re
import weakref
from collections.abc import Iterator

import torch
from blake3 import blake3
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec

from kvpool.config import Settings
from kvpool.connector.compat import MediaInspector
from kvpool.connector.identity.vllm_settings import sort_settings
from kvpool.namespace import digest

MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_hasher_algorithm",
    "video_pruning_rate",
    "video_pruning_method",
)
_COUNTED = re.compile(r"renderer\d+-mm-\d+-\w+-\d+")
_CLIENT_TAG = "uuid:"


class MediaNames:
    """Decides under which name each media item goes into keys. Any thread may call it."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        media = config.model_config.multimodal_config
        has_cache = bool(media and media.mm_processor_cache_gb)
        self.inspector = MediaInspector(config)
        self._trusts_clients = settings.trust_media_uuids
        self._counts_items = not has_cache and not config.cache_config.enable_prefix_caching
        # With a cache in shared memory, a request carries only the address of its item.
        self._sees_content = not (has_cache and media.mm_processor_cache_type == "shm")
        values = [getattr(media, name) for name in MEDIA_SETTINGS if media and name != "mm_hasher_algorithm"]
        self._settings = digest([values, sort_settings(config).changes_media]) if media else ""
        self._digests: dict[int, str] = {}
        """By the `id` of an item's data, while that lives. vLLM's processor cache reuses the object."""

    def trusted(self, feature: MultiModalFeatureSpec) -> str | None:
        """Returns vLLM's name for the item if it stands for the same content on every engine, else None."""
        name: str = feature.mm_hash or feature.identifier  # The identifier may add an adapter's name.
        # vLLM hashes a uuid or a count together with any processor arguments, which hides what it was.
        if not self._trusts_clients or _COUNTED.search(name):
            return None
        return None if self._counts_items and not name.startswith(_CLIENT_TAG) else name

    def read(self, feature: MultiModalFeatureSpec) -> str | None:
        """Returns a name that stands for the item's content, or None if the request does not carry that."""
        return self.trusted(feature) or self._digest(feature)

    def is_read(self, feature: MultiModalFeatureSpec) -> bool:
        """Returns whether `portable` would answer at once."""
        return id(feature.data) in self._digests or str(self.trusted(feature)).startswith(_CLIENT_TAG)

    def portable(self, feature: MultiModalFeatureSpec) -> str | None:
        """Returns the item's name in format 2, which covers the media settings and, if it can, no path."""
        name = self.trusted(feature)
        if not (name and name.startswith(_CLIENT_TAG)):
            name = self._digest(feature) or name
        return name and f"{self._settings} {name}"

    def _digest(self, feature: MultiModalFeatureSpec) -> str | None:
        if (name := self._digests.get(id(feature.data))) is None and (name := self._hash(feature)):
            self._digests[id(feature.data)] = name
            weakref.finalize(feature.data, self._digests.pop, id(feature.data), None)
        return name

    def _hash(self, feature: MultiModalFeatureSpec) -> str | None:
        fields = {name: field.data for name, field in sorted((feature.data or {}).items())}
        if not (self._sees_content and fields) or self.inspector.is_metadata_only(feature):
            return None
        if any(value is None for value in fields.values()):
            return None
        state, place = blake3(), feature.mm_position
        try:
            for piece in _serialise([feature.modality, place.length, place.is_embed, list(fields.items())]):
                state.update(piece)
        except (TypeError, RuntimeError):  # Not a value that has plain bytes.
            return None
        return f"kvpool:{state.hexdigest()}"


def _serialise(value: object) -> Iterator[bytes | memoryview]:
    """Yields bytes from which the value could be read back, so that different values never give the same."""
    if isinstance(value, torch.Tensor):
        yield f"tensor {value.dtype} {list(value.shape)};".encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, list | tuple):
        yield f"list {len(value)};".encode()
        for item in value:
            yield from _serialise(item)
    elif isinstance(value, str | int | float | None):
        yield f"{value!a};".encode()
    else:
        raise TypeError(f"A media item holds a {type(value).__name__}.")
