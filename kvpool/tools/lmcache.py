"""Turns LMCache's settings into kvpool's, with a note for each one that does not carry over as it is."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from pydantic import TypeAdapter, ValidationError

from kvpool.backend import hide_secrets
from kvpool.config import Settings, parse_size
from kvpool.config.files import bounded_copy, read_yaml
from kvpool.config.values import spell, suggest
from kvpool.errors import ConfigError

T = TypeVar("T")

DEFAULT_CPU_GB = 5.0
DEFAULT_SENTINEL_PRIMARY = "redismaster"
DEFAULT_VALKEY_TTL = 86400
MAX_GB = 2**20
VALKEY_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "resp", "redis-cluster", "redis-sentinel", "unix")
MOONCAKE_KEYS = (
    "master_server_address",
    "metadata_server",
    "protocol",
    "device_name",
    "global_segment_size",
    "local_hostname",
)

_REASONS = {
    "is not needed: loads never block the engine": ("enable_async_loading",),
    "is not needed: an object that all ranks share is saved once": ("extra_config.save_only_first_rank",),
    "is not needed: every object has a header": ("extra_config.save_chunk_meta",),
    "is not needed: the disk store chooses direct I/O itself": ("extra_config.use_odirect",),
    "is not needed: huge pages are used where there are enough": ("local_cpu_use_hugepages",),
    "is not needed: a cluster is recognised": ("extra_config.valkey_mode",),
    "is not needed: it is obsolete in LMCache too": ("use_experimental", "local_device", "pipelined_backend"),
    "has no equal: kvpool's policy evicts the ends of prompts first": ("cache_policy",),
    "has no equal: only whole chunks are stored": ("save_unfull_chunk",),
    "has no equal: KV is stored as it is, without compression": ("remote_serde",),
    "has no equal: only prefixes are reused": ("enable_blending",),
    "has no equal: see vLLM's --prefix-caching-hash-algo": ("pre_caching_hash_algorithm",),
    "has no equal: nodes share through a store, or with `kvpool serve --join`": ("enable_p2p",),
    "has no equal: give prefill and decode a kv_role each, and one pool": ("enable_pd", "enable_xpyd"),
    "has no equal: name the directory in disk.path": ("gds_path",),
    "has no equal: see local.numa": ("numa_mode",),
    "has no equal: see staging_memory": ("extra_config.local_buffer_size",),
    "has no equal: see timeout": ("extra_config.transfer_timeout",),
    "is not copied: set AWS_ACCESS_KEY_ID": ("extra_config.aws_access_key_id",),
    "is not copied: set AWS_SECRET_ACCESS_KEY": ("extra_config.aws_secret_access_key",),
}
REASONS = {key: reason for reason, keys in _REASONS.items() for key in keys}
"""Why a key is left out. Any other key that is left out simply has no equal."""


def read_lmcache(path: Path | None) -> dict[str, Any]:
    """Returns LMCache's settings: its variables over its file, with `extra_config.KEY` for nested ones."""
    variables = {
        name.removeprefix("LMCACHE_").lower(): text
        for name, text in sorted(os.environ.items())
        if name.startswith("LMCACHE_") and text
    }
    named = variables.pop("config_file", None)
    source = path or named
    if not source and not variables:
        raise ConfigError("Name LMCache's YAML file, or run this where its LMCACHE_* variables are set.")
    content = read_yaml(Path(os.path.expanduser(source)), "LMCache file") if source else {}
    if isinstance(inline := content.get("kv_connector_extra_config"), dict):  # vLLM's --kv-transfer-config.
        content = inline
    given = {spell(key).removeprefix("lmcache."): value for key, value in content.items()} | variables
    extra = given.pop("extra_config", None) or {}
    try:
        extra = json.loads(extra) if isinstance(extra, str) else extra
    except (ValueError, RecursionError):
        extra = None
    if not isinstance(extra, Mapping):
        raise ConfigError("Bad LMCache setting: extra_config must be a mapping, in a variable as JSON.")
    extra = bounded_copy(extra, "LMCache's extra_config")
    given |= {f"extra_config.{spell(key)}": value for key, value in extra.items()}
    return {key: value for key, value in given.items() if value not in (None, "", "None", "none")}


