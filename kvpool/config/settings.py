"""Every setting of the core. A store's own settings are a section that its plug-in defines."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from kvpool.config.retention import Retention
from kvpool.config.source import SettingsSource, merge
from kvpool.config.values import Count, Name, Seconds, SettingsSection, Size, spell, suggest
from kvpool.errors import ConfigError
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

Deadline = Annotated[Seconds, Field(gt=0)]


def _default_backend() -> str:
    return "mooncake" if os.environ.get("MOONCAKE_CONFIG_PATH") else "local"


class EncoderSettings(SettingsSection):
    """The settings of the encoder cache connector."""

    resident_memory: Size = Field(
        2**30, description="The host memory in which each rank keeps the encodings that it has loaded."
    )
    wait_timeout: Seconds = Field(
        5.0, description="How long an engine waits for an encoder instance to save an encoding."
    )


class DeviceSettings(SettingsSection):
    """The settings of the copies between an accelerator's KV cache and host memory."""

    batch: bool | None = Field(
        None, description="Hand the driver many copies in one call. Unset: true on Ascend, and false on CUDA."
    )
    pin: bool = Field(
        True,
        description="Pin the pool's memory, so that the device copies to it directly. If false, every byte "
        "is copied once more.",
    )
    kernel: bool = Field(
        True,
        description="Reorder bytes on the device with kvpool's own code. If false, torch's indexing does "
        "it, more slowly.",
    )
    keep_free: Size = Field(
        2**29, description="kvpool pins no more memory once the device has less than this free."
    )
    page_table_memory: Size = Field(
        2**28,
        description="kvpool pins no more memory once the page tables for it take this much of a rank's "
        "device.",
    )


class EncryptionSettings(SettingsSection):
    """The settings of the encryption of every store below memory."""

    key_file: str = Field(
        "", description="A file of 32-byte keys in hex or base64, one on each line. The first one encrypts."
    )

    @field_validator("key_file", mode="before")
    @classmethod
    def _absolute(cls, given: object) -> str:
        # An empty path, as from a variable that is not set, must not turn encryption off.
        if not isinstance(given, str | os.PathLike) or not os.fspath(given).strip() or "\0" in str(given):
            raise ValueError("it must be the path of a file")
        return os.path.abspath(os.path.expanduser(given))


def _belongs_in(key: str) -> str:
    """Returns the remedy for a store's key that stands outside its section, as `memory` does."""
    named, _, name = key.rpartition(".")
    for store in plugins.installed("stores"):
        if named in ("", store) and name in plugins.load("stores", store).Settings.model_fields:
            return f"write it in its section, as in `{store}: {{{name}: ...}}`"
    return ""


