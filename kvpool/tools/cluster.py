"""What `kvpool master` and `kvpool serve --join` do, whichever store the cluster is made of."""

import fcntl
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvpool.config import Settings, format_size
from kvpool.config.loading import settings_from
from kvpool.errors import ConfigError
from kvpool.server import endpoint, host_memory, membership
from kvpool.server.membership import Membership
from kvpool.server.settings import LocalSettings, default_socket
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)

_LENT_STEP = 2**24


@dataclass(frozen=True)
class MasterOptions:
    """The command line of `kvpool master`. What it leaves out comes from the settings."""

    host: str | None = None
    port: int | None = None
    flags: Sequence[str] = ()
    """For the store's own program."""


@dataclass(frozen=True)
class NodeRole:
    """How a node takes part in a cluster."""

    section: Mapping[str, Any]
    """The keys to put over those of the store's section of the settings."""
    master: str
    """The master's address, with no secret in it."""
    lent: int


class Cluster(ABC):
    """A store whose nodes lend memory, under one master.

    Its entry point is in the group `kvpool.clusters`, and has the name of the store's. The store's `status`
    has `master`, and where it can tell, `capacity`, `used`, `objects` and a list of `nodes`.
    """

    @abstractmethod
    def run_master(
        self, settings: Settings, options: MasterOptions, ready: Callable[[Mapping[str, Any]], None]
    ) -> None:
        """Runs the master until SIGTERM or SIGINT.

        Once it answers, `ready` is given the store's section with which this machine can reach it.
        """

    @abstractmethod
    def node_role(self, settings: Settings, master: str, lend: int | None, default_lend: int) -> NodeRole:
        """Returns the role of a node under `master`. It lends `lend`, or what the settings say."""

    @abstractmethod
    def status(self, settings: Settings) -> dict[str, Any]:
        """Returns what the store's `status` would, without opening the store."""


def run_master(settings: Settings, options: MasterOptions) -> None:
    """Runs the master, and leaves a record for `kvpool status` that counts while this process locks it."""
    name, cluster = _chosen_cluster(settings)
    with ExitStack() as stack:

        def record(section: Mapping[str, Any]) -> None:
            try:
                endpoint.check_directory(default_socket())
                file = stack.enter_context(_master_record().open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.truncate(0)
                print(json.dumps({"backend": name, name: section}), file=file, flush=True)
            except (OSError, ConfigError) as error:
                cause = "another master runs here" if isinstance(error, BlockingIOError) else error
                log.warning("`kvpool status` will not find this master by itself: %s.", cause)

        cluster.run_master(settings, options, record)


def running_master() -> Settings | None:
    """Returns settings for the cluster whose master this user runs on this machine, if there is one."""
    try:
        with _master_record().open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                endpoint.check_directory(default_socket())
                return Settings.of(json.load(file))
    except (OSError, ValueError):
        pass
    return None


def join(settings: Settings, master: str, lend: int | None) -> tuple[Settings, Membership]:
    """Returns the settings of a node that lends memory to the cluster, and has it as its farthest tier."""
    name, cluster = _chosen_cluster(settings)
    local: LocalSettings = settings.section("local")
    # The engines need host memory too, so by default the cluster gets at most half of what the pool leaves.
    spare = min(local.memory, (host_memory.memory_available() - local.memory) // 2)
    role = cluster.node_role(settings, master, lend, max(spare // _LENT_STEP, 1) * _LENT_STEP)
    ordinary = role.lent + (0 if _fits_huge_pages(local) else local.memory)
    if role.lent and ordinary >= (limit := host_memory.memory_limit()):
        raise ConfigError(
            f"This node would keep {format_size(local.memory)} and lend {format_size(role.lent)}, but this "
            f"host or container has {format_size(limit)} in all. Lower --memory or --lend."
        )
    lent = format_size(role.lent) if role.lent else "no memory"
    log.info("This node lends %s to the cluster whose master is %s.", lent, role.master)
    return _with_tier(settings, name, role), Membership(name, role.master)


def with_joined_cluster(settings: Settings) -> Settings:
    """Returns settings that have as a tier the cluster which this node has joined, and lend it nothing."""
    joined = membership.read(settings.section("local").socket) if settings.backend == "local" else None
    if joined is None:
        return settings
    return _with_tier(
        settings, joined.tier, load_cluster(joined.tier).node_role(settings, joined.master, 0, 0)
    )


def load_cluster(name: str) -> Cluster:
    cluster: Cluster = plugins.load("clusters", name)()
    return cluster


def _with_tier(settings: Settings, name: str, role: NodeRole) -> Settings:
    return settings_from(replace(settings.source.with_inline({name: role.section}), last_tier=name))


def _chosen_cluster(settings: Settings) -> tuple[str, Cluster]:
    installed = list(plugins.installed("clusters"))
    names = [name for name in installed if name in settings.given] or installed
    if len(names) != 1:
        raise ConfigError(
            f"The settings must have a section for one of {', '.join(names)}, to say which forms the cluster."
            if names
            else "No store that forms a cluster is installed. Install kvpool again."
        )
    return names[0], load_cluster(names[0])


def _fits_huge_pages(local: LocalSettings) -> bool:
    return local.huge_pages == "auto" and local.memory <= host_memory.huge_pages_free()


def _master_record() -> Path:
    return default_socket().with_name("master.json")
