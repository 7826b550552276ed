"""Each contender's store and settings. All get the same memory, and each peer its best settings."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.race import packages
from benchmarks.race.platforms import Platform
from benchmarks.race.traffic import REPLICAS
from benchmarks.serving import PEER_TUNING, START_SECONDS, ServerError, cause_in
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode, free_port, is_alive

ROOT = Path(__file__).parents[2]
NONE, KVPOOL = "none", "kvpool"
MOONCAKE = ("mooncake", ["mooncake-transfer-engine"])
LMCACHE = (
    "lmcache",
    [
        "lmcache==0.5.7.post1",
        *("aiofile", "aiofiles", "caio", "nvtx", "redis", "opentelemetry-exporter-prometheus"),
    ],
)
"""A module, and the packages that give it where vLLM's own requirements are installed."""

MASTER_FLAGS = ["--allocation_strategy=local_first"]
SHORT_LEASE = "--default_kv_lease_ttl=1000"
"""For the stand-ins, whose traffic is so quick that a lease of 10 s would keep Mooncake from evicting."""
ASCEND_STORE_SETTINGS = {"backend": "mooncake", "load_async": True}
LMCACHE_FLAGS = ["--eviction-policy=ARC", f"--max-workers={REPLICAS}", "--disable-observability"]


@dataclass(frozen=True)
class Store:
    """What a replica needs to use a contender's running store."""

    connector: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    module: str | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        config = {"kv_connector": self.connector, "kv_role": "kv_both"}
        config |= {"kv_connector_extra_config": self.settings, "kv_connector_module_path": self.module}
        if self.connector != "KVPoolConnector":  # kvpool sets this itself.
            config["kv_load_failure_policy"] = "recompute"
        return [f"--kv-transfer-config={json.dumps(config)}"] if self.connector else []


@dataclass(frozen=True)
class Venue:
    """Where one contender runs once."""

    platform: Platform
    logs: Path
    search_path: Sequence[Path]
    """The directories with the contender's packages."""

    @property
    def env(self) -> dict[str, str]:
        paths = [ROOT, *self.search_path, *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


@dataclass(frozen=True)
class Contender:
    label: str
    start: Callable[[Venue], AbstractContextManager[Store]]
    outlives_replicas: bool = True
    package: tuple[str, list[str]] | None = None
    on_stand_ins: str = ""
    """What differs from an accelerator when it runs on the stand-ins, beside the device itself."""
    gpu_packages: Sequence[str] = ()
    """What its package also needs on the user's hardware."""

    def provide(self, platform: Platform) -> list[Path]:
        """Installs its packages if they are missing, and returns what other processes need on their path."""
        if self.package is None:
            return []
        module, requirements = self.package
        return packages.provide(module, [*requirements, *(() if platform.is_stand_in else self.gpu_packages)])


@contextmanager
def _no_store(_: Venue) -> Iterator[Store]:
    yield Store()


@contextmanager
def _kvpool(venue: Venue) -> Iterator[Store]:
    with node_server(venue.platform.memory, env={"XDG_STATE_HOME": str(venue.logs)}) as server:
        try:
            yield Store("KVPoolConnector", server.settings)
        finally:
            (venue.logs / "store.log").write_text(server.log.read_text())


@contextmanager
def _mooncake_cluster(venue: Venue, embedded: bool, protocol: str) -> Iterator[dict[str, str]]:
    """Yields the variable that names the cluster. Its memory is in the ranks, or in a storage node."""
    platform = venue.platform
    with ExitStack() as stack:
        master = stack.enter_context(Master(*MASTER_FLAGS, *[SHORT_LEASE] * platform.is_stand_in))
        if not embedded:
            node = StorageNode(master, platform.memory, f"--protocol={protocol}", env=PEER_TUNING)
            stack.enter_context(node)
        config = master.section | {
            "metadata_server": "P2PHANDSHAKE",
            "protocol": protocol,
            "device_name": "",
            "mode": "embedded" if embedded else "standalone-store",
            "global_segment_size": platform.memory // (REPLICAS * platform.ranks) if embedded else 0,
            "local_buffer_size": 2**24,
        }
        (file := master.directory / "mooncake.json").write_text(json.dumps(config))
        try:
            yield {"MOONCAKE_CONFIG_PATH": str(file)}
        finally:
            (venue.logs / "store.log").write_text(master.log)


@contextmanager
def _mooncake(venue: Venue, embedded: bool) -> Iterator[Store]:
    with _mooncake_cluster(venue, embedded, venue.platform.mooncake_protocol) as env:
        yield Store("MooncakeStoreConnector", env=env)


@contextmanager
def _ascend_store(venue: Venue) -> Iterator[Store]:
    with _mooncake_cluster(venue, embedded=True, protocol="ascend") as env:
        yield Store("AscendStoreConnector", ASCEND_STORE_SETTINGS, env=env)


@contextmanager
def _offloading(venue: Venue, **settings: int) -> Iterator[Store]:
    settings["cpu_bytes_to_use"] = venue.platform.memory // REPLICAS
    module = "benchmarks.race.offloading_on_cpu" if venue.platform.is_stand_in else None
    yield Store("OffloadingConnector", settings, module)


@contextmanager
def _lmcache(venue: Venue) -> Iterator[Store]:
    platform, log, port = venue.platform, venue.logs / "store.log", free_port()
    arguments = ["server", "--host=127.0.0.1", f"--port={port}", "--http-host=127.0.0.1"]
    arguments += [f"--http-port={free_port()}", f"--l1-size-gb={platform.memory / 2**30}"]
    arguments += LMCACHE_FLAGS
    settings = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    if platform.is_stand_in:
        arguments += ["--chunk-size=64", "--supported-transfer-mode=auto", "--no-l1-use-lazy"]
    env = {"LMCACHE_TRACK_USAGE": "false"}
    with platform.run("lmcache.cli.main", arguments, venue.env | env, log) as pid:
        if listens := _comes_to_listen(pid, port):
            yield Store("LMCacheMPConnector", settings, "benchmarks.race.lmcache_connector", env)
    if not listens:
        raise ServerError(cause_in(log.read_text(errors="replace")))


def _comes_to_listen(pid: int, port: int) -> bool:
    deadline = time.monotonic() + START_SECONDS
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_alive(process) and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                return True
            time.sleep(0.05)
    return False


CONTENDERS = {
    NONE: Contender("no connector", _no_store),
    KVPOOL: Contender("kvpool", _kvpool),
    "mooncake-embedded": Contender("Mooncake, embedded", partial(_mooncake, embedded=True), False, MOONCAKE),
    "mooncake-standalone": Contender(
        "Mooncake, standalone", partial(_mooncake, embedded=False), True, MOONCAKE
    ),
    "offloading": Contender("OffloadingConnector", _offloading, False, on_stand_ins="stand-in copies"),
    # It saves a block only at its second use, which gains under pressure and loses otherwise.
    "offloading-threshold": Contender(
        "OffloadingConnector, threshold 2",
        partial(_offloading, store_threshold=2),
        False,
        on_stand_ins="stand-in copies",
    ),
    "lmcache": Contender(
        "LMCache", _lmcache, package=LMCACHE, on_stand_ins="its CPU path", gpu_packages=["cupy-cuda13x"]
    ),
    "ascend-store": Contender("AscendStoreConnector", _ascend_store, False, MOONCAKE, "stand-in link"),
}


def contenders_on(platform: Platform) -> list[str]:
    ascend_only = ["ascend-store"]
    return (
        [NONE, KVPOOL, *ascend_only]
        if platform.is_ascend
        else [n for n in CONTENDERS if n not in ascend_only]
    )
