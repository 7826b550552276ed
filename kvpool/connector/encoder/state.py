"""A request's media items, by identifier, as the scheduler's side follows them."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request

from kvpool.connector.compat import MediaInspector
from kvpool.connector.encoder.lifecycle import EncodingClaim
from kvpool.connector.model.content import RequestContent
from kvpool.connector.request_options import RequestOptions
from kvpool.utils.threads import result_so_far


@dataclass(eq=False)
class MediaItem:
    """All places in one request that have the same identifier. vLLM keeps one encoding for them."""

    identifier: str
    modality: str
    rows: int
    last: int = 0
    """The index of its last place."""
    shareable: bool = True
    can_encode: bool = True
    pooled: bool = False
    """This request has loaded it from the pool, or offered it."""
    retried: bool = False


@dataclass(eq=False)
class EncoderRequestState:
    """What the encoder connector's scheduler remembers of one request."""

    request: Request
    content_future: Future[RequestContent]
    options: RequestOptions
    reading_deadline: float
    """When the request stops waiting for its adapter and media to be read."""
    places: list[MediaItem] = field(default_factory=list)
    """By index in the request's `mm_features`."""
    items: dict[str, MediaItem] = field(default_factory=dict)
    claims: dict[MediaItem, EncodingClaim] = field(default_factory=dict)
    """One that has ended stays, so that the request does not wait for it twice."""
    last_step: int = -2
    """The latest step for which vLLM has considered it."""

    @property
    def content(self) -> RequestContent | None:
        """The request's content. It is None while another thread reads the adapter or the media."""
        return result_so_far(self.content_future)

    def may_save(self, item: MediaItem) -> bool:
        """Returns whether the item lies within the tokens that the request lets the pool keep."""
        limit, place = self.options.save_limit, self.request.mm_features[self.places.index(item)].mm_position
        return limit is None or place.offset + place.length <= limit

    def catch_up(self, inspector: MediaInspector) -> None:
        """Adds the items that are new since the last call. A streaming session gains some as it goes."""
        for feature in self.request.mm_features[len(self.places) :]:
            kind = feature.modality, feature.mm_position.get_num_embeds()
            item = self.items.setdefault(feature.identifier, MediaItem(feature.identifier, *kind))
            item.last = len(self.places)
            # vLLM asks by identifier alone, so one that a client gave to unlike items has no right answer.
            item.shareable &= kind == (item.modality, item.rows) and _is_encoded(feature, inspector)
            item.can_encode &= inspector.has_encoder_input(feature)
            self.places.append(item)


def _is_encoded(feature: MultiModalFeatureSpec, inspector: MediaInspector) -> bool:
    """Returns False for an item that brings its own embeddings or has none, as nothing can be shared."""
    given = feature.modality == "prompt_embeds" or any(
        name.endswith("_embeds") and value.data is not None for name, value in (feature.data or {}).items()
    )
    return (inspector.is_metadata_only(feature) or not given) and feature.mm_position.get_num_embeds() > 0
