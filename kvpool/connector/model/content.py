"""What decides a request's KV beside its tokens and the weights: its adapter and its media, by content."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request

from kvpool.config import Settings
from kvpool.connector.identity.lora import LoRAIdentities
from kvpool.connector.identity.media import MediaNames
from kvpool.connector.model.loaded_model import LoadedModel
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import PriorityThreadPool, completed

log = RateLimitedLogger(__name__)


@dataclass(frozen=True)
class RequestContent:
    """A request's adapter and media items, under names that mean the same on every engine."""

    adapter: str | None
    """Empty if it has none, and None if its adapter cannot be identified."""
    media: Sequence[str | None]
    """By item. None for one that cannot be identified."""
    portable_media: Sequence[str | None] = ()
    """The same for the keys of format 2, where the reader is asked for those."""


class ContentReader:
    """Finds the content of requests. The scheduler's thread calls it, and other threads do the reading."""

    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        model: LoadedModel,
        threads: PriorityThreadPool,
        adapters_matter: bool,
        portable: bool = False,
    ) -> None:
        self._portable = portable
        self._model, self.threads, self._adapters_matter = model, threads, adapters_matter
        self._files = LoRAIdentities(config)
        self.media = MediaNames(config, settings)

    def adapter_of(self, request: Request) -> LoRARequest | None:
        return request.lora_request if self._adapters_matter else None

    def known(self, request: Request) -> RequestContent | None:
        """Returns the request's content if nothing has to be read to know it, else None."""
        names = [self.media.trusted(feature) for feature in request.mm_features]
        if self.adapter_of(request) or None in names:
            return None
        if self._portable and not all(map(self.media.is_read, request.mm_features)):
            return None
        return self._content("", request.mm_features)

    def read(self, request: Request) -> Future[RequestContent]:
        """Reads the request's adapter and media on other threads.

        No thread of the pool waits for an adapter, so a large one delays only its own requests.
        """
        features, adapter = list(request.mm_features), self.adapter_of(request)
        identity: Future[str | None] = self._files.identify(adapter) if adapter else completed("")
        # An adapter whose files have gone since it was loaded is still the one that the workers have.
        otherwise = self._model.adapters.get(adapter.lora_int_id) if adapter else ""
        return self.threads.submit_after(identity, lambda found: self._content(found or otherwise, features))

    def name_in_keys(self, request: Request, index: int, content: RequestContent | None) -> str | None:
        """Returns the name under which a media item goes into keys, or None if that is not known."""
        if not self._portable and (name := self.media.trusted(request.mm_features[index])):
            return name
        names = (content.portable_media if self._portable else content.media) if content else ()
        return names[index] if index < len(names) else None

    def adapter_is_as_read(self, request: Request, content: RequestContent) -> bool:
        """Returns whether the workers will compute this request with the adapter that `content` names."""
        if (adapter := self.adapter_of(request)) is None:
            return True
        if adapter.lora_int_id in self._model.adapters and not adapter.load_inplace:
            expected = self._model.adapters[adapter.lora_int_id]
        else:
            expected = self._files.identity_if_current(adapter)
        if expected is None or expected != content.adapter:
            log.fault(
                "A request bypasses kvpool: the files of its adapter %r cannot be read, or are not what the "
                "engine has loaded.",
                adapter.lora_name,
            )
            return False
        return True

    def _content(self, adapter: str | None, features: Sequence[MultiModalFeatureSpec]) -> RequestContent:
        portable = list(map(self.media.portable, features)) if self._portable else []
        return RequestContent(adapter, list(map(self.media.read, features)), portable)