class Settings(SettingsSection):
    """All of kvpool's settings: those of the core as fields, and each store's through `section`."""

    backend: Annotated[str, Name] = Field(
        default_factory=_default_backend,
        description="The store that the engine talks to. Unset: `mooncake` if `MOONCAKE_CONFIG_PATH` is "
        "set, and otherwise `local`.",
    )
    namespace: str = Field(
        "",
        description="A tag that keeps deployments of the same model apart. Engines share only if their tags "
        "are equal.",
    )
    weights_id: str = Field(
        "",
        description="A name for the exact checkpoint. Engines need one to share if kvpool cannot read the "
        "weights' files.",
    )
    chunk_tokens: Count = Field(
        64,
        description="The tokens in a chunk, rounded up to whole blocks. Unset: 64, or up to 512 for a model "
        "with small KV heads.",
    )
    layerwise: bool = Field(
        False, description="Save and load each layer while the model computes the others."
    )
    byte_format: Annotated[Literal["auto", "canonical", "opaque"], Name] = Field(
        "auto",
        description="`auto`, `canonical` or `opaque`. `auto` is canonical if kvpool knows the attention "
        "backend's byte order.",
    )
    load: bool = Field(
        True, description="Look prompts up and load the hits. If false, the engine only saves."
    )
    save_decode: bool | None = Field(
        None,
        description="Save generated tokens as well as prompts. Unset: only a `kv_both` engine saves them, "
        "with one Mamba state for each answer.",
    )
    window_interval: Count | None = Field(
        None,
        description="A sliding-window hybrid stores its window every so many tokens, besides where prompts "
        "end or part. 1 stores every window. Unset: kvpool chooses by the model.",
    )
    trust_media_uuids: bool = Field(
        True, description="Take two media items with the same `uuid` to be the same, on every engine."
    )
    audit_fraction: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The share of hits that are computed anyway, and compared with the pool's KV.",
    )
    compare_tolerance: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="How far two engines' KV may differ and still match. Unset: it follows the data type's "
        "rounding.",
    )
    decline_slow_hits: bool = Field(
        True, description="Compute a hit in place of loading it when kvpool has measured that to be faster."
    )
    switch_failure_policy: bool = Field(
        True,
        description="Set vLLM's `kv_load_failure_policy` to `recompute`, so that a failed load fails no "
        "request.",
    )
    timeout: Deadline = Field(
        3.0, description="How long a call to the store may make no progress before it fails."
    )
    lookup_timeout: Deadline = Field(
        1.0, description="How long a request's lookup may make no progress before it counts as a miss."
    )
    job_timeout: Deadline = Field(
        30.0, description="How long a load or a save may make no progress before it is given up."
    )
    hold_timeout: Deadline = Field(
        5.0, description="How long a prefetch may wait for room, or make no progress, before it is given up."
    )
    handover_timeout: Seconds = Field(
        5.0, description="How long a decode instance waits for the prefill instance's saves."
    )
    hold_memory: Size = Field(
        2**30,
        description="The host memory that each rank may fill with prefetched hits. With the `local` "
        "backend, vLLM's `fail` policy needs none.",
    )
    staging_memory: Annotated[Size, Field(ge=2**20)] = Field(
        2**28,
        description="The host memory through which each rank reaches a backend other than `local`. Ranks "
        "with the same KV share up to twice as much on top.",
    )
    max_held_fraction: float = Field(
        0.5,
        gt=0,
        le=1,
        description="No save starts while earlier saves hold this share of the engine's blocks.",
    )
    threads: Annotated[Count, Field(le=64)] = Field(
        2,
        description="The threads that each rank has for saves. It has as many for the loads from each tier.",
    )
    max_age: Seconds | None = Field(
        None,
        description="No KV is served or kept for longer than this after it was first written, such as "
        "`30d`. Unset: no limit.",
    )
    encryption: EncryptionSettings = EncryptionSettings.parse({})
    device: DeviceSettings = DeviceSettings.parse({})
    encoder: EncoderSettings = EncoderSettings.parse({})

    _given: dict[str, Any] = PrivateAttr(default_factory=dict)
    _source: SettingsSource = PrivateAttr(default_factory=SettingsSource)
    _sections: dict[str, SettingsSection] = PrivateAttr(default_factory=dict)

    @field_validator("max_age", mode="wrap")
    @classmethod
    def _one_meaning(cls, given: object, parse: Callable[[object], float | None]) -> float | None:
        text = str(given).strip() if isinstance(given, str | int | float) else ""
        if spell(text) in ("never", "none", "off", "false"):
            return None
        if re.fullmatch(r"[\d.]+ ?M", text):
            raise ValueError(f"{text} may be minutes or months; write the unit out")
        if (seconds := parse(given)) is not None and seconds < 1:
            raise ValueError("it must be at least 1s; for no limit, leave it out")
        if text.isdecimal() and int(text) <= 365:
            log.warning_once("max_age: %s is a number of seconds; did you mean %sd?", text, text)
        return seconds

    @property
    def retention(self) -> Retention | None:
        return Retention(self.max_age) if self.max_age else None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Validates settings in the YAML's shape, with the sections of stores."""
        stores = plugins.installed("stores")
        given = {spell(key): value for key, value in given.items()}
        for key in given.keys() - cls.model_fields.keys() - stores.keys():
            remedy = _belongs_in(key) or suggest(key, [*cls.model_fields, *stores])
            raise ConfigError(f"Bad kvpool setting: {key} is not a setting; {remedy}")
        settings = cls.parse({key: value for key, value in given.items() if key not in stores})
        if settings.backend not in stores:
            raise ConfigError(
                f"Bad kvpool setting: backend: {settings.backend!r} is not installed; "
                f"{suggest(settings.backend, stores, others=True)}"
            )
        settings._given, settings._source = given, SettingsSource(inline=merge({}, given))
        in_use = {settings.backend, *settings.tiers_below}
        for name in stores:
            if name in in_use or given.get(name):
                settings.section(name)
        return settings

    @property
    def given(self) -> Mapping[str, Any]:
        """What the user wrote, secrets included: `Settings.of` makes these settings from it again."""
        return self._given

    @property
    def source(self) -> SettingsSource:
        return self._source

    @property
    def why_backend(self) -> str:
        if "backend" in self.model_fields_set:
            return "named in the settings"
        return "MOONCAKE_CONFIG_PATH is set" if self.backend == "mooncake" else "the default"

    @property
    def tiers_below(self) -> tuple[str, ...]:
        """The stores that the settings put below the backend."""
        section: SettingsSection = self.section(self.backend)
        return section.stores_below

    def section(self, store: str) -> Any:
        """Returns the settings of one store, as an instance of its `Settings` model."""
        if store not in self._sections:
            model: type[SettingsSection] = plugins.load("stores", store).Settings
            given = self._given.get(store) or {}
            try:
                self._sections[store] = model.parse(given, store)
            except ConfigError:
                keys = set(map(spell, given)) if isinstance(given, Mapping) else set()
                if misplaced := (keys - model.model_fields.keys()) & Settings.model_fields.keys():
                    key = min(misplaced)
                    raise ConfigError(
                        f"Bad kvpool setting: {store}: {key} is not a setting here; write it at the top level"
                    ) from None
                raise
        return self._sections[store]

    def shown(self) -> dict[str, Any]:
        """Returns the settings in effect, in the YAML's shape, with sizes in bytes and secrets hidden."""
        sections = {name: section.model_dump(mode="json") for name, section in self._sections.items()}
        return self.model_dump(mode="json") | sections
