"""The `yuanrong` section. Its keys override those of the file in `YR_CONFIG_PATH`."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from kvpool.config import SettingsSection
from kvpool.config.migration import read_json_settings
from kvpool.config.values import spell
from kvpool.utils.log import RateLimitedLogger

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.IGNORECASE | re.ASCII)

_HOST_PATH = "objects pass through host memory."
_TIMEOUT = "`timeout` takes its place."
NO_EFFECT = {
    "enable_remote_h2d": _HOST_PATH,
    "remote_h2d_transport_backend": _HOST_PATH,
    "enable_fabric_mem": _HOST_PATH,
    "enable_dev_mem_pregister": _HOST_PATH,
    "use_layerwise": "`layerwise`, or `use_layerwise` in the connector's extra config, turns that on.",
    "connect_timeout_ms": _TIMEOUT,
    "request_timeout_ms": _TIMEOUT,
    "get_sub_timeout_ms": "a load never waits for an object that is not there.",
}
"""The keys of vllm-ascend's file that are accepted and ignored, each with the reason."""

log = RateLimitedLogger(__name__)


def _ignored(key: str, default: Any) -> Any:
    return Field(default, description=f"No effect: {NO_EFFECT[key]}")


class YuanrongSettings(SettingsSection):
    """The settings of the yuanrong store."""

    worker_addr: str = Field(
        "",
        description="This machine's worker, as `host:port`. Required, unless `YR_CONFIG_PATH` gives it.",
    )

    enable_remote_h2d: bool = _ignored("enable_remote_h2d", False)
    remote_h2d_transport_backend: str = _ignored("remote_h2d_transport_backend", "HIXL")
    enable_fabric_mem: bool = _ignored("enable_fabric_mem", False)
    enable_dev_mem_pregister: bool = _ignored("enable_dev_mem_pregister", False)
    use_layerwise: bool = _ignored("use_layerwise", False)
    connect_timeout_ms: int = _ignored("connect_timeout_ms", 9000)
    request_timeout_ms: int = _ignored("request_timeout_ms", 0)
    get_sub_timeout_ms: int = _ignored("get_sub_timeout_ms", 0)

    @property
    def host_and_port(self) -> tuple[str, int]:
        match = _ADDRESS.fullmatch(self.worker_addr)
        assert match is not None
        return match[1] or match[2], int(match[3])

    @model_validator(mode="wrap")
    @classmethod
    def _over_file(cls, given: Any, validate: Any) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        given = {spell(key): value for key, value in given.items() if value is not None}
        return validate(read_json_settings("YR_CONFIG_PATH", cls.model_fields) | given)

    @field_validator("worker_addr")
    @classmethod
    def _host_and_port(cls, address: str) -> str:
        match = _ADDRESS.fullmatch(address := address.strip())
        if address and not (match and 0 < int(match[3]) < 2**16):
            raise ValueError("write the worker's address as host:port, such as 10.0.0.1:31501")
        return address

    @model_validator(mode="after")
    def _report_ignored(self) -> Self:
        for key, reason in NO_EFFECT.items():
            if getattr(self, key) != type(self).model_fields[key].default:
                log.warning_once(f"yuanrong.{key} has no effect: {reason}")
        return self
