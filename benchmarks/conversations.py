"""The comparison of `benchmarks.ab` on the CPU platform, with its own stores and servers that start fast."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import MODEL, ab
from benchmarks.contenders import cluster, peer_environment
from benchmarks.figures import require
from tests.engine.harness import EngineError, Server
from tests.local.server import node_server

WORK = ab.Workload(
    3, turns=3, first_tokens=512, turn_tokens=64, answer_tokens=4, concurrency=1, rounds=2, offload_gib=1
)
SMALL = ab.Workload(2, turns=2, first_tokens=512, turn_tokens=8, answer_tokens=1, concurrency=1, rounds=1)
ENGINE = ["--max-model-len=704", "--num-gpu-blocks-override=48"]
"""Its own cache holds one conversation."""


def main(small: bool = False) -> None:
    with cluster(2**29) as master, node_server("512MiB") as pool:
        env = peer_environment(master) | {"KVPOOL_CONFIG": pool.config}

        @contextmanager
        def launch(flags: list[str]) -> Iterator[str]:
            try:
                server = Server("llama" if small else MODEL, *ENGINE, *flags, env=env)
            except EngineError as error:
                raise ab.ServerError(ab.cause_in(error.log)) from None
            try:
                yield server.url
            finally:
                server.kill()

        needed = ["kvpool", "none"] if small else ["kvpool", "none", "mooncake"]
        ran = ab.compare(launch, needed if small else list(ab.CONNECTORS), SMALL if small else WORK)
    require(set(needed) <= set(ran), "a connector that works on a CPU did not run")
