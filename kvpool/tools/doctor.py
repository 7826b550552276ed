"""The checks of `kvpool doctor`."""

import logging
import platform
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from kvpool.config import Settings, format_size, load_settings
from kvpool.config.loading import settings_from
from kvpool.config.source import SettingsSource
from kvpool.connector import compat
from kvpool.errors import ConfigError, KVPoolError
from kvpool.store import Role, capabilities_of
from kvpool.tools.cluster import with_joined_cluster
from kvpool.tools.store_probe import RoundTripError, StoreFullError, device_probe, host_probe
from kvpool.utils import plugins

LEAST_LENT, MOST_LENT = 2**27, 2**30
MEND_SETTINGS = "Mend that; `kvpool config` then shows what is in effect."


@dataclass
class DoctorCheck:
    """The outcome of one check, with what to do about it."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""
    bytes_per_second: dict[str, int] = field(default_factory=dict)


def run_checks(
    file: Path | None,
    device: str | None,
    working: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Iterator[DoctorCheck]:
    """Yields each check as it ends. `working(text)` surrounds each slow one, to show progress."""
    yield _check_versions()
    try:
        with _collected_warnings() as warnings:
            settings = with_joined_cluster(load_settings(file))
    except ConfigError as error:
        yield DoctorCheck("settings", "failed", str(error), MEND_SETTINGS)
        return
    yield DoctorCheck("settings", "ok", f"backend {settings.backend} ({settings.why_backend})")
    yield from (DoctorCheck("settings", "warning", warning) for warning in warnings)
    with working("Checking the device"):
        check, device = _check_device(device)
    yield check
    warned = set[str]()  # A node server passes on a warning that its tier's own check gives too.
    for name in (settings.backend, *settings.tiers_below):
        with working(f"Making a round trip through {name}"):
            checks = _check_store(settings, name, device if name == settings.backend else None)
        yield from (each for each in checks if each.detail not in warned)
        warned.update(each.detail for each in checks if each.status == "warning" and not each.remedy)


def _check_versions() -> DoctorCheck:
    found = {"Python": platform.python_version()}
    for name in ("kvpool", "vllm", "vllm-ascend", "torch", "torch_npu"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    detail = ", ".join(f"{name} {number}" for name, number in found.items())
    if "vllm" not in found:
        return DoctorCheck(
            "versions", "warning", detail, "vLLM is not installed here. Only a node server needs none."
        )
    support = compat.support_of(found["vllm"])
    if support is compat.ReleaseSupport.TOO_OLD:
        return DoctorCheck("versions", "failed", detail, f"Upgrade to vLLM {compat.RANGE}.")
    if support is compat.ReleaseSupport.UNTESTED:
        return DoctorCheck("versions", "warning", detail, f"kvpool is tested with vLLM {compat.RANGE}.")
    return DoctorCheck("versions", "ok", detail)


def _check_device(name: str | None) -> tuple[DoctorCheck, str | None]:
    """Returns the check, and the device's full name if it can be used."""
    try:
        import torch

        if name is None:
            accelerator = (
                torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
            )
            name = accelerator.type if accelerator else "cpu"
        device = torch.zeros(1, device=name).device
    except ImportError as error:
        remedy = "A node server needs no torch. To check a device, run this where the engine runs."
        return DoctorCheck("device", "failed" if name else "warning", str(error), remedy), None
    except Exception as error:
        remedy = "Check the driver and which devices this process may see, or pass --device cpu."
        return DoctorCheck("device", "failed", f"{name}: {str(error).partition(chr(10))[0]}", remedy), None
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    detail = f"{device}; locked memory: {'no limit' if locked < 0 else format_size(locked)}"
    if device.type not in plugins.installed("devices"):
        remedy = "It has no plug-in, so copies are plain and slow."
        return DoctorCheck("device", "warning", detail, remedy), str(device)
    if device.type != "cpu" and locked >= 0:
        remedy = "RDMA and pinned copies may need more: set `ulimit -l unlimited`, or grant IPC_LOCK."
        return DoctorCheck("device", "warning", detail, remedy), str(device)
    return DoctorCheck("device", "ok", detail), str(device)


def _check_store(settings: Settings, name: str, device: str | None) -> list[DoctorCheck]:
    """Checks one store with a round trip from `device`, or from host memory if that is None."""
    source = settings.source.with_inline({"backend": name})  # A server that this starts knows its file.
    with _collected_warnings() as warnings:
        try:
            try:
                return _probe_store(source, device, Role.TOOL)
            except RoundTripError:
                if not (lent := getattr(settings.section(name), "global_segment_size", 0)):
                    raise
            # Where the engines lend a cluster its memory, it has none before the first one starts.
            small = {"global_segment_size": min(max(lent, LEAST_LENT), MOST_LENT)}
            checks = _probe_store(source.with_inline({name: small}), device, Role.WORKER)
            remedy = "That is normal while no engine runs. If one does, check that it can be reached."
            detail = "The round trip worked only once this check lent memory itself."
            return [*checks, DoctorCheck(name, "warning", detail, remedy)]
        except ConfigError as error:
            return [DoctorCheck("settings", "failed", str(error), MEND_SETTINGS)]
        except Exception as error:
            cause = str(error) if isinstance(error, KVPoolError) else f"{type(error).__name__}: {error}"
            if isinstance(error, RoundTripError):
                cause = " ".join([cause, *warnings])
            return [DoctorCheck(name, "failed", cause, _remedy(settings, name))]


def _probe_store(source: SettingsSource, device: str | None, role: Role) -> list[DoctorCheck]:
    settings = settings_from(source)
    name, started = settings.backend, time.monotonic()
    try:
        with device_probe(settings, device, role) if device else host_probe(settings, role) as probe:
            speeds = probe.speeds()
            info, status = probe.store.info(), probe.store.status()
        shown = ", ".join(f"{direction} {format_size(speed)}/s" for direction, speed in speeds.items())
    except StoreFullError as full:
        speeds, info, status, shown = {}, full.info, full.status, str(full)
    checks = [DoctorCheck(name, "ok", f"{info.description}; {shown}", bytes_per_second=speeds)]
    if status.get("autostarted") and status["uptime"] <= time.monotonic() - started:
        checks[0].remedy = "This check has started the node server. `kvpool stop` ends it."
    checks += [DoctorCheck(name, "warning", warning) for warning in info.warnings]
    for tier, state in status.get("tiers", {}).items():
        if not state.get("healthy", True):
            fault = "refusing writes" if state.get("refuses_writes") else "slow or down"
            detail = f"The node server finds its tier {tier} {fault}. Its log has the cause."
            checks.append(DoctorCheck(tier, "warning", detail, _remedy(settings, tier)))
    return checks


def _remedy(settings: Settings, name: str) -> str:
    """Returns the remedy that a store declares. A node server's tier may not be installed or set up here."""
    with suppress(ConfigError):
        if name in plugins.installed("stores") and (remedy := capabilities_of(settings, name).remedy):
            return remedy
    return "Check its section of the settings."


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Collects what is logged meanwhile, in place of printing it."""
    root, collector = logging.getLogger(), _WarningCollector()
    handlers, root.handlers = root.handlers, [collector]
    try:
        yield collector.messages
    finally:
        root.handlers = handlers
