"""The `mooncake` section. Its keys override Mooncake's variables, which override `mooncake.json`."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from kvpool.backend import PathText, Url
from kvpool.config import Count, Name, Seconds, SettingsSection, Size
from kvpool.config.migration import read_json_settings
from kvpool.config.values import spell
from kvpool.utils.log import RateLimitedLogger
from kvpool_backends.mooncake.address import endpoints

FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"
VARIABLES = {
    "MOONCAKE_MASTER": "master_server_address",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "global_segment_size",
    "MOONCAKE_PREFERRED_SEGMENT": "preferred_segment",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "local_hostname",
}

_NO_PREFETCH = "objects on SSD are read when they are loaded."
NO_EFFECT = {
    "local_buffer_size": "`staging_memory` takes its place.",
    "enable_offload": "reads from a storage node's SSD need no switch.",
    "enable_ssd_prefetch": _NO_PREFETCH,
    "ssd_prefetch_cooldown_sec": _NO_PREFETCH,
    "ssd_prefetch_dedup_ttl_sec": _NO_PREFETCH,
    "use_ascend_direct": "`protocol: ascend` chooses that transport.",
}
"""The keys of a `mooncake.json` that are accepted and ignored, each with the reason."""

log = RateLimitedLogger(__name__)


def _ignored(key: str, default: Any) -> Any:
    return Field(default, description=f"No effect: {NO_EFFECT[key]}")


class MooncakeSettings(SettingsSection):
    """The settings of the mooncake store."""

    master_server_address: Url = Field(
        "", description="The master, as `host:port` or `etcd://...`. Required. Variable: `MOONCAKE_MASTER`."
    )
    master_metrics_port: Annotated[Count, Field(le=65535)] | None = Field(
        None,
        description="Where the master reports the cluster's figures. "
        "Unset: 9003 for a master on port 50051, else the port after the master's.",
    )
    metadata_server: Url = Field("P2PHANDSHAKE", description="The cluster's metadata service.")
    protocol: Annotated[str, Name] = Field(
        "tcp", description="`tcp`, `rdma`, `efa`, `ascend`, or another that Mooncake knows."
    )
    device_name: str = Field("", description="RDMA devices, with commas between. Empty: Mooncake chooses.")
    device_name_per_gpu: tuple[str, ...] = Field((), description="A `device_name` for each physical GPU.")
    global_segment_size: Size = Field(
        0, description="Memory that each rank lends to the cluster. Variable: `MOONCAKE_GLOBAL_SEGMENT_SIZE`."
    )
    mode: Annotated[Literal["embedded", "standalone-store"], Name] | None = Field(
        None, description="`standalone-store` requires `global_segment_size: 0`."
    )
    local_hostname: str = Field(
        "", description="This machine's address. Unset: the one that faces the master."
    )
    transfer: Annotated[Literal["staged", "direct"], Name] = Field(
        "staged", description="`direct` hands the KV cache's addresses to Mooncake, and has no checksums."
    )
    replica_num: Count = Field(1, description="Copies of each object, as far as there are segments for them.")
    preferred_segment: bool | str = Field(
        False,
        union_mode="left_to_right",
        description="The segment to write to first: its name, or `true` for this rank's own.",
    )
    prefer_alloc_in_same_node: bool | None = Field(
        None,
        description="Mooncake's placement option of that name. It needs `replica_num: 1`. "
        "Unset: only with the `ascend` protocol and one copy.",
    )
    tenant_id: str = Field("default", description="The tenant, on a master with `--enable_multi_tenants`.")
    enable_ssd_offload: bool = Field(False, description="Let the lent memory spill to `ssd_offload_path`.")
    ssd_offload_path: PathText = Field("", description="An absolute path. Each rank uses a directory in it.")

    local_buffer_size: Size = _ignored("local_buffer_size", 0)
    enable_offload: bool = _ignored("enable_offload", False)
    enable_ssd_prefetch: bool = _ignored("enable_ssd_prefetch", False)
    ssd_prefetch_cooldown_sec: Seconds = _ignored("ssd_prefetch_cooldown_sec", 0)
    ssd_prefetch_dedup_ttl_sec: Seconds = _ignored("ssd_prefetch_dedup_ttl_sec", 0)
    use_ascend_direct: bool = _ignored("use_ascend_direct", False)

    @model_validator(mode="wrap")
    @classmethod
    def _over_file_and_variables(cls, given: Any, validate: Any) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        given = {spell(key): value for key, value in given.items() if value is not None}
        variables = {key: os.environ[name] for name, key in VARIABLES.items() if name in os.environ}
        # A variable that is exported empty is unset, except that an empty size is an error everywhere.
        variables = {key: text for key, text in variables.items() if text or key == "global_segment_size"}
        merged = read_json_settings(FILE_VARIABLE, cls.model_fields) | variables | given
        return validate((_file_defaults(merged) if os.environ.get(FILE_VARIABLE) else {}) | merged)

    @field_validator("master_server_address", "metadata_server", "device_name", "local_hostname", "tenant_id")
    @classmethod
    def _trimmed_or_default(cls, text: str, field: Any) -> Any:
        return text.strip() or cls.model_fields[field.field_name].default

    @field_validator("master_server_address")
    @classmethod
    def _master_with_port(cls, address: str) -> str:
        if not address:
            return address
        (host, port), *others = endpoints(address)
        if others and "://" not in address:
            raise ValueError("name one master, or for several their coordinator, as in etcd://host:2379")
        return address if "://" in address else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @field_validator("protocol")
    @classmethod
    def _one_word(cls, name: str) -> str:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ValueError(f"{name!r} is not a protocol; write tcp, rdma, efa, ascend or the like")
        return name

    @field_validator("metadata_server")
    @classmethod
    def _handshake_in_capitals(cls, name: str) -> str:
        return name.upper() if name.upper() == "P2PHANDSHAKE" else name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mode == "standalone-store" and self.global_segment_size:
            raise ValueError("mode standalone-store lends no memory, so global_segment_size must be 0")
        if self.device_name and self.device_name_per_gpu:
            raise ValueError("set device_name or device_name_per_gpu, not both")
        if self.prefer_alloc_in_same_node and self.replica_num > 1:
            raise ValueError(
                "Mooncake stores nothing with both prefer_alloc_in_same_node and a replica_num above 1; "
                "leave one out"
            )
        if self.enable_ssd_offload and not os.path.isabs(self.ssd_offload_path):
            raise ValueError("enable_ssd_offload needs an absolute path in ssd_offload_path")
        for key, reason in NO_EFFECT.items():
            if getattr(self, key):
                log.warning_once(f"mooncake.{key} has no effect: {reason}")
        return self


def _file_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what vLLM and vllm-ascend assume for keys that a `mooncake.json` leaves out."""
    protocol = spell(given.get("protocol") or ("ascend" if find_spec("vllm_ascend") else "rdma"))
    standalone = spell(given.get("mode")) == "standalone_store"
    lent = 0 if standalone else 2**30 if protocol == "ascend" else 2**32
    return {"protocol": protocol, "global_segment_size": lent}
