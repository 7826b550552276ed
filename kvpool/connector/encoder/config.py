"""What the encoder cache needs to know of an engine and its requests."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from vllm.config import VllmConfig

from kvpool.config import Settings
from kvpool.connector import compat
from kvpool.connector.identity.namespace import model_namespace, with_other_weights
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.connector.startup import settings_of
from kvpool.errors import UnsupportedError
from kvpool.namespace import Namespace
from kvpool.store import Role


def encoder_ranks(config: VllmConfig) -> int:
    """Returns how many ranks run the encoder. They are those of the first pipeline stage, and come first."""
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)


def check_supported(config: VllmConfig) -> None:
    compat.check_encoder_connector(config)
    if config.model_config.is_encoder_decoder:
        raise UnsupportedError(
            "vLLM keeps no encoder cache for an encoder-decoder model. Leave out --ec-transfer-config."
        )
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedError(
            "Under external_launcher each rank has its own scheduler, and they would disagree on when an "
            "encoding has arrived. Use the mp or ray executor."
        )


def encoder_namespace(
    config: VllmConfig, settings: Settings, workers: Sequence[KVPoolHandshakeMetadata] | None = None
) -> Namespace:
    """Returns the model's namespace, less where media is decoded: vLLM picks that by the instance's role.

    Given the `workers`' handshakes, it includes the weights that only they know of.
    """
    config = copy(config)
    config.model_config = copy(config.model_config)
    if media := copy(config.model_config.multimodal_config):
        config.model_config.multimodal_config = media
        media.mm_processor_kwargs = {
            k: v for k, v in (media.mm_processor_kwargs or {}).items() if k != "device"
        }
        video = media.media_io_kwargs.get("video", {})
        if "device" in video:
            video = {k: v for k, v in video.items() if k not in ("device", "backend")}
        media.media_io_kwargs = {**media.media_io_kwargs, "video": video}
    namespace = model_namespace(config, settings)
    if workers is not None:
        namespace = with_other_weights(namespace, config, settings, workers)
    return namespace.with_facts(content="encodings")


def worker_role(config: VllmConfig, settings: Settings) -> Role:
    """Returns a rank's role. It lends memory once: through the KV connector, if that has the same store."""
    kv = config.kv_transfer_config
    backends = {each.backend for each in _kv_settings(vars(kv) if kv else {})}
    return Role.TOOL if settings.backend in backends else Role.WORKER


def _kv_settings(connector: Mapping[str, Any]) -> Iterator[Settings]:
    """Yields the settings of our KV connector, which may be a child of a `MultiConnector`."""
    extra = connector.get("kv_connector_extra_config") or {}
    if connector.get("kv_connector") == "KVPoolConnector":
        yield settings_of(extra)
    for child in extra.get("connectors", ()):
        yield from _kv_settings(child)