class LMCacheMigration:
    """kvpool's `settings` for LMCache's, and `notes` of one line each. Neither holds a secret."""

    def __init__(self, given: Mapping[str, Any], ranks: int) -> None:
        self._left, self._ranks = dict(given), ranks
        self._known: set[str] = set()
        self.notes: list[str] = []
        self.settings = self._stores() | self._top_level()
        if not given.keys() & {*self._known, *REASONS}:
            raise ConfigError(
                "The file and the variables have no setting of LMCache's that kvpool knows. A mooncake.json, "
                "or another connector's extra config, needs no migration: kvpool reads those as they are."
            )
        for key in self._left:
            hint = suggest(key, self._known - given.keys())
            reason = REASONS.get(key) or "has no equal" + f"; {hint}" * hint.startswith("did")
            self.notes.append(f"{key if re.fullmatch(r'[ -~]*', key) else ascii(key)} {reason.rstrip('.')}")
        try:
            if "${" not in json.dumps(settings := _without_password(self.settings)):
                Settings.of(settings)
        except ConfigError as error:
            raise ConfigError(f"These settings do not carry over. {error}") from None

    def _take(self, key: str, kind: type[T]) -> T | None:
        self._known.add(key)
        if key not in self._left:
            return None
        value = self._left.pop(key)
        try:  # JSON has numbers where YAML, as we read it, has text.
            return TypeAdapter(kind).validate_python(str(value) if type(value) in (int, float) else value)
        except ValidationError:
            wanted = {bool: "true or false", int: "a whole number", float: "a number without a unit"}
            raise ConfigError(f"Bad LMCache setting: {key} must be {wanted.get(kind, 'text')}.") from None

    def _take_size(self, key: str, default: float = 0.0) -> str:
        """Returns the size for a node, or nothing for none. LMCache's is a number of GB for each worker."""
        gigabytes = self._take(key, float)
        if not 0 <= (gigabytes := default if gigabytes is None else gigabytes) <= MAX_GB:
            raise ConfigError(f"Bad LMCache setting: {key} must be a number of GB, from 0 to {MAX_GB}.")
        return f"{gigabytes * self._ranks:.10g}GiB" if gigabytes else ""

    def _top_level(self) -> dict[str, Any]:
        lookup_ms = self._take("lookup_timeout_ms", float)
        return _set_only(
            chunk_tokens=self._take("chunk_size", int),
            layerwise=self._take("use_layerwise", bool),
            save_decode=self._take("save_decode_cache", bool),
            lookup_timeout=lookup_ms and f"{lookup_ms:g}ms",
            timeout=self._take("blocking_timeout_secs", float),
        )

    def _stores(self) -> dict[str, Any]:
        wants_memory = self._take("local_cpu", bool) is not False
        memory = self._take_size("max_local_cpu_size", DEFAULT_CPU_GB)
        stores = self._disk()
        for name, section in self._remote().items():
            if stores.setdefault(name, section) is not section:
                self.notes.append("remote_url has no equal beside local_disk: kvpool has one disk store")
        has_memory = bool(wants_memory and memory) or len(stores) != 1
        if self._ranks == 1 and (has_memory or "capacity" in stores.get("disk", {})):
            self.notes.append(
                "LMCache's sizes are per worker, and these are per node: for N workers, add --ranks N"
            )
        if not has_memory:
            return {"backend": next(iter(stores)), **stores}
        with suppress(KeyError, ValueError):  # The node server lends once, in place of all workers.
            lent = parse_size(stores["mooncake"]["global_segment_size"])
            stores["mooncake"]["global_segment_size"] = lent * self._ranks
        if not (wants_memory and memory):
            self.notes.append(
                "local_cpu is off, but kvpool needs memory unless it has exactly one other store"
            )
        return {
            "backend": "local",
            "local": _set_only(memory=memory or None, tiers=[*stores] or None),
            **stores,
        }

    def _disk(self) -> dict[str, dict[str, Any]]:
        written, capacity = self._take("local_disk", str), self._take_size("max_local_disk_size")
        paths = [
            re.sub(r"^file:(//)?", "", path.strip()) for path in (written or "").split(",") if path.strip()
        ]
        if paths and not capacity:
            self.notes.append("local_disk is left out: LMCache does not use it without max_local_disk_size")
        if not (paths and capacity):
            return {}
        return {"disk": {"path": paths if len(paths) > 1 else paths[0], "capacity": capacity}}

    def _remote(self) -> dict[str, dict[str, Any]]:
        if not (url := self._take("remote_url", str)):
            return {}
        scheme, found, rest = url.strip().partition("://")
        if not found or not re.fullmatch(r"[\w+-]+", scheme := scheme.lower(), re.ASCII):
            raise ConfigError("Bad LMCache setting: remote_url must be a URL, such as redis://HOST:6379.")
        if scheme in VALKEY_SCHEMES:
            return {"valkey": self._valkey(scheme, rest)}
        if scheme == "mooncakestore":
            return {"mooncake": self._mooncake(rest)}
        if scheme == "s3":
            return {"s3": self._s3(rest)}
        if scheme == "fs":
            paths = [path.strip() for path in rest[max(rest.find("/"), 0) :].split(",")]
            self.notes.append("LMCache set no limit for fs://, and kvpool has one: set disk.capacity")
            return {"disk": {"path": paths if len(paths) > 1 else paths[0]}}
        self.notes.append(
            f"remote_url with {scheme}:// has no equal: use Valkey, S3 or `kvpool serve --join`"
        )
        return {}

    def _valkey(self, scheme: str, rest: str) -> dict[str, Any]:
        # A cluster and Sentinel have a list of hosts, each of which may repeat the scheme and the login.
        urls = [url.rpartition("@") for url in rest.split(f",{scheme}://")]
        first, *others = [host.strip() for _, _, hosts in urls for host in hosts.split(",")]
        user, colon, password = urls[0][0].partition(":")
        if not colon and user not in ("", "default"):  # Some tools write a password alone in that place.
            self.notes.append(
                "What stands before the @ in remote_url is not copied: add any user to valkey.url"
            )
            user = ""
        for prefix in ("extra_config.valkey_", "extra_config.", "resp_"):
            user = self._take(f"{prefix}username", str) or user
            password = self._take(f"{prefix}password", str) or password
        address, *password_option = re.split(r"(?i)[?&]password=", first)
        if has_password := bool(password or password_option):
            self.notes.append("The password is not copied: set VALKEY_PASSWORD where kvpool runs")
        if "ssl_password=" in address:
            raise ConfigError("Take ssl_password out of remote_url, and add it to valkey.url afterwards.")
        if database := self._take("extra_config.valkey_database", int):
            address = re.sub(r"(/\d*)?(?=\?|$)", f"/{database}", address, count=1)
        tls = self._take("extra_config.tls_enable", bool) or scheme in ("rediss", "valkeys")
        start = "unix://" if scheme == "unix" else "valkeys://" if tls else "valkey://"
        login = f"{quote(unquote(user), safe='${}')}@" if user else ""
        seconds = self._take("extra_config.valkey_ttl_sec", int) or DEFAULT_VALKEY_TTL
        primary = os.environ.get("REDIS_SERVICE_NAME") or DEFAULT_SENTINEL_PRIMARY
        sentinel = _set_only(primary=primary, others=[re.split("[/?]", host)[0] for host in others] or None)
        return _set_only(
            url=start + login + address,
            password="${VALKEY_PASSWORD}" if has_password else None,
            expiry=f"{seconds}s" if self._take("extra_config.valkey_enable_ttl", bool) else None,
            sentinel=sentinel if scheme == "redis-sentinel" else None,
        )

    def _mooncake(self, rest: str) -> dict[str, Any]:
        address, _, query = rest.partition("?")
        device = dict(parse_qsl(query)).get("device")
        section = _set_only(master_server_address=address.partition("/")[0], device_name=device)
        section |= _set_only(**{key: self._take(f"extra_config.{key}", str) for key in MOONCAKE_KEYS})
        shown = {key: hide_secrets(value) for key, value in section.items()}
        self.notes += [f"The password in {key} is not copied" for key in shown if shown[key] != section[key]]
        return shown

    def _s3(self, rest: str) -> dict[str, Any]:
        """LMCache's URL is the bucket's own host: BUCKET.s3.REGION.amazonaws.com, or BUCKET.SERVER."""
        host, _, prefix = rest.rpartition("@")[2].rstrip("/").partition("/")
        amazon = re.fullmatch(r"(.+)\.s3[\w-]*(\.[\w-]+)*\.amazonaws\.com", host)
        bucket, _, server = (amazon[1], "", "") if amazon else host.partition(".")
        scheme = "http" if self._take("extra_config.disable_tls", bool) else "https"
        self.notes.append("LMCache set no limit for s3://, and kvpool has one: set s3.capacity")
        return _set_only(
            bucket=f"s3://{bucket}/{prefix}" if prefix else bucket,
            endpoint=f"{scheme}://{server}" if server else None,
            region=self._take("extra_config.s3_region", str),
        )


def _set_only(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _without_password(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns settings that can be checked here, where the password's variable need not be set."""
    return (
        settings | {"valkey": settings["valkey"] | {"password": None}} if "valkey" in settings else settings
    )
